"""Saves in two phases: every process writes its files, and only when all have does any write the manifest."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from ..distributed import agreement
from ..distributed.topology import Topology
from . import files, json_values, snapshot
from .manifest import NAME, SHARD_FILES, STAGING, Manifest, shard_files
from .rotation import survey


def save(
    topology: Topology,
    folder: Path,
    run: snapshot.Run,
    values: dict[str, Any],
    write_model_files: Callable[[Path], None],
    launches: Sequence[str] = (),
) -> None:
    """Every process must call this. A checkpoint that `folder` holds already stays whole until the new one is.

    Each replica's first process calls `write_model_files` with an empty folder.
    """
    world, replica = topology.world, topology.replica
    frozen = run.fingerprint_frozen(replica)
    # Later than its neighbours, whatever the clocks say.
    earlier = [found.id + 1 for found in survey(folder.parent).values() if isinstance(found, Manifest)]
    save_id = max(own for (own,) in world.gather_numbers([max([time.time_ns(), *earlier])]))
    staging = folder / f"{STAGING}{world.index}-{save_id}"
    names = shard_files(save_id, topology.link.index, replica.index)
    try:
        with agreement.together(world), _writing(folder):
            tensors, optimizers = snapshot.take(run)
            packed = json_values.pack(values | {"optimizers": optimizers}, tensors)
            (staging / "model").mkdir(parents=True)
            save_file(tensors, staging / names[0])
            (staging / names[1]).write_text(json.dumps(packed), encoding="utf-8")
            shutil.copymode(staging / names[1], staging / names[0])  # safetensors leaves its file private
            own = {name: files.seal(staging / name) for name in names}
            if replica.index == 0:
                write_model_files(staging / "model")
            paths = [path for path in (staging / "model").rglob("*") if path.is_file()]
            model_files = {path.relative_to(staging / "model").as_posix(): files.seal(path) for path in paths}
            for name in names:
                os.replace(staging / name, folder / name)
            files.flush(folder)
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)
        for name in names if folder.is_dir() else ():  # on a full disk, this gives the room back
            (folder / name).unlink(missing_ok=True)
        raise

    everyone = world.gather_json({"files": own, "model_files": model_files, "launches": list(launches)})
    manifest = Manifest(
        id=save_id,
        replicas=topology.link.size,
        shard_size=replica.size,
        launches=sorted({launch for each in everyone for launch in each["launches"]}),
        tensors=run.describe_tensors(),
        frozen=frozen,
        optimizers=run.describe_optimizers(),
        files={name: entry for each in everyone for name, entry in each["files"].items()},
        model_files={
            name: [each["model_files"][name] for each in everyone if name in each["model_files"]]
            for name in sorted({name for each in everyone for name in each["model_files"]})
        },
    )
    with agreement.together(world), _writing(folder):
        (staging / NAME).write_bytes(manifest.encode())
        files.flush(staging / NAME)
        for name in model_files:
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            os.replace(staging / "model" / name, folder / name)
    with agreement.together(world), _writing(folder):
        os.replace(staging / NAME, folder / NAME)  # from every process: none knows which others share its disk
        files.flush(folder)
        files.flush(folder.parent)
    with agreement.together(world):
        for path in folder.glob(f"{STAGING}*"):
            shutil.rmtree(path, ignore_errors=True)
        for path in folder.glob(SHARD_FILES):
            if path.name not in manifest.files:
                path.unlink(missing_ok=True)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"The checkpoint {folder} could not be written: {error}. Earlier checkpoints are intact; make room on "
            "that disk, or mend its permissions, and resume."
        ) from error
