"""Reads this process's part of each global batch, whose rows follow from the seed and the step alone."""

import inspect
import math
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from accelerate.utils import send_to_device, synchronize_rng_states
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers import PreTrainedModel, Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..._upstream import trainer_internals
from ...distributed.run import current_run
from ...distributed.topology import Topology
from ...distributed.waiting import WAITS
from ...plugin.data_position import DataPosition, shuffler_of
from ..callbacks import flexdemo_in, waits_in_every_step
from ..checkpoints.preemption import shelter_worker
from .micro_batches import MicroBatches, MicroSteps, has_own_loss
from .row_shares import RowShares
from .sampler_seed import SamplerSeed

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LOADER_OPTIONS = ("num_workers", "prefetch_factor", "pin_memory", "multiprocessing_context", "timeout")
# The second batch of a trial is no larger than takes so long.
_TRIAL_SECONDS = 5.0


def batch_sampler_of(loader: Any) -> Any:
    sampler = getattr(loader, "batch_sampler", None)
    return sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler


def why_not_split(trainer: Trainer, loader: Any) -> str | None:
    """Give the reason why the rows of a step cannot be split freely, if there is one."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return "the data is a stream"
    if trainer_internals.makes_own_batches(trainer) or type(batch_sampler_of(loader)) is not BatchSampler:
        return "this Trainer chooses the rows of its batches itself"
    if not isinstance(loader, DataLoaderShard) or trainer.accelerator.split_batches:
        return "Accelerate is told to split or dispatch the batches"
    modules = list(trainer.model.modules())
    if any(isinstance(each, _BATCH_NORMS) for each in modules):
        return "the model's BatchNorm needs whole batches"
    models = (each for each in modules if isinstance(each, PreTrainedModel))
    if any("return_loss" in inspect.signature(type(each).forward).parameters for each in models):
        return "the model's loss compares the rows of a batch with each other"  # as CLIP's does
    if trainer.args.dataloader_drop_last and has_own_loss(trainer):
        return "a loss of your own with dataloader_drop_last gets whole batches"
    return None


@dataclass
class SizedLoader:
    """Stands for the loader where Trainer counts its batches."""

    dataset: Any
    batches: int

    def __len__(self) -> int:
        return self.batches


@dataclass
class _Part:
    """This process's part of one step."""

    rows: list[list[int]]
    """The numbers of the rows in each micro-batch."""
    real: int
    """How many micro-batches count. The others only keep the node's processes in step."""
    node_rows: int
    other_rows: int
    order: int


