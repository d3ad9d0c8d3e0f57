"""Reads, compares and writes the state of a model that no optimizer trains: buffers, and small frozen parameters.

A forward pass may replace a buffer, reshape it or register a new one, so each is known by its name and its *kind*: a
text with its type and shape. A value is only ever written into a buffer of its own kind.
"""

import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...compression.tiling import held_rows
from ...distributed.channel import Channel, as_bytes
from ...distributed.parameters import local, reshard
from ..exchange.weighted_sums import MODULUS, gather_sums, weighted_sums
from ..schedules.look_ahead import bit_sums

Values = dict[str, Tensor]
"""By name, whole copies on the host."""
Kinds = dict[str, str]
Table = dict[str, list[Any]]
"""By name, the kind and a sum of the bits."""

MOST_FROZEN_ENTRIES = 1 << 22
"""More than these are a pretrained base or a teacher, which is too large to read in every step, or to send."""
# Larger buffers of integers are masks or quantised weights. No copy of them is kept.
_MOST_KEPT_INTEGER_BYTES = 1 << 24


class ModelBuffers:
    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = [weakref.ref(model) for model in models]

    def find(self) -> dict[str, Tensor]:
        """transformers' rotary tables follow a length that their module remembers, so each process keeps its own."""
        buffers: dict[str, Tensor] = {}
        frozen: dict[str, Tensor] = {}
        for prefix, module in self._modules():
            if "max_seq_len_cached" not in vars(module):
                buffers |= dict(module.named_buffers(prefix, recurse=False))
            frozen |= {name: p for name, p in module.named_parameters(prefix, recurse=False) if not p.requires_grad}
        if sum(map(Tensor.numel, frozen.values())) <= MOST_FROZEN_ENTRIES:
            buffers |= frozen
        return {name: tensor for name, tensor in buffers.items() if _is_dense(tensor)}

    def unsaved(self) -> set[str]:
        """The names that `state_dict` leaves out."""
        saved = {f"{prefix}.{key}" for prefix, model in self._alive() for key in model.state_dict()}
        return self.find().keys() - saved

    def table(self) -> Table:
        """Without the frozen parameters."""
        found = {name: tensor for name, tensor in self.find().items() if not isinstance(tensor, nn.Parameter)}
        sums: dict[str, int] = {}
        for device in {tensor.device for tensor in found.values()}:
            names = [name for name, tensor in found.items() if tensor.device == device]
            sums |= dict(zip(names, bit_sums(_words(found[name]) for name in names), strict=True))
        return {name: [kind_of(tensor), sums[name]] for name, tensor in found.items()}

    def frozen_table(self, replica: Channel) -> Table:
        """Give the kinds and sums of the small frozen parameters. A collective of the node.

        The sums are the same however a parameter is sharded.
        """
        frozen = {name: tensor for name, tensor in self._resharded().items() if isinstance(tensor, nn.Parameter)}
        cut = {name: tensor for name, tensor in frozen.items() if isinstance(tensor, DTensor)}
        starts = {name: _held(each).start * each.shape[1:].numel() * each.dtype.itemsize for name, each in cut.items()}
        own = weighted_sums(list(map(_bytes, frozen.values())), [starts.get(name, 0) for name in frozen], Tensor.detach)
        sums = dict(zip(frozen, own, strict=True))
        shards = zip(*gather_sums([sums[name] for name in cut], replica), strict=True) if cut else ()
        sums |= {name: sum(parts) % MODULUS for name, parts in zip(cut, shards, strict=True)}
        return {name: [kind_of(tensor), sums[name]] for name, tensor in frozen.items()}

    def compare(
        self, table: Table, among: Channel, replica: Channel, but: Kinds, source: int = 0
    ) -> tuple[Values, set[str]]:
        """The `source` member's values of the buffers that differ, and the names of those whose kinds differ.

        Every process must call this, and gets what its node's first process has found.
        """
        inside = Channel(None, replica.peers) if among is replica else replica
        if not inside.anywhere(len({own for (own,) in among.gather_numbers([digest_of(table)])}) > 1):
            return {}, set()
        tables = inside.gather_json(among.gather_json(table))[0]
        kinds = {
            name: kind
            for name, (kind, total) in tables[source].items()
            if but.get(name) != kind and any(own[0] == kind and own[1] != total for own in _entries(tables, name))
        }
        data = pack(kinds, self.read(kinds, replica))
        among.relay(data, sorted(range(among.size), key=lambda member: member != source))
        inside.relay(data)
        names = {name for own in tables for name in own}
        return unpack(kinds, data), {name for name in names if len({own[0] for own in _entries(tables, name)}) > 1}

    def read(self, kinds: Kinds, replica: Channel | None = None) -> Values:
        """Give the values that are here and of that kind. For sharded parameters, this is a collective of the node."""
        return {name: _whole(tensor, replica) for name, tensor in self._fitting(kinds).items()}

    def write(self, values: Values) -> None:
        """Set the values in place, as DDP does, so that buffers which are tied stay so."""
        for name, tensor in self._fitting(kinds_of(values)).items():
            _overwrite(tensor, values[name][_held(tensor)] if isinstance(tensor, DTensor) else values[name])

    def register(self, name: str, value: Tensor, persistent: bool) -> None:
        """One that a run had made or reshaped. Unless it is `persistent` it may be a cache, which keeps its shape."""
        prefix, _, leaf = name.rpartition(".")
        module = dict(self._modules()).get(prefix)
        present = getattr(module, leaf, None)
        is_due = present is None or (present.shape != value.shape and (persistent or not present.numel()))
        if module is not None and is_due:
            beside = next(chain(module.buffers(), *(model.parameters() for _, model in self._alive())))
            vars(module).pop(leaf, None)
            module.register_buffer(leaf, value.to(beside.device, copy=True), persistent)

    @contextmanager
    def showing(self, values: Values) -> Iterator[None]:
        own = {name: local(tensor).clone() for name, tensor in self._fitting(kinds_of(values)).items()}
        self.write(values)
        try:
            yield
        finally:
            for name, tensor in self._fitting(kinds_of(values)).items():
                _overwrite(tensor, own.get(name, local(tensor)))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what the body does to them. If it replaces one, the numbers that modules remember go back too."""
        frozen = [tensor for tensor in self._resharded().values() if isinstance(tensor, nn.Parameter)]
        modules = [_Attributes(module) for _, module in self._modules()]
        tensors = [*frozen, *(tensor for each in modules for tensor in each.buffers.values())]
        copies = [(each, local(each).to("cpu", copy=True)) for each in tensors if _is_worth_a_copy(each)]
        try:
            yield
        finally:
            self._resharded()
            is_replaced = any(map(_Attributes.are_replaced, modules))
            for tensor, copy in copies:
                if kind_of(local(tensor)) != kind_of(copy):
                    tensor.data, is_replaced = copy.to(tensor.device), True
                elif not same_bits(local(tensor).cpu(), copy):
                    _overwrite(tensor, copy)
            for each in modules if is_replaced else ():
                each.put_back()

    def _alive(self) -> Iterator[tuple[str, nn.Module]]:
        models = (reference() for reference in self._models)
        return ((str(index), model) for index, model in enumerate(models) if model is not None)

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[nn.Module] = set()
        return (pair for prefix, model in self._alive() for pair in model.named_modules(seen, prefix))

    def _resharded(self) -> dict[str, Tensor]:
        found = self.find()
        if not any(isinstance(tensor, nn.Parameter) for tensor in found.values()):
            return found
        for _, model in self._alive():
            reshard(model)
        return self.find()

    def _fitting(self, kinds: Kinds) -> dict[str, Tensor]:
        found = self._resharded() if kinds else {}
        return {name: found[name] for name, kind in kinds.items() if name in found and kind_of(found[name]) == kind}


def kind_of(tensor: Tensor) -> str:
    return " ".join(map(str, (str(tensor.dtype).removeprefix("torch."), *tensor.shape)))


def kinds_of(values: Values) -> Kinds:
    return {name: kind_of(value) for name, value in values.items()}


def digest_of(table: Table, salt: int = 0) -> int:
    return zlib.crc32(repr((salt, sorted(table.items()))).encode())


def same_bits(one: Tensor, other: Tensor) -> bool:
    return _bytes(one).equal(_bytes(other))


def pack(kinds: Kinds, values: Values) -> Tensor:
    """A byte for each buffer that says whether `values` has it, and then the buffers. `kinds` fix the size."""
    present = torch.tensor([name in values for name in kinds], dtype=torch.uint8, device="cpu")
    parts = (_bytes(values[n]) if n in values else present.new_zeros(_nbytes(kind)) for n, kind in kinds.items())
    return torch.cat([present, *parts])


def unpack(kinds: Kinds, data: Tensor) -> Values:
    present, *parts = data.split([len(kinds), *map(_nbytes, kinds.values())])
    values = {name: _empty(kind, "cpu") for name, kind in kinds.items()}
    for value, part in zip(values.values(), parts, strict=True):
        as_bytes(value).copy_(part)
    return {name: value for (name, value), flag in zip(values.items(), present.tolist(), strict=True) if flag}


def _entries(tables: Sequence[Table], name: str) -> Iterator[list[Any]]:
    return (table.get(name, [None, None]) for table in tables)


def _empty(kind: str, device: str) -> Tensor:
    dtype, *shape = kind.split()
    return torch.empty(list(map(int, shape)), dtype=getattr(torch, dtype), device=device)


def _nbytes(kind: str) -> int:
    return _empty(kind, "meta").nbytes


def _is_dense(tensor: Tensor) -> bool:
    """Quantised weights of other libraries, sparse tensors and those that wait for their shape are not."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, DTensor)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _is_worth_a_copy(tensor: Tensor) -> bool:
    return _is_dense(tensor) and (tensor.is_floating_point() or local(tensor).nbytes <= _MOST_KEPT_INTEGER_BYTES)


