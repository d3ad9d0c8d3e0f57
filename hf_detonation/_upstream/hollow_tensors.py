"""Tensors that have a shape and no values, so that a model can run in no time and no memory.

They claim to lie on the CPU, where autocast and autograd treat them as any other. What follows from a batch alone, such
as a mask or the places of its images, is really computed, so the model takes the branches that it would take.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from ..optimizer.model.uncopied import do_nothing
from .patching import changed
from .torch_internals import map_tensors, tensors_in

aten = torch.ops.aten
_MOST_REAL_BYTES = 1 << 24
# Ten times those of an 8B Llama's passes. A count gives each start the same result, which a clock would not.
_MOST_OPERATORS = 100_000
_INDEXING = (aten.index, aten.index_put, aten.index_put_)
Watch = Callable[[str, list[Tensor], list[Tensor]], None]
"""It is told of each operator: its name, what it reads and what it gives."""
CAST = aten._to_copy.__name__


class TooLong(RuntimeError):
    """A pass goes token by token, or waits for a value that never comes."""


class Hollow(Tensor):
    meta: Tensor
    kernels: dict[Any, Callable[..., Any]] = {}  # noqa: RUF012
    """What runs in place of these functions of torch."""

    def __new__(cls, meta: Tensor) -> "Hollow":
        own = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        own.meta = meta
        return own

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls.kernels.get(function, function)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _HollowMode(do_nothing).__torch_dispatch__(operator, types, args, kwargs)

    def __repr__(self, **unused: Any) -> str:  # type: ignore[override]
        return f"Hollow({tuple(self.shape)}, {self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.zeros(), spec)

    def data_ptr(self) -> int:
        raise RuntimeError("A kernel would read memory that does not exist.")

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype)

    def tolist(self) -> Any:
        return self.zeros().tolist()


def hollow(shape: Any, dtype: torch.dtype) -> Tensor:
    return Hollow(torch.empty(shape, dtype=dtype, device="meta"))


def stand_in(tensor: Tensor) -> Tensor:
    """Give a copy on the CPU. Only a few whole numbers keep their values."""
    is_known = not (tensor.is_floating_point() or tensor.is_meta or tensor.nbytes > _MOST_REAL_BYTES)
    return tensor.to("cpu", copy=True) if is_known and type(tensor) is Tensor else hollow(tensor.shape, tensor.dtype)


def memory_of(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor.meta if isinstance(tensor, Hollow) else tensor).untyped_storage()


@contextmanager
def running_hollow(watch: Watch, kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(changed(Hollow, "kernels", kernels))
        if jit := sys.modules.get("triton.runtime.jit"):  # its kernels only fill tensors that exist already
            launcher, own = jit.KernelInterface.__getitem__, threading.get_ident()

            def launcher_elsewhere(kernel: Any, grid: Any) -> Any:
                return do_nothing if threading.get_ident() == own else launcher(kernel, grid)

            stack.enter_context(changed(jit.KernelInterface, "__getitem__", launcher_elsewhere))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_HollowMode(watch))
        yield


class _HollowMode(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch, self.layouts, self.operators = watch, dict[Any, Any](), 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, self.operators = tensors_in((args, kwargs)), self.operators + 1
        if self.operators > _MOST_OPERATORS:
            raise TooLong
        if "c10d" in operator.namespace:
            raise RuntimeError("The pass needs other processes.")
        if any(type(each) is not Hollow and (type(each) is not Tensor or not each.is_cpu) for each in given):
            raise RuntimeError("The pass has reached a real weight, or a real device.")
        with torch._C.DisableTorchFunctionSubclass():
            result = self.run(operator, args, kwargs or {}, any(type(each) is Hollow for each in given))
        self.watch(operator.overloadpacket.__name__, given, tensors_in(result))
        return result

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], has_hollow: bool) -> Any:
        kind, is_random = operator.overloadpacket, torch.Tag.nondeterministic_seeded in operator.tags
        if torch.Tag.inplace_view in operator.tags and type(args[0]) is Hollow:
            return return_and_correct_aliasing(operator, args, kwargs, self.on_meta(operator, args, kwargs))
        if operator._schema.is_mutable and (has_hollow or is_random):
            return kwargs.get("out", args[0] if args else None) if operator._schema.returns else None
        if not (has_hollow or is_random):
            has_no_shape = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
            if operator.is_view or operator._schema.is_mutable or has_no_shape:
                return operator(*args, **kwargs)
            result = self.on_meta(operator, args, kwargs)
            is_small = sum(each.nbytes for each in tensors_in(result)) <= _MOST_REAL_BYTES
            return operator(*args, **kwargs | _on("cpu", kwargs)) if is_small else result
        if kind is aten._local_scalar_dense:
            return torch.zeros((), dtype=args[0].dtype).item()
        if kind is aten.nonzero:  # at most
            return hollow((args[0].numel(), args[0].ndim), torch.int64)
        if kind in _INDEXING:
            args = (args[0], [each for index in args[1] for each in _without_mask(index)], *args[2:])
        if kind is aten._grouped_mm:  # whose meta kernel takes only bf16
            narrow = (Hollow(each.meta.bfloat16()) for each in args[:2])
            return Hollow(self.on_meta(operator, (*narrow, *args[2:]), kwargs).meta.to(args[0].dtype))
        result = self.on_meta(operator, args, kwargs)
        if operator in (aten.topk.default, aten.max.dim):  # a router shares its tokens out evenly
            among = args[0].shape[args[1] if kind is aten.max else args[2] if len(args) > 2 else -1]
            return result[0], (torch.arange(result[1].numel()) % among).view(result[1].shape)
        return result

    def on_meta(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most meta kernels are slow, and each layer asks what the one before has asked."""
        key = operator, _described(args), _described(tuple(kwargs.items()))
        if layout := self.layouts.get(key):
            return Hollow(torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"))
        given = args, kwargs
        args, kwargs = map_tensors(lambda each: each.meta if type(each) is Hollow else each.to("meta"), given)
        try:
            result = operator(*args, **kwargs | _on("meta", kwargs))
        except NotImplementedError:  # as for the CTC loss
            if sum(each.nbytes for each in tensors_in(given)) > _MOST_REAL_BYTES:
                raise
            args, kwargs = map_tensors(lambda each: each.zeros() if type(each) is Hollow else each, given)
            result = map_tensors(lambda each: each.to("meta"), operator(*args, **kwargs))
        if isinstance(result, Tensor) and all(memory_of(result) is not memory_of(each) for each in tensors_in(args)):
            self.layouts[key] = _described(result)
        return map_tensors(Hollow, result)


def _on(device: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"device": torch.device(device)} if "device" in kwargs else {}


def _without_mask(index: Tensor | None) -> list[Any]:
    """Give the indices that a mask stands for. A hollow one takes everything."""
    if index is None or index.dtype != torch.bool:
        return [index]
    count = math.prod(index.shape) if type(index) is Hollow else int(index.count_nonzero())
    return [hollow((count,), torch.int64)] * index.ndim


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)
