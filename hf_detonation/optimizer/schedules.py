"""When to exchange. A schedule owns the anchors and the exchanges that are still to be applied."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compression.buckets import Shape, plan_spans
from ..compression.kernels.contract import Kernel, Shard, Shards
from ..compression.update_rules import Rates, Rule
from ..compression.wire import Report
from ..distributed.parameters import local
from ..distributed.topology import Topology
from ..replicators import BucketReplicator
from . import drift
from .exchange import Exchange
from .progress import Pending, Progress
from .trained_params import TrainedParam
from .updater import Gradients, Updater


class Schedule(ABC):
    def __init__(
        self,
        params: Sequence[TrainedParam],
        settings: Mapping[str, Any],
        progress: Progress,
        kernel: Kernel,
        topology: Topology,
    ) -> None:
        """Every process must call this."""
        self.params, self.progress, self.kernel = params, progress, kernel
        self.sync_every, self.delay = settings["sync_every"], settings["delay"]
        self.updater, self.link = Updater(params, topology), topology.link
        self.repairs = 0
        self._drifted = False
        self.exchanges = []
        for fragment in split_evenly([param.tensor.numel() for param in params], settings.get("fragments", 1)):
            shapes: dict[BucketReplicator, dict[int, Shape]] = defaultdict(dict)
            for number in fragment:
                shapes[params[number].replicator][number] = local(params[number].tensor).shape
            self.exchanges.append(Exchange(shapes, kernel, topology.link, local(params[0].tensor).device))

    def step(self, gradients: Gradients, dropped: bool) -> None:
        progress = self.progress
        progress.step += 1
        progress.unreported_steps += 1
        progress.unreported_drops += dropped
        progress.lrs = [float(param.group["lr"]) for param in self.params]
        self._step(gradients, dropped)
        while progress.pending and progress.pending[0].due <= progress.step:
            self._apply(progress.pending.pop(0))

    def finish(self) -> None:
        while self.progress.pending:
            self._apply(self.progress.pending.pop(0))

    def repair_drift(self, numbers: Iterable[int]) -> None:
        self.repairs += drift.repair(self.link, self._shared_tensors(numbers))
        self._drifted = False

    def pending_directions(self) -> Iterator[tuple[TrainedParam, str, Tensor]]:
        """Waits for the exchanges in flight, and gives what a state must hold in their place. Applies nothing."""
        for pending in self.progress.pending:
            if pending.transfers is not None:
                exchange, to_direction = self.exchanges[pending.fragment], (Rule(), Rates(-1.0, 1.0))
                weights = {number: local(self.params[number].tensor) for number in exchange.numbers}
                shards = {n: Shard(w.new_zeros(w.shape), None, None, (), *to_direction) for n, w in weights.items()}
                pending.report = exchange.apply(pending.transfers, shards, pending.exchange_index)
                yield from ((self.params[number], pending.state_name, shard.weight) for number, shard in shards.items())

    @abstractmethod
    def _step(self, gradients: Gradients, dropped: bool) -> None: ...

    @abstractmethod
    def _apply(self, pending: Pending) -> None: ...

    def _send(self, fragment: int, shards: Shards, wait: bool) -> None:
        """Exchange a fragment. With `wait`, also update `shards` along the result; otherwise leave it pending."""
        progress, exchange = self.progress, self.exchanges[fragment]
        exchange_index, steps, drops = (
            progress.exchange_counts[fragment],
            progress.unreported_steps,
            progress.unreported_drops,
        )
        progress.exchange_counts[fragment] += 1
        progress.unreported_steps = progress.unreported_drops = 0
        checked = self.link.size > 1 and exchange_index % max(1, drift.STEPS_PER_CHECK // self.sync_every) == 0
        fingerprint = drift.fingerprint(self._shared_tensors(exchange.numbers)) if checked else 0
        if wait:
            self._note(exchange.run(shards, exchange_index, drops, fingerprint), steps)
        else:
            transfers = list(exchange.start(shards, exchange_index, drops, fingerprint))
            progress.pending.append(Pending(fragment, exchange_index, progress.step + self.delay, steps, transfers))

    def _receive(self, pending: Pending, shards: Shards) -> None:
        if pending.transfers is not None:
            pending.report = self.exchanges[pending.fragment].apply(pending.transfers, shards, pending.exchange_index)
        else:
            for number, shard in shards.items():
                shard.gradient = self.params[number].state.pop(pending.state_name)
            for bucket in plan_spans({number: shard.weight.shape for number, shard in shards.items()}):
                self.kernel.descend(bucket, shards)
        self._note(pending.report, pending.steps)

    def _note(self, report: Report, steps: int) -> None:
        self.progress.dropped.record(report.dropped, steps)
        self._drifted |= report.drifted

    def _repair_if_drifted(self, fragment: int) -> None:
        if self._drifted:
            self.repair_drift(self.exchanges[fragment].numbers)

    def _shared_tensors(self, numbers: Iterable[int]) -> list[Tensor]:
        return [tensor for number in numbers for tensor in self.params[number].shared_tensors()]


class EveryStep(Schedule):
    """The gradient goes into the momentum, and the update acts on what the replicas exchange."""

    def _step(self, gradients: Gradients, dropped: bool) -> None:
        if not self.delay:
            with self.updater.updating(gradients, self.progress.lrs) as shards:
                self._send(0, shards, wait=True)
            self._repair_if_drifted(0)
            return
        unchanged = (), Rule(), Rates(0.0, 1.0)
        shards = {
            number: Shard(local(param.tensor), gradient, param.state.get("momentum"), *unchanged)
            for number, (param, gradient) in enumerate(zip(self.params, gradients, strict=True))
        }
        self._send(0, shards, wait=False)

    def _apply(self, pending: Pending) -> None:
        # In `finish`, these are the last step's rates: a scheduler may have gone on to zero since.
        with self.updater.updating([None] * len(self.params), self.progress.lrs) as shards:
            self._receive(pending, shards)
        self._repair_if_drifted(0)


class LocalSteps(Schedule):
    """Each replica updates its own weights, and now and then exchanges how far they are from a shared anchor."""

    def __init__(self, params: Sequence[TrainedParam], *args: Any) -> None:
        super().__init__(params, *args)
        self._spans = plan_spans({number: local(param.tensor).shape for number, param in enumerate(params)})

    def _step(self, gradients: Gradients, dropped: bool) -> None:
        progress, fragments = self.progress, len(self.exchanges)
        for param in self.params:
            if "anchor" not in param.state:
                param.state["anchor"] = local(param.tensor).clone(memory_format=torch.contiguous_format)
        if not dropped:
            with self.updater.updating(gradients, progress.lrs) as shards:
                for bucket in self._spans:
                    self.kernel.descend(bucket, shards)
        for fragment in range(fragments):
            progress.unsent[fragment] = True
            if (progress.step - (fragment + 1) * self.sync_every // fragments) % self.sync_every == 0:
                self._close_round(fragment, wait=not self.delay)

    def finish(self) -> None:
        super().finish()
        for fragment in range(len(self.exchanges)):
            if self.progress.unsent[fragment]:
                self._close_round(fragment, wait=True)
        for param in self.params:  # they equal the weights now, and would go stale if the user changed those
            param.state.pop("anchor", None)
        self.progress.step = 0

    def _close_round(self, fragment: int, wait: bool) -> None:
        shards = self._anchors(fragment)
        for number, shard in shards.items():
            shard.gradient = (shard.weight - local(self.params[number].tensor)).contiguous()
        self.progress.unsent[fragment] = False
        self._send(fragment, shards, wait)
        if wait:
            self._rejoin(fragment, shards)

    def _apply(self, pending: Pending) -> None:
        shards = self._anchors(pending.fragment)
        self._receive(pending, shards)
        self._rejoin(pending.fragment, shards)

    def _anchors(self, fragment: int) -> dict[int, Shard]:
        """The shards for the outer step."""
        shards = {}
        for number in self.exchanges[fragment].numbers:
            state, settings = self.params[number].state, self.params[number].settings
            moments = [state["outer_velocity"]] if settings["outer_momentum"] else []
            outer = Rule(nesterov=bool(moments)), Rates(settings["outer_lr"], 1.0, settings["outer_momentum"])
            shards[number] = Shard(state["anchor"], None, state.get("momentum"), moments, *outer)
        return shards

    def _rejoin(self, fragment: int, anchors: Shards) -> None:
        """Go to the new anchor; only halfway, if steps were taken while the exchange travelled."""
        self._repair_if_drifted(fragment)
        for number, shard in anchors.items():
            weight = local(self.params[number].tensor)
            if self.progress.unsent[fragment]:
                weight.lerp_(shard.weight, 0.5)
            else:
                weight.copy_(shard.weight)


def split_evenly(sizes: Sequence[int], parts: int) -> list[range]:
    """Up to `parts` runs of neighbours, none empty, with about equal sums."""
    parts = min(parts, len(sizes))
    runs, start, left = [], 0, sum(sizes)
    for to_come in reversed(range(parts)):
        end, taken = start + 1, sizes[start]
        while end < len(sizes) - to_come and taken + sizes[end] / 2 <= left / (to_come + 1):
            end, taken = end + 1, taken + sizes[end]
        runs.append(range(start, end))
        start, left = end, left - taken
    return runs
