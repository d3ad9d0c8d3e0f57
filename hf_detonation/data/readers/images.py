"""Images, as the path or the bytes that `datasets` decodes when a row is read."""

import hashlib
import io
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_ENDINGS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".tga"),
}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _ENDINGS


def image_path(name: str, folder: Path | None) -> Path:
    """As it is written, or else as Windows and spreadsheets leave it."""
    path = Path(folder or "", name)
    return (path if os.path.exists(path) else Path(folder or "", name.strip().replace("\\", "/"))).absolute()


def image_of(cell: Any, folder: Path | None) -> dict[str, Any]:
    cell = {"path": cell} if isinstance(cell, str) else {"bytes": cell} if isinstance(cell, bytes) else cell
    if not isinstance(cell, dict) or not (cell.get("bytes") or cell.get("path")):
        raise ValueError(f"holds {reprlib.repr(cell)}, not an image or its path")
    if cell.get("bytes"):
        image = {"bytes": cell["bytes"], "path": None}
    elif "://" in cell["path"] and folder is None:  # a stream from the Hub, which `datasets` fetches
        return {"bytes": None, "path": cell["path"]}
    else:
        image = {"bytes": None, "path": str(image_path(cell["path"], folder))}
    with _opened(image) as picture:
        if picture.has_transparency_data or picture.mode.startswith(("I", "F")):
            _flatten(ImageOps.exif_transpose(picture)).save(saved := io.BytesIO(), "PNG", compress_level=1)
            return {"bytes": saved.getvalue(), "path": None}
    return image


def _flatten(picture: Image.Image) -> Image.Image:
    """A plain conversion to RGB would clip 16 bits to white, and show what lies under transparent pixels."""
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)
        if picture.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its 32-bit values have no fixed range, so save it with 8 or 16 bits")
        return Image.fromarray((values >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def check_image(image: dict[str, Any]) -> tuple[str, int]:
    """Decode it now, not amid training. Returns a checksum of what it shows, and its size in bytes."""
    if "://" in (image["path"] or ""):
        return image["path"], 100_000
    with _opened(image) as picture:
        picture.load()
        picture.getexif()
        if image["path"] is None:  # PNG encoders may differ between machines
            return hashlib.sha256(picture.tobytes() if picture.format == "PNG" else image["bytes"]).hexdigest(), len(
                image["bytes"]
            )
    content = Path(image["path"]).read_bytes()
    return hashlib.sha256(content).hexdigest(), len(content)


@contextmanager
def _opened(image: dict[str, Any]) -> Iterator[Image.Image]:
    try:
        with Image.open(image["path"] or io.BytesIO(image["bytes"])) as picture:
            yield picture
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"holds an image that cannot be read: {image['path'] or 'bytes'}: {error}") from error
