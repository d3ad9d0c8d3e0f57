"""Measures what a micro-batch holds, by taking a hollow twin of the model through a forward and a backward pass."""

import inspect
import warnings
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._upstream import model_twins
from .._upstream.hollow_tensors import CAST, TooLong, hollow, memory_of, running_hollow
from .._upstream.torch_internals import tensors_in
from ..checkpoint.random_state import get_random_state, set_random_state
from ..config.memory_choices import MEMORY_CHOICES
from ..fsdp import precision
from ..fsdp.formats import Formats
from . import checkpointing, gpu_kernels
from .needs import Activations, Job
from .shapes import pretrained_in

_CPU = torch.device("cpu")


class Call(NamedTuple):
    """The arguments of a model's `forward`."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    is_guess: bool = False
    """Whether the script may never make a call as large."""


def measured(job: Job, call: Call | None, ways: tuple[bool, ...] = (False, True)) -> Job:
    """Give the job with its activations, without or with checkpointing as `ways` says.

    A made-up batch of the job's size stands in where there is no `call`, or where the model does not take it. If the
    twin cannot run at all, the job comes back as it is.
    """
    twin, passes, state = job.model.twin, job.passes, get_random_state()
    shorter = min(passes.row_tokens, job.model.positions or passes.row_tokens)
    attempts: list[Call | int] = [*([call] if call else ()), *dict.fromkeys((passes.row_tokens, shorter))]
    # A new thread has none of the modes, hooks and casts that the script has turned on.
    with ThreadPoolExecutor(1) as thread:
        for attempt in attempts if twin is not None else ():
            try:
                own = _made_up(twin, passes.tokens, attempt) if isinstance(attempt, int) else attempt
                return job._replace(activations={way: thread.submit(measure, job, own, way).result() for way in ways})
            except TooLong:
                break
            except Exception:  # the model's code runs here, on tensors that it has not been written for
                continue
            finally:
                set_random_state(state)
    return job


def measure(job: Job, call: Call, with_checkpointing: bool) -> Activations:
    with warnings.catch_warnings(), model_twins.unnoticed():
        warnings.simplefilter("ignore")
        twin = _as_prepared(job, with_checkpointing)
        args, kwargs = model_twins.twin_of((call.args, _taken(twin, call.kwargs)))
        tally = _Tally(twin, 0 if job.passes.holds_logits else job.model.vocabulary)
        with running_hollow(tally.note, gpu_kernels.KERNELS if job.passes.is_on_gpu else {}):
            tally.note("input", [], tensors_in((args, kwargs)))
            loss = _loss_of(twin(*args, **kwargs), job.model.vocabulary)
            tally.is_backward = True
            if loss.requires_grad:  # given the tensor itself, torch would compute layers again without the kernels
                torch.autograd.backward(
                    [torch.autograd.graph.get_gradient_edge(loss)], [torch.ones((), dtype=loss.dtype)]
                )
    return tally.peaks()


def _as_prepared(job: Job, with_checkpointing: bool) -> nn.Module:
    """Give a twin with the types and the autocast that sharding gives the model."""
    twin: nn.Module = model_twins.twin_of(job.model.twin).train()
    asked = MixedPrecisionPolicy(torch.bfloat16 if job.passes.is_narrow else None)
    if any(each.dtype == torch.float16 for each in twin.parameters()) and job.passes.is_narrow:
        asked = MixedPrecisionPolicy(torch.float16)
    policy = precision.settle_policy(twin, asked, _CPU, job.weight_bits)
    formats, copies = Formats(policy, MEMORY_CHOICES["fp32"], job.weight_bits), dict[int, Tensor]()
    for module in twin.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            is_widened = old.requires_grad or policy.param_dtype == torch.float32
            new = nn.Parameter(hollow(old.shape, formats.trained_dtype(old) if is_widened else old.dtype), False)
            setattr(module, name, copies.setdefault(id(old), new.requires_grad_(old.requires_grad)))
    if with_checkpointing and not checkpointing.is_on(twin):
        checkpointing.turn_on(twin, _members_of_lists(twin))
    model_twins.replace_attention(twin, gpu_kernels.attention)
    precision.autocast(twin, policy.param_dtype, _CPU)
    precision.fit_norms(twin, policy.param_dtype, torch.device("cuda") if job.passes.is_on_gpu else _CPU)
    precision.drop_casts(twin)
    return twin


def _members_of_lists(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [each for child in model.children() for each in _members_of_lists(child)]


def _taken(twin: nn.Module, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A batch may have columns that the script takes out, and a model of transformers would pass those on."""
    names = set[str]()
    for model in (twin, *pretrained_in(twin)):
        names.update(own := inspect.signature(type(model).forward).parameters)
        if all(each.kind != each.VAR_KEYWORD for each in own.values()):
            break
    return {name: value for name, value in kwargs.items() if name in names} or dict(kwargs)