def _bytes(tensor: Tensor) -> Tensor:
    return as_bytes(local(tensor).resolve_conj().contiguous())


def _words(tensor: Tensor) -> Tensor:
    raw = _bytes(tensor)
    if len(raw) % 4 or raw.storage_offset() % 4:
        raw = torch.cat([raw, raw.new_zeros(-len(raw) % 4)])
    return raw.view(torch.int32)


def _held(tensor: DTensor) -> slice:
    rows = held_rows(tensor)
    return slice(rows.start, rows.stop)


def _whole(tensor: Tensor, replica: Channel | None) -> Tensor:
    own = local(tensor).to("cpu", copy=True)
    if not isinstance(tensor, DTensor):
        return own
    assert replica is not None
    padded = own.new_zeros(-(-len(tensor) // replica.size), *tensor.shape[1:])
    padded[: len(own)] = own
    return replica.start_gather(as_bytes(padded)).wait().view(own.dtype).view(-1, *tensor.shape[1:])[: len(tensor)]


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    """Through `data`, which leaves the version alone. An expanded tensor cannot be written to."""
    if not isinstance(tensor, DTensor) and 0 in tensor.stride():
        tensor.data = value.to(tensor.device, copy=True)
    else:
        with torch.inference_mode(tensor.is_inference()):
            local(tensor).data.copy_(value)


class _Attributes:
    """The attributes of a module that a forward pass may set along with a buffer, such as the length of a cache."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._names = module, set(dir(module))
        self.buffers, self._plain = self._find_buffers(), self._find_plain()

    def are_replaced(self) -> bool:
        now = self._find_buffers()
        return any(now.get(name) is not self.buffers.get(name) for name in now | self.buffers)

    def put_back(self) -> None:
        for name in self._find_buffers() | self._find_plain() | self.buffers:
            if name not in self._names or name in self._plain:
                delattr(self._module, name)
            elif name not in vars(self._module):
                setattr(self._module, name, self.buffers.get(name))
        vars(self._module).update(self._plain)

    def _find_buffers(self) -> dict[str, Tensor]:
        return dict(self._module.named_buffers(recurse=False, remove_duplicate=False))

    def _find_plain(self) -> dict[str, Any]:
        own = vars(self._module).items()
        return {
            name: each for name, each in own if isinstance(each, int | float | Tensor | None) and name != "training"
        }
