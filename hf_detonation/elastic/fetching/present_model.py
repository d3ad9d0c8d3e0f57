"""Between two steps, a node's script writes the model as it is, because `hf-detonation fetch` has asked for it."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..own_node import OwnNode
from .offers import PRESENT, Offer, write_offer


def take_wish(node: OwnNode) -> bool:
    """Tell whether the model was asked for since the last call. Only the node's first process knows."""
    if node.files and node.process == 0:
        with suppress(FileNotFoundError):
            node.files.model_wanted.unlink()
            return True
    return False


def offer_present_model(node: OwnNode, write_model: Callable[[Path], None], step: int) -> None:
    """Every process of the node must call this. Whatever goes wrong is the reader's affair, and training goes on."""
    assert node.files is not None
    folder, error = str(node.files.present_models / f"model-{step}"), ""
    try:
        with node.occupied("a save for `hf-detonation fetch`"):
            write_model(Path(folder))
    except Exception as failure:
        error = f"{failure}"[:500] or type(failure).__name__
        error += f" (it writes to {tempfile.gettempdir()}; set TMPDIR to choose the disk)" * isinstance(
            failure, OSError
        )
    if node.process == 0:
        write_offer(
            node.files, PRESENT, Offer(node.identity or node.seat.run, step, folder, node.optimizers, error=error)
        )
