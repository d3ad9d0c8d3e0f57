"""The memory that a process needs at its peak, on its device and on its host."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..compression.tiling import is_stack
from ..config.memory_choices import MemoryChoice
from ..fsdp.reducing import PIECE_ENTRIES
from .shapes import Model
from .state_sizes import Sizes

USUAL_TOKENS = 2048


class Passes(NamedTuple):
    """How a process runs its model."""

    tokens: int = USUAL_TOKENS
    """Of a micro-batch, padding included."""
    row_tokens: int = USUAL_TOKENS
    per_step: float = 1.0
    """Its micro-batches in a step."""
    is_narrow: bool = True
    """Whether they compute in 16 bits."""
    reshards: bool = True
    """Whether FSDP frees each layer after its forward pass."""
    reduces_each: bool = True
    """Whether the node averages the gradient after each of them."""
    is_on_gpu: bool = True
    holds_logits: bool = True
    """Whether the loss is computed from all logits at once, unless the model itself does otherwise."""

    @property
    def width(self) -> int:
        """The bytes of a number that they compute."""
        return 2 if self.is_narrow else 4


class Activations(NamedTuple):
    """The most bytes that a micro-batch holds: until its backward pass reaches the layers, and from then on."""

    at_loss: float
    in_layers: float
    at_loss_with_copies: float
    """With autocast's copies of the weights and the gradients on their way, as in a process that needs no FSDP."""
    in_layers_with_copies: float


class Job(NamedTuple):
    """One model in one process."""

    model: Model
    sizes: Sizes
    shard_size: int
    passes: Passes
    activations: Mapping[bool, Activations] = {}
    """Without and with checkpointing, as far as they have been measured."""

    @property
    def weight_bits(self) -> int:
        return 8 * self.sizes.weight_bytes // self.sizes.entries if self.sizes.entries else 32

    @property
    def weight_width(self) -> int:
        """The bytes of most weights."""
        if self.model.is_mostly_trained:
            return self.weight_bits // 8
        return 2 if self.model.is_narrow else 4

    @property
    def casts(self) -> bool:
        return self.passes.width < self.weight_width


class Need(NamedTuple):
    """In bytes, for one process. A process with no GPU needs the sum."""

    device: float = 0.0
    host: float = 0.0

    def plus(self, other: "Need") -> "Need":
        return Need(self.device + other.device, self.host + other.host)

    def less(self, other: "Need") -> "Need":
        return Need(self.device - other.device, self.host - other.host)


def weights_of(job: Job, choice: MemoryChoice) -> Need:
    """Give what sharding the model takes."""
    shards = job.sizes.weight_bytes + job.model.frozen_bytes / job.shard_size
    return _placed(shards, choice).plus(Need(job.model.packed_bytes))


def least_of(job: Job, choice: MemoryChoice) -> Need:
    """Give what follows from the shapes alone, whatever the batches are: the weights, the gradient and the state."""
    momentum = job.sizes.momentum_bytes(choice) * choice.has_host_momentum
    rest = job.sizes.held_bytes(choice) - job.sizes.weight_bytes - momentum
    return weights_of(job, choice).plus(_placed(rest, choice)).plus(Need(0, momentum))


def peak_of(job: Job, choice: MemoryChoice, checkpointing: bool) -> Need:
    sizes, passing = job.sizes, _passing_bytes(job, choice, checkpointing)
    lasting = least_of(job, choice).plus(_placed(sizes.guess_bytes[job.passes.is_narrow], choice))
    lasting = lasting.plus(Need(0, sizes.merging_bytes + sizes.payload_bytes))
    if choice.offloads:
        return lasting.plus(Need(passing, sizes.step_bytes))
    return lasting.plus(Need(max(passing, sizes.step_bytes)))


def _placed(nbytes: float, choice: MemoryChoice) -> Need:
    return Need(0, nbytes) if choice.offloads else Need(nbytes, 0)


class _Moments(NamedTuple):
    """FSDP's bytes at the moments at which the passes may hold most."""

    at_loss: float
    in_layer: float
    """In the last layer's backward pass."""
    at_ends: float = 0.0
    """As the forward pass begins, or the backward pass ends."""


def _passing_bytes(job: Job, choice: MemoryChoice, checkpointing: bool) -> float:
    model, own = job.model, activations_of(job, checkpointing)
    if job.shard_size > 1 or choice.offloads:
        return max(map(sum, zip((own.at_loss, own.in_layers, 0), _gathered(job, choice), strict=True)))
    # A layer that is computed again keeps no copy, but autocast's cache has those of trained weights until the loss.
    products = sum(math.prod(each) for each in model.shapes if len(each) > 1 and not is_stack(each))
    cached = 2 * max(products - model.outside * model.is_mostly_trained, 0)
    is_cached = checkpointing and job.passes.is_narrow and job.weight_bits == 32 and not choice.is_narrow
    return max(own.at_loss_with_copies + is_cached * cached, own.in_layers_with_copies)


def activations_of(job: Job, checkpointing: bool) -> Activations:
    """Where they have not been measured, give roughly those of a transformer."""
    if checkpointing in job.activations:
        return job.activations[checkpointing]
    model, passes, copy = job.model, job.passes, 2 * job.casts
    scores = 6 * model.scored_heads * passes.row_tokens
    layer = passes.tokens * (3 * passes.width * model.layer_outputs + scores)
    kept = model.layers * (4 * passes.tokens * model.width if checkpointing else layer) * bool(model.trained)
    at_loss = kept + 12 * passes.tokens * model.vocabulary * passes.holds_logits  # three copies of the logits in fp32
    in_layers, copies = kept + 1.5 * layer, copy * (model.table + model.layer * (1 if checkpointing else model.layers))
    return Activations(at_loss, in_layers, at_loss + copies, max(in_layers + copies, (4 + copy) * model.table))


def _gathered(job: Job, choice: MemoryChoice) -> _Moments:
    """Give what FSDP holds of whole weights and their gradients."""
    model, passes, width, trains = job.model, job.passes, job.passes.width, job.model.is_mostly_trained
    table = model.table * (width if model.is_narrow else 4)  # autocast leaves embeddings as they were loaded
    head, layer = width * (model.outside - model.table), width * model.layer
    root, layers = head + table, layer * (1 if passes.reshards else model.layers)
    if choice.is_narrow or choice.offloads or job.weight_width == 2:  # `fsdp/reducing.py` takes a piece at a time
        waiting, in_layer = 0, 2 * layer
        at_end: float = root + 12 * min(model.outside, PIECE_ENTRIES)
    else:  # FSDP copies a block's gradients into one buffer in fp32
        waiting, in_layer = 4 * model.trained * (not passes.reduces_each), layer + 4 * model.layer
        at_end = 4 * model.outside * (1 + 1 / job.shard_size)
    uploaded = choice.offloads * (job.weight_width * model.outside + table) / job.shard_size
    return _Moments(
        waiting + root + layers,
        waiting + root + layers + layer + trains * (head + in_layer),
        waiting + root + max(trains * at_end, uploaded),
    )
