"""What a node says about its memory."""

from collections.abc import Mapping

from ..config.memory_choices import MEMORY_CHOICES
from .choosing import Fit, Room
from .needs import Need, Passes
from .rooms import Rooms

_SMALLER_BATCHES = "Smaller micro-batches with more gradient_accumulation_steps need less."
ASKED_OTHERWISE, NO_ROOM = "the script asks for another", "that no longer fits"


def choice_line(fit: Fit, usual: Fit, rooms: Rooms, saved: str | None, is_pinned: bool) -> str:
    """`usual` is how a node with room would run, and `saved` is the choice in its checkpoint."""
    way = f"memory={fit.choice.name!r}" + " with gradient checkpointing" * (fit.checkpointing > usual.checkpointing)
    takes = f"This node takes {way}, which needs about {_against(fit.need, rooms.usable, rooms.on_host)}."
    if saved not in (None, fit.choice.name):
        is_asked = is_pinned or usual.choice.offloads > MEMORY_CHOICES[saved].offloads
        takes += f" {not_as_saved(saved, ASKED_OTHERWISE if is_asked else NO_ROOM)}"
    if not fit.fits and is_pinned:
        ways = "Turn gradient checkpointing on, or leave" if not fit.checkpointing else "Leave"
        return f"{takes} It may run out of memory. {ways} memory unset, so that the node chooses. {_SMALLER_BATCHES}"
    if not fit.fits:
        return f"{takes} Nothing else fits either, so it may run out of memory. {_SMALLER_BATCHES}"
    if fit[:2] == usual[:2]:
        return takes
    if saved == fit.choice.name and rooms.usable.fullness(usual.need) <= 1:
        return f"{takes} Its checkpoint was saved so. There is room for memory={usual.choice.name!r}, if you set that."
    other = "Without that it" if usual.choice == fit.choice else f"Plain memory={usual.choice.name!r}"
    return f"{takes} {other} would need {_against(usual.need, rooms.usable, rooms.on_host)}."


def not_as_saved(saved: str, reason: str) -> str:
    return f"Its checkpoint has memory={saved!r}, but {reason}, so the resume may differ in its rounding."


def placed_already(saved: str) -> str:
    return f"the weights are in place already, which DetonationPlugin(memory={saved!r}) would avoid"


def taken_back_line(saved: str) -> str:
    return f"This node changes to memory={saved!r}, since its checkpoint was saved so."


def checkpointing_line(tokens: int, need: Need, rooms: Rooms) -> str:
    return (
        f"This node turns gradient checkpointing on, since a micro-batch of {tokens:,} tokens would need about "
        f"{_against(need, rooms.usable, rooms.on_host)} without it."
    )


def refusal(needs: Mapping[str, Need], rooms: Rooms, is_pinned: bool, weight_bits: int) -> str:
    """`needs` are those of each choice, without activations."""
    distinct = dict[Need, str]()
    for name, need in needs.items():  # without a GPU, the choices differ in their sum alone
        distinct.setdefault(Need(sum(need)) if rooms.most.device is None else need, name)
    listed = (f"memory={name!r} needs {_against(need, rooms.most, rooms.on_host)}" for need, name in distinct.items())
    ways = ["leave memory unset, so that the node chooses"] * is_pinned + ["raise memory_limit_gb"] * rooms.is_limited
    ways += ["set weight_bits=16 on all nodes"] * (weight_bits != 16)
    ways += [
        "train a LoRA adapter",
        "use a node with more " + ("memory" if rooms.most.device is None else "GPUs or host memory"),
    ]
    return (
        f"The model does not fit this node's free memory, even without activations: {'; '.join(listed)}. You can "
        f"{', '.join(ways[:-1])}, or {ways[-1]}. `hf-detonation plan` shows what a node needs."
    )


def batch_refusal(closest: Fit, passes: Passes, rows: int, rooms: Rooms) -> str:
    way = f"memory={closest.choice.name!r}" + " and gradient_checkpointing=True" * closest.checkpointing
    ways = ["lower per_device_train_batch_size and raise gradient_accumulation_steps"] * (rows > 1)
    ways += ["cut the rows shorter", *["raise memory_limit_gb"] * rooms.is_limited]
    return (
        f"The largest micro-batch, of {passes.tokens:,} tokens, does not fit this node's free memory. Even with {way} "
        f"it needs about {_against(closest.need, rooms.most, rooms.on_host)}. You can {', '.join(ways)}, or use a "
        f"node with more memory. To try all the same, set {way}."
    )


def _against(need: Need, room: Room, on_host: int) -> str:
    """As in "71 GB of 77 GB on each GPU". So many processes are `on_host`."""
    if room.device is None:
        return f"{size(sum(need))} of {size(room.host)} in each process"
    host = f" and {size(need.host * on_host)} of {size(room.host * on_host)} on the host"
    return f"{size(need.device)} of {size(room.device)} on each GPU" + host * (
        need.host > min(need.device / 10, room.host)
    )


def size(nbytes: float) -> str:
    number, unit = (nbytes / 1e9, "GB") if nbytes >= 999.5e6 else (max(nbytes, 0) / 1e6, "MB")
    return f"{number:,.0f} {unit}" if number >= 99.95 else f"{number:.3g} {unit}"
