"""Describes buckets and shards to the kernels as tables on the device, and launches one kernel per call."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...buckets import Bucket, Piece, Span
from ...update_rules import Rates, Rule
from ...wire import malformed
from ..contract import Merge, Shards, dct_basis
from ..portable import TorchKernel
from . import blocks, runs
from .butterfly import SIDE
from .tables import piece_row, rule_row, run_row, shard_row

# Two warps give each thread one column of a block, and six such programs fill a multiprocessor's 65,536 registers.
_BLOCK_OPTIONS, _PROGRAMS_PER_PROCESSOR = {"num_warps": 2, "maxnreg": 168}, 6


class _Table(NamedTuple):
    parts: Tensor
    work: int
    """Blocks or tiles."""
    shards: list[int]
    """The shards that the parts count through."""


class TritonKernel(TorchKernel):
    """Leaves sides above 64, and sending spans, to the torch back end. A CPU device needs Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._on_gpu = device.type == "cuda"
        self.piece_entries = min(self.piece_entries, 1 << 21)  # small pieces fill buckets well, at no cost here
        processors = torch.cuda.get_device_properties(device).multi_processor_count if self._on_gpu else 0
        self.programs = _PROGRAMS_PER_PROCESSOR * processors or 2
        self._scratch_rows = torch.empty(
            (self.programs, blocks.SCRATCH_ENTRIES.value), dtype=torch.float32, device=device
        )
        self._malformed = torch.zeros(1, dtype=torch.int32, device=device)
        self._tables: WeakKeyDictionary[Bucket[Any], _Table | None] = WeakKeyDictionary()
        self._factors = cache(partial(_factors, device))
        # By value: the allocator tends to put gradients where they were, and most buckets share their rules.
        self._cached = lru_cache(maxsize=1024)(partial(_upload, device))

    def all_finite(self, gradients: Sequence[Tensor]) -> bool:
        rows, tiles = [], 0
        for gradient in gradients:
            if entries := gradient.numel():
                rows.append(run_row(tiles, gradient.data_ptr(), 0, entries))
                tiles += -(-entries // runs.SCAN_TILE.value)
        if not rows:
            return True
        flag = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._launch(runs.scan, tiles, self._cached(tuple(rows), torch.int64), len(rows), flag)
        return not flag.item()

    def encode_blocks(
        self, bucket: Bucket[Piece], shards: Shards, payload: Tensor, dct: bool, decay: float, subtract: float
    ) -> None:
        if table := self._table(bucket, shards):
            arguments = self._factors(dct, False), int(dct), payload, float(decay), float(subtract)
            self._launch_blocks(blocks.encode, table, shards, *arguments)
        else:
            super().encode_blocks(bucket, shards, payload, dct, decay, subtract)

    def apply_blocks(self, bucket: Bucket[Piece], shards: Shards, payloads: Tensor, dct: bool, merge: Merge) -> None:
        if table := self._table(bucket, shards):
            replicas, gap = len(payloads), payloads.stride(0)
            assert payloads.data_ptr() % 4 == gap % 4 == 0 and replicas < 1 << 16
            shares = self._cached(_shares(replicas, merge), torch.float32)
            arguments = (
                self._factors(True, True),
                int(dct),
                int(merge),
                payloads,
                replicas,
                gap,
                shares,
                self._malformed,
            )
            self._launch_blocks(blocks.apply, table, shards, *arguments)
        else:
            super().apply_blocks(bucket, shards, payloads, dct, merge)

    def descend(self, bucket: Bucket[Span], shards: Shards) -> None:
        if table := self._table(bucket, shards):
            self._launch(runs.descend, table.work, *self._describe(table, shards))

    def check_applied(self) -> None:
        if self._malformed.item():
            self._malformed.zero_()
            raise malformed()

    def _require(self, conditions: Sequence[Tensor]) -> None:
        if conditions:
            self._malformed |= ~torch.stack(list(conditions)).all()

    def _table(self, bucket: Bucket[Any], shards: Shards) -> _Table | None:
        if bucket not in self._tables:
            self._tables[bucket] = _describe_bucket(self.device, bucket, shards)
        return self._tables[bucket]

    def _describe(self, table: _Table, shards: Shards) -> tuple[Tensor, int, Tensor, Tensor]:
        """The first arguments of a kernel."""
        rules: dict[tuple[Rule, Rates], int] = {}
        own = [shards[number] for number in table.shards]
        rows = tuple([shard_row(shard, rules.setdefault((shard.rule, shard.rates), len(rules))) for shard in own])
        rule_rows = tuple([rule_row(*rule) for rule in rules])
        return table.parts, len(table.parts), self._cached(rows, torch.int64), self._cached(rule_rows, torch.float32)

    def _launch_blocks(self, step: Any, table: _Table, shards: Shards, *arguments: Any) -> None:
        common = *self._describe(table, shards), table.work, self._scratch_rows
        self._launch(step, min(table.work, self.programs), *common, *arguments, **_BLOCK_OPTIONS)

    def _launch(self, step: Any, programs: int, *arguments: Any, **options: int) -> None:
        # Triton launches on the current device. Without contraction, every compiler and GPU rounds as the source says.
        with torch.cuda.device(self.device if self._on_gpu else -1):
            self._run(step, programs, *arguments, enable_fp_fusion=False, **options)

    def _run(self, step: Any, programs: int, *arguments: Any, **options: int) -> None:
        step[(programs,)](*arguments, **options)


def _upload(device: torch.device, rows: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    """From pinned memory, a copy does not wait for the device; torch keeps that memory until the copy is done."""
    return torch.tensor(rows, dtype=dtype, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True)


def _describe_bucket(device: torch.device, bucket: Bucket[Any], shards: Shards) -> _Table | None:
    """`None` if the kernels have nothing to do with it."""
    parts = bucket.parts
    if not parts or (isinstance(parts[0], Piece) and any(max(piece.block[:2]) > SIDE.value for piece in parts)):
        return None
    numbers = {shard: number for number, shard in enumerate(dict.fromkeys(part.shard for part in parts))}
    if isinstance(parts[0], Span):
        *firsts, work = accumulate((-(-span.entries // runs.DESCEND_TILE.value) for span in parts), initial=0)
        rows = [
            run_row(first, numbers[span.shard], span.start, span.entries)
            for span, first in zip(parts, firsts, strict=True)
        ]
    else:
        assert 8 * bucket.payload_bytes < 1 << 31  # the kernels count its bits in 32
        *firsts, work = accumulate((piece.blocks for piece in parts), initial=0)
        rows = [
            piece_row(piece, first, numbers[piece.shard], at, shards[piece.shard])
            for (piece, at), first in zip(bucket.placed, firsts, strict=True)
        ]
    return _Table(_upload(device, tuple(rows), torch.int64), work, list(numbers))


def _factors(device: torch.device, dct: bool, inverse: bool) -> Tensor:
    """The `bases` of `transform_by_products`. Without `dct` they are identities, and the products only copy."""
    factors = torch.zeros((SIDE.value, 2, SIDE.value, SIDE.value), dtype=torch.float32, device="cpu")
    for size in range(1, SIDE.value + 1):
        basis = dct_basis(size) if dct else torch.eye(size, device="cpu")
        factors[size - 1, :, :size, :size] = torch.stack([basis.T, basis] if inverse else [basis, basis.T])
    return factors.to(device)


@cache
def _shares(replicas: int, merge: Merge) -> tuple[float, ...]:
    return tuple(1 / (max(senders, 1) if merge == Merge.SENDERS else replicas) for senders in range(replicas + 1))