def _made_up(twin: nn.Module, tokens: int, row_tokens: int) -> Call:
    """Rows of text, or as many images or recordings in the size that the config names."""
    inner, rows = next(pretrained_in(twin), None), max(round(tokens / row_tokens), 1)
    text = torch.ones((rows, row_tokens), dtype=torch.int64, device=_CPU)
    if inner is None:
        return Call((text,))
    config, name = inner.config, inner.main_input_name
    inputs = {name: text}
    if name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        inputs[name] = hollow((rows, config.num_channels, *sides), torch.float32)
    elif name == "input_features":
        inputs[name] = hollow((rows, config.num_mel_bins, 2 * config.max_source_positions), torch.float32)
        text = text[:, : config.max_target_positions].contiguous()
    return Call((), inputs | ({"labels": text} if inner.get_output_embeddings() is not None else {}))


def _loss_of(output: Any, vocabulary: int) -> Tensor:
    """Where the script computes the loss, it is taken for a cross-entropy of the first output."""
    first: Tensor = next(each for each in tensors_in(output) if each.is_floating_point())
    if not (first.ndim and vocabulary):
        return first.sum()
    if first.shape[-1] != vocabulary:  # the head is called by code of the script's own
        first = first[..., :1] + first.new_zeros(vocabulary)
    logits = first.float().reshape(-1, vocabulary)
    return nn.functional.cross_entropy(logits, logits.new_empty(len(logits), dtype=torch.int64))


@dataclass(eq=False)
class _Kind:
    """It is shared by a tensor and its casts. That one is a weight's gradient shows only when it arrives."""

    is_of_weight: bool = False
    is_of_layer: bool = False
    parts: Sequence["_Kind"] = ()
    """Those that it is the sum of."""


class _Tally:
    """Follows the memory of every tensor that the passes make, except for logits of so many `left_out` numbers."""

    def __init__(self, twin: nn.Module, left_out: int) -> None:
        self.is_backward, self._is_in_layers, self._left_out = False, False, left_out
        self._kinds = weakref.WeakKeyDictionary[torch.UntypedStorage, _Kind]()
        self._changes: list[tuple[bool, _Kind, int]] = []
        in_layers = {id(each) for layer in _members_of_lists(twin) for each in layer.parameters()}
        for each in (*twin.parameters(), *twin.buffers()):
            self._kinds[memory_of(each)] = _Kind(True, id(each) in in_layers)
            if each.requires_grad:  # as amid an accumulation
                each.grad = hollow(each.shape, each.dtype)
                self._kinds[memory_of(each.grad)] = _Kind(True)
                each.register_hook(self._note_gradient)

    def note(self, operator: str, given: list[Tensor], results: list[Tensor]) -> None:
        kinds = [self._kinds.get(memory_of(each)) or _Kind() for each in given]
        self._is_in_layers |= self.is_backward and any(each.is_of_layer for each in kinds)
        for each in results:
            if (memory := memory_of(each)) not in self._kinds:
                kind = self._kinds[memory] = (
                    kinds[0] if operator == CAST else _Kind(parts=kinds * (self.is_backward and operator == "add"))
                )
                if kind.is_of_weight or each.shape[-1:] != (self._left_out,):
                    self._change(kind, memory.nbytes())
                    weakref.finalize(memory, self._change, kind, -memory.nbytes())

    def _note_gradient(self, gradient: Tensor) -> None:
        kinds = [self._kinds[memory_of(gradient)]]
        while kinds:  # that of a tied weight is a sum
            kind = kinds.pop()
            kinds += () if kind.is_of_weight else kind.parts
            kind.is_of_weight = True

    def _change(self, kind: _Kind, nbytes: int) -> None:
        self._changes.append((self._is_in_layers, kind, nbytes))

    def peaks(self) -> Activations:
        alone, with_copies, peaks = 0, 0, [0, 0, 0, 0]
        for is_late, kind, nbytes in list(self._changes):
            if kind.is_of_weight and kind.parts:  # autograd adds real gradients up in place
                continue
            alone, with_copies = alone + nbytes * (not kind.is_of_weight), with_copies + nbytes
            peaks[is_late], peaks[2 + is_late] = max(peaks[is_late], alone), max(peaks[2 + is_late], with_copies)
        return Activations(*peaks)