@dataclass
class _Collating:
    """A data set whose items are the parts of steps, so that workers and pinning serve them as they serve batches."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, part: _Part) -> dict[str, Any]:
        began = time.perf_counter()
        batches = [(len(rows), self.load(rows)) for rows in part.rows]
        return vars(part) | {"rows": [], "batches": batches, "seconds": time.perf_counter() - began}

    def load(self, rows: list[int]) -> Any:
        read = getattr(self.dataset, "__getitems__", None)
        return self.collate(read(rows) if read else [self.dataset[row] for row in rows])


class SplitBatches:
    """Gives each process its part of a global batch, as micro-batches. Every process must make the same calls.

    Trainer still gets `gradient_accumulation_steps` batches for a step. The last of them holds all the micro-batches.
    """

    def __init__(
        self, trainer: Trainer, loader: Any, topology: Topology, rows: int, position: DataPosition, follows_speeds: bool
    ) -> None:
        self._trainer, self._loader, self._topology, self.position = trainer, loader, topology, position
        self.rows, self._accumulation = rows, trainer.args.gradient_accumulation_steps
        self._sampler, self._most = batch_sampler_of(loader).sampler, trainer_internals.batch_size(trainer)
        if isinstance(self._sampler, LengthGroupedSampler):  # it groups by a node's own batch size
            self._sampler.batch_size = max(rows // trainer.accelerator.num_processes, 1)
        self._epoch_rows, self._seed = len(self._sampler), SamplerSeed(loader, trainer.args)
        if trainer.args.dataloader_drop_last:
            self._epoch_rows -= self._epoch_rows % (rows if rows % self._accumulation else rows // self._accumulation)
        self.sized = SizedLoader(loader.dataset, math.ceil(self._epoch_rows * self._accumulation / rows))
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        sizes, aheads = zip(*topology.world.gather_numbers([self._most, ahead]), strict=True)
        capacities = [sum(sizes[rank] for rank in ranks) for ranks in topology.replica_ranks]
        most_ahead = current_run().as_founded("the steps that a data loader reads ahead", max(aheads))
        self._options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        if ahead > most_ahead:  # the split is known no earlier
            fewer = {"num_workers": min(loader.num_workers, most_ahead), "prefetch_factor": 1}
            self._options |= (
                fewer if most_ahead else dict.fromkeys(_LOADER_OPTIONS[1:]) | {"num_workers": 0, "timeout": 0}
            )
        self._shares = RowShares(topology, rows, capacities, most_ahead, follows_speeds)
        self.steps = MicroSteps(trainer, topology, self._report)
        self._optimizer_seconds: float | None = None
        """The optimizer's own time up to the last report."""
        self._step = 0
        self._parts: Iterator[dict[str, Any]] | None = None
        self._order: np.ndarray | None = None
        """The order of this epoch's rows."""
        self._underway: tuple[float, dict[str, Any]] | None = None

    @property
    def rows_per_batch(self) -> float:
        return (
            self.rows // self._accumulation if self.rows % self._accumulation == 0 else self.rows / self._accumulation
        )

    @property
    def used_up(self) -> bool:
        return self.position.batches >= len(self.sized)

    def start_epoch(self, epoch: int) -> None:
        self.position, self._parts, self._order = self._seed.start_epoch(epoch), None, None

    def resume_epoch(self, accumulation: int) -> None:
        self._seed.resume_epoch(self.position)
        self.position.rewind(self._loader)
        self._parts, self._order = None, self._draw_order()

    def shared_state(self) -> Any:
        return self._shares.state_dict()

    def move_to(self, position: DataPosition, shared_state: Any) -> None:
        """Move to where the members are, on a node that is still alone."""
        self.position, self._parts, self._order, self._underway = position, None, None, None
        self._shares.load_state_dict(shared_state)
        self._seed.resume_epoch(position)
        position.rewind(self._loader)
        if position.batches:  # otherwise they have yet to draw the order, and all do that together
            self._order = self._draw_order()

    @property
    def node_rows(self) -> int | None:
        return None if self._underway is None else self._underway[1]["node_rows"]

    def fetch(self, get_batch_samples: Callable[..., Any], unread: Any, count: int, device: Any) -> Any:
        if self.used_up:  # a run that was saved at the last step of an epoch enters that epoch again
            return [], None
        if self._shares.regroup(self._step):
            self._parts = None
        if self._shares.begin(self._step, travel=1 if self._is_blocking else 2):
            self._parts = None
        if self._parts is None:
            self._parts = self._read()
        part = next(self._parts)
        self._underway = WAITS.busy_clock(), part
        self.position.move_to(self.position.batches + count)
        batches = [(rows, send_to_device(batch, device)) for rows, batch in part["batches"]]
        last = self.steps.weigh(get_batch_samples, batches, part["real"], device)
        per_row = self._shares.tokens_per_row
        self.steps.set_share(self._shares.planned(self._step), per_row and per_row * part["other_rows"])
        return [*[MicroBatches()] * (count - 1), last], None

    def end_step(self) -> None:
        if self._underway is not None:
            self._underway, self._step = None, self._step + 1

    def try_speed(self) -> None:
        """A node that is about to join times a row, and then as many as it soon can. A collective of the node."""
        model, replica, speeds, rows = self._trainer.model, self._topology.replica, [], 1
        data = _Collating(self._loader.dataset, self._loader.collate_fn)
        for _ in range(2):
            began = time.perf_counter()
            model.eval()  # so that a script's collator can tell that these rows are not trained
            batch = data.load([row % len(self._sampler) for row in range(rows)])
            loaded = time.perf_counter()
            model.train()
            self.steps.try_out(send_to_device(batch, self._trainer.args.device))
            seconds = self._busy_seconds(loaded - began, time.perf_counter() - loaded)
            speeds.append(rows * replica.size / seconds)
            rows = replica.least(max(1, min(self._most, int(_TRIAL_SECONDS / seconds))))
        self._shares.own.note_trial(max(speeds))

    @property
    def _is_blocking(self) -> bool:
        flexdemo = flexdemo_in(self._trainer.optimizer)
        return flexdemo is not None and waits_in_every_step(flexdemo)

    def _report(self) -> None:
        """Report this node's speed ahead of the step's exchange. The update's time is that of the step before."""
        flexdemo = flexdemo_in(self._trainer.optimizer)
        assert self._underway is not None and flexdemo is not None
        began, part = self._underway
        before, self._optimizer_seconds = self._optimizer_seconds, flexdemo.metrics()["compress_seconds"]
        updating = 0.0 if before is None else max(self._optimizer_seconds - before, 0.0)
        busy = self._busy_seconds(part["seconds"], WAITS.busy_clock() - began + updating)
        rows = part["node_rows"]
        self._shares.report(rows, rows + part["other_rows"], self.steps.node_tokens, busy, part["order"])
        self._trainer._evaluation.speed = self._shares.own.speed

    def _busy_seconds(self, loading: float, computing: float) -> float:
        """Workers load while the model runs. Their own clock counts, since rows that were read ahead seem free."""
        workers = self._options["num_workers"]
        return max(loading / workers, computing) if workers else loading + computing

    def _draw_order(self) -> np.ndarray:
        """Draw the epoch's order as Trainer's own loader would, so that whole batches would hold the same rows."""
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self.position.epoch)
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(self.position.epoch)
        if (shuffler := shuffler_of(self._loader)) is not None:
            synchronize_rng_states(["generator"], shuffler)
            self.position.shuffler = shuffler.get_state()
        with torch.random.fork_rng([]):  # for a sampler without a generator: the nodes' global ones have gone apart
            torch.default_generator.manual_seed(self._trainer.args.seed + self.position.epoch)
            return np.fromiter(self._sampler, np.int64, len(self._sampler))[: self._epoch_rows]

    def _read(self) -> Iterator[dict[str, Any]]:
        self._order = self._draw_order() if self._order is None else self._order
        loader, order = self._loader, map(int, self._order[self.position.batches // self._accumulation * self.rows :])
        seed = f"{self._trainer.args.seed} {self.position.epoch} {self.position.batches}"
        parts: DataLoader[Any] = DataLoader(
            _Collating(loader.dataset, loader.collate_fn),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._plan(order, self._step),
            collate_fn=dict,
            generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())),
            worker_init_fn=partial(shelter_worker, loader.worker_init_fn),
            **self._options,
        )
        return iter(parts)

    def _plan(self, order: Iterator[int], first_step: int) -> Iterator[_Part]:
        node, replica = self._topology.link.index, self._topology.replica
        for step in count(first_step):
            if not (rows := list(islice(order, self.rows))):
                return
            shares = self._shares.of_step(step, len(rows))
            of_node = rows[sum(shares[:node]) :][: shares[node]]
            # A node's processes run equally many micro-batches, of sizes as equal as can be.
            passes = math.ceil(len(of_node) / (replica.size * self._most))
            if self._shares.planned(step).planned:  # only a node that rests goes without a gradient
                passes = max(passes, 1)
            places = range(replica.index, passes * replica.size, replica.size)
            own = [each for place in places if (each := of_node[place :: passes * replica.size])]
            checksum = zlib.crc32(np.array(rows, np.int64).data)
            yield _Part(
                own + [rows[:1]] * (passes - len(own)), len(own), len(of_node), len(rows) - len(of_node), checksum
            )
