"""The whole weights that FSDP gives a block for one call. What the block writes to one goes back to its shard.

Under mixed precision, the weights of linear layers and convolutions travel in 16 bits, since autocast would round them
anyway. Any other use of one gets the exact weight, which is gathered then, and freed and gathered again with its block.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._upstream import dtensor_internals, torch_internals
from . import differentiating, operations, rows
from .sources import Parameter, note_change, source_of
from .writes import WATCH, Watched

_ROUNDED_BY_AUTOCAST = (
    *(nn.functional.linear, torch.addmm, torch.matmul, Tensor.matmul),
    *(torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
)
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_FACTS = (
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("shape", "device", "ndim", "grad", "requires_grad")),
)


class _Rounded(nn.Parameter):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch.compile traces this, so the common cases call nothing that it cannot."""
        if function == _DTYPE and torch.compiler.is_dynamo_compiling():
            return torch.float32
        with dtensor_internals.unwatched():
            if function in _FACTS or (cls is _Rounded and function in _ROUNDED_BY_AUTOCAST and _autocast_rounds(args)):
                return function(*args, **(kwargs or {}))
        return _call_exact(function, args, kwargs or {})


class _Doubled(_Rounded):
    """One whose exact weight is gathered too. It is a class, so that compiled code sees the difference."""

    __slots__ = ()


@torch.compiler.disable
def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, for which a gathered copy of that type needs no exact weight."""
    with dtensor_internals.unwatched():
        if isinstance(weight, _Rounded) and weight.dtype == dtype and not vars(weight)[WATCH].is_edited():
            return _Alias.apply(weight)
    return weight.to(dtype)


class _Alias(torch.autograd.Function):
    """A plain tensor in the same memory. It is no view, since torch cannot compile with one of a subclass."""

    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        return weight.data

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _autocast_rounds(args: Any) -> bool:
    for each in args:
        if isinstance(each, _Rounded):
            device = each.device.type
            return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == each.dtype
    return False


@torch.compiler.disable
def _call_exact(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operations.name_of(function)
    if name in differentiating.NAMES:
        return differentiating.call(function, name, args, kwargs)
    with dtensor_internals.unwatched():
        if torch_internals.is_asked_by_torch():
            return function(*args, **kwargs)  # compiled code takes the memory as it is
        if name == ".dtype":
            return vars(args[0])[WATCH].parameter.shard.dtype
        if not operations.needs_values(name, args, kwargs):
            return function(*args, **kwargs)
        copies = [vars(each)[WATCH] for each in args if isinstance(each, _Rounded)]
        if function in _ROUNDED_BY_AUTOCAST and _autocast_rounds(args) and not any(each.is_edited() for each in copies):
            return function(*args, **kwargs)

    def exact(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, _Rounded):
            return tensor
        if name.startswith("new") or (name in operations.LIKE_ANOTHER and tensor is not args[0]):
            return operations.stand_in(tensor)
        copy: GatheredCopy = vars(tensor)[WATCH]
        copy.touched |= name.startswith(".data")
        return copy.exact()

    args, kwargs = torch_internals.map_tensors(exact, (args, kwargs))
    return function(*args, **kwargs)


class GatheredCopy:
    """FSDP keeps one `tensor` for a parameter, whose memory it frees after each call and fills before the next."""

    def __init__(self, parameter: Parameter, tensor: Tensor) -> None:
        self.parameter, self.tensor = parameter, tensor
        self.touched = False
        """Whether the block has taken its `data` in this call."""
        self._memory, self._version = tensor.data, dtensor_internals.version(tensor)
        self._rounds = tensor.dtype not in (parameter.shard.dtype, torch.float32)
        self._exact: Tensor | None = None
        self._exact_memory: Callable[[], Any] = type(None)
        """A weak reference to its storage, which lives as long as a backward pass needs it."""
        vars(tensor)[WATCH] = self
        dtensor_internals.set_class(tensor, _Rounded if self._rounds else Watched)

    def exact(self) -> Tensor:
        """What the block has in place of a rounded weight."""
        shard = self.parameter.shard
        if self._exact is None:
            with dtensor_internals.unwatched(), torch.inference_mode(False), torch.enable_grad():
                self.parameter.note_use()
                if (storage := self._exact_memory()) is None:
                    self._exact_memory = weakref.ref(storage := torch.UntypedStorage(device=self.tensor.device))
                self._fill(storage)
                self._exact = source_of(shard).attach(shard, dtensor_internals.over(storage, shard))
            self._version = dtensor_internals.version(self._exact)
            dtensor_internals.set_class(self.tensor, _Doubled)
        return self._exact

    def is_edited(self) -> bool:
        written = self._exact if self._rounds else self.tensor
        return written is not None and (self.touched or dtensor_internals.version(written) != self._version)

    def holds(self, tensor: Tensor) -> bool:
        return any(dtensor_internals.share_memory(each, tensor) for each in self._wholes())

    def write_back(self) -> None:
        """Not a collective: the shards take the write once it is settled, at this process's next request or later."""
        if self.is_edited():
            with dtensor_internals.unwatched(), torch.no_grad():
                self.parameter.writes.note(self.exact() if self._rounds else self.tensor)
            note_change()

    def refresh(self, whole: Tensor | None = None) -> None:
        """After every process has written to the shard. Unless it gets their `whole`, this is a collective."""
        if self._memory.untyped_storage().nbytes():
            whole = rows.gather(self.parameter.shard) if whole is None else whole
            for each in self._wholes():
                each.data.copy_(whole)

    def on_gathered(self) -> None:
        if (written := self.parameter.writes.newest) is not None:
            self.refresh(written)
        if torch_internals.in_backward() and (storage := self._exact_memory()) is not None:
            self._fill(storage)

    def on_hidden(self, freed: bool) -> None:
        """The block's call has ended, and the shard is the weight again."""
        if self.is_edited():
            self.write_back()
            with dtensor_internals.unwatched(), torch.no_grad():
                written = self.exact() if self._rounds else self.tensor
                if not dtensor_internals.share_memory(written, self._memory):  # as after `data` was assigned
                    self._memory.copy_(written)
                    self.tensor.data = self._memory
            self._version = dtensor_internals.version(written)
        self.touched = False
        if freed and self._exact is not None:
            self._exact = None
            dtensor_internals.set_class(self.tensor, _Rounded)
        if freed and (storage := self._exact_memory()) is not None:
            storage.resize_(0)

    def _wholes(self) -> list[Tensor]:
        return [each for each in (self._memory, self._exact) if each is not None]

    def _fill(self, storage: Any) -> None:
        if not storage.nbytes():
            self.parameter.order.request(self.parameter.gathering)
            whole = self.parameter.gather()
            storage.resize_(whole.nbytes)
            dtensor_internals.over(storage, whole).copy_(whole)
