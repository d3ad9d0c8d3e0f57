"""When to exchange. A schedule owns the anchors and the exchanges that are still to be applied."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compression.buckets import plan_spans
from ...compression.kernels.contract import Kernel, Shard, Shards
from ...distributed.topology import Topology
from ..exchange import drift
from ..exchange.exchange import Exchange, Header, Sending
from ..exchange.notes import News
from ..exchange.staging import Staging
from ..model.buffers import FRAGMENT, Buffers
from ..share import Share, Weights
from ..state.state_kinds import Deferred
from ..terms import Terms
from ..trained_params import TrainedParam
from ..updates.updater import Gradients, Updater
from .progress import Pending, Progress

_FARTHEST = 2.0


class Outgoing(NamedTuple):
    """What a replica has to exchange of one fragment of the model."""

    fragment: int
    shards: dict[int, Shard]
    """For each parameter, the gradient, the scales that divide it, and the momentum that it goes into."""
    present: Collection[int]
    """The parameters that have had a gradient."""
    weights: Weights


class Schedule(ABC):
    """A step is `accumulate`, `select_and_send` and `apply`, on every process."""

    def __init__(
        self,
        params: Sequence[TrainedParam],
        settings: Mapping[str, Any],
        progress: Progress,
        kernel: Kernel,
        topology: Topology,
        terms: Terms | None,
        staging: Staging,
        buffers: Buffers,
    ) -> None:
        """Every process must call this. With `terms`, it is a collective of the node alone."""
        self.params, self.progress, self.kernel = params, progress, kernel
        self.sync_every, self.delay = settings["sync_every"], settings["delay"]
        self.link, self.replica = topology.link, topology.replica
        self.updater = Updater(params, topology, terms)
        self.repairs = 0
        self._drifted = False
        self.is_torn = False
        """Whether a call that failed had begun to change the shared weights."""
        self._before: Progress | None = None
        self.weights = Weights.of(Share.by_processes(topology), topology.link.size)
        """What this replica counted for in the latest step."""
        sizes = terms.sizes if terms else None
        self.exchanges = [
            Exchange({number: params[number] for number in fragment}, kernel, topology, staging, sizes)
            for fragment in split_evenly([param.shape.numel() for param in params], settings.get("fragments", 1))
        ]
        self.buffers, self._topology = buffers, topology
        used = {key for exchange in self.exchanges for merger in exchange.mergers for key in merger.keys}
        for key in staging.errors.keys() - used:
            del staging.errors[key]

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wrap a call that may fail for want of the other replicas, so that `go_back` can undo it."""
        self._before, self.is_torn = self.progress.copy(), False
        yield
        self._before, self.is_torn = None, False

    def go_back(self) -> None:
        """Return to before a call that failed, unless that is torn. The private state keeps what the call did to it."""
        vars(self.progress).update(vars(self._before or self.progress))

    def arrived_pending(self) -> int:
        """How many of the exchanges in flight, from the first on, are here in full. It does not wait."""
        whole = (
            each.sending is None or each.sending.has_arrived(len(self.exchanges[each.fragment].buckets))
            for each in self.progress.pending
        )
        return len(list(takewhile(bool, whole)))

    def keep_pending(self, count: int) -> int:
        """Keep only the first `count` exchanges in flight, and tell how many were given up."""
        given_up, self.progress.pending = self.progress.pending[count:], self.progress.pending[:count]
        return len(given_up)

    def accumulate(self, gradients: Gradients, dropped: bool, weights: Weights) -> Outgoing | None:
        """Take a step's gradients, and give what is to be exchanged now, if anything. `dropped` ones count as zero."""
        progress, self.weights = self.progress, weights
        progress.step += 1
        progress.unreported_steps += 1
        progress.unreported_drops += dropped
        progress.lrs = [float(param.group["lr"]) for param in self.params]
        self.buffers.look(self._topology, [node for node, part in (weights.everyone or {}).items() if not part])
        return self._accumulate(gradients, dropped)

    def select_and_send(self, outgoing: Outgoing) -> Pending:
        """Start the exchange. It takes the shards out of `outgoing`, so that they are freed once they are sent."""
        fragment, shards, present, weights = outgoing
        progress, exchange = self.progress, self.exchanges[fragment]
        index, steps, drops = progress.exchange_counts[fragment], progress.unreported_steps, progress.unreported_drops
        progress.exchange_counts[fragment] += 1
        progress.unreported_steps = progress.unreported_drops = 0
        checked = index % max(1, drift.STEPS_PER_CHECK // self.sync_every) == 0
        fingerprint = drift.fingerprint_to_send(list(exchange.params.values()), self.link, checked)
        fingerprint += self.buffers.send(self._topology, index) if fragment == FRAGMENT else 0
        notes = exchange.marks.write(present, index)
        sending = exchange.start(dict(shards), Header(index, drops, fingerprint, present, notes, weights.rests))
        shards.clear()
        return Pending(fragment, index, progress.step + self.delay, steps, sending)

    def apply(self, sent: Pending | None) -> None:
        """Update the weights along the exchanges that are due. With a delay, the one that was just `sent` is not."""
        if sent is not None and self.delay:
            self._put_off(sent)
        while self.progress.pending and self.progress.pending[0].due <= self.progress.step:
            self._apply(self.progress.pending.pop(0))
        if sent is not None and not self.delay:  # after any that a loaded state had delayed
            self._apply(sent)

    def finish(self) -> None:
        while self.progress.pending:
            self._apply(self.progress.pending.pop(0))

    def prepare_to_save(self) -> None:  # noqa: B027
        """Bring the state up to date, also with a script's edits of the weights. A collective of the node."""

    def begin_passes(self) -> None:  # noqa: B027
        """Hear that a forward pass of the next step comes. A collective of the node."""

    def repair_drift(self, numbers: Iterable[int]) -> None:
        params = [self.params[number] for number in numbers]
        self.repairs += self.link.retry_on_departure(partial(drift.repair, self.link, params, self.weights.rests))
        self._drifted = False

    def await_pending(self) -> None:
        """Ask the link again for the exchanges that were in flight when a restored snapshot was taken."""
        for pending in self.progress.pending:
            exchange = self.exchanges[pending.fragment]
            shards = {number: param.to_encode(None, self.weights) for number, param in exchange.params.items()}
            notes = np.zeros(exchange.marks.notes.nbytes, np.uint8)
            pending.sending = exchange.start(shards, Header(pending.exchange_index, 0, 0, (), notes))
            pending.sending.send()

    def pending_state(self) -> Iterator[tuple[TrainedParam, str, Tensor | Deferred]]:
        """Waits for the exchanges in flight, and gives what a state must hold in their place. Applies nothing."""
        for pending in self.progress.pending:
            exchange = self.exchanges[pending.fragment]
            for name, tensors in self._state_of(pending, pending.sending, exchange) if pending.sending else ():
                yield from ((exchange.params[number], name, tensor) for number, tensor in tensors.items())

    def _state_of(
        self, pending: Pending, sending: Sending, exchange: Exchange
    ) -> Iterator[tuple[str, Mapping[int, Tensor | Deferred]]]:
        pending.idle, rows, columns = exchange.read_notes(sending)
        directions, pending.report = exchange.directions(sending)
        yield pending.state_name, directions
        # Local steps take their guess back on arrival. Without them, the next guess starts from that exchange's result.
        if exchange.looks_ahead and (self.sync_every > 1 or pending.due > self.progress.step + 1):
            yield pending.own_name, exchange.own_directions(sending)
        for name, told in ((pending.marks_name, rows), (pending.columns_name, columns)):
            yield name, {number: torch.from_numpy(bits).float() for number, bits in told.items()}

    @abstractmethod
    def _accumulate(self, gradients: Gradients, dropped: bool) -> Outgoing | None: ...

    @abstractmethod
    def _apply(self, pending: Pending) -> None: ...

    def _observe(self, fragment: int, gradients: Gradients, sends: bool) -> None:
        """Show a fragment's marks the gradients of a step. A collective of the node."""
        self.exchanges[fragment].marks.observe(gradients, self.progress.exchange_counts[fragment] if sends else None)

    def _put_off(self, pending: Pending) -> None:
        assert pending.sending is not None
        pending.sending.send()
        self.progress.pending.append(pending)

    def _receive(self, pending: Pending, shards: Shards, is_last: bool = False) -> None:
        """Update `shards` along the result of an exchange. `is_last` is as in `Exchange.apply`."""
        exchange = self.exchanges[pending.fragment]
        news = self._loaded_news(pending) if pending.sending is None else exchange.read_notes(pending.sending)
        self.is_torn = True
        exchange.marks.take(news, pending.exchange_index, shards)
        with exchange.bands.updating(shards, self.kernel) as segments:
            if pending.sending is not None:
                pending.report = exchange.apply(pending.sending, segments, is_last)
            else:
                self._descend(
                    exchange, segments, {n: p.state.pop(pending.state_name) for n, p in exchange.params.items()}
                )
        self.progress.dropped.record(pending.report.dropped, pending.steps)
        self._drifted |= pending.report.drifted
        if pending.fragment == FRAGMENT:
            self.buffers.receive(self._topology, pending.exchange_index, must_compare=pending.report.drifted)

    def _reach(self, param: TrainedParam, replicas: int) -> float:
        """Under `agreement`, what the replicas have in common counts for more in the merged step than in one payload.

        The guess has to lead as far, or that part oscillates. But it also multiplies this replica's own noise.
        """
        applies = param.settings.get("merge_rule") == "agreement"
        return min(max(replicas / 2, 1.0), _FARTHEST) if applies else 1.0

    def _follow_own(self, pending: Pending, shards: Shards, is_last: bool = False) -> None:
        """Update `shards` along this replica's own payload. A collective of the node."""
        exchange = self.exchanges[pending.fragment]
        exchange.marks.show(shards)
        with exchange.bands.updating(shards, self.kernel) as segments:
            if pending.sending is not None:
                exchange.apply_own(pending.sending, segments, is_last)
            else:
                self._descend(exchange, segments, {n: p.state[pending.own_name] for n, p in exchange.params.items()})

    def _loaded_news(self, pending: Pending) -> News:
        states = {number: param.state for number, param in self.exchanges[pending.fragment].params.items()}
        for state in states.values():
            state.pop(pending.own_name, None)
        rows, columns = (
            {number: state.pop(name).numpy() != 0 for number, state in states.items() if name in state}
            for name in (pending.marks_name, pending.columns_name)
        )
        return News(pending.idle, rows, columns)

    def _descend(self, exchange: Exchange, segments: Shards, directions: Mapping[int, Tensor]) -> None:
        """Update the weights along directions for the owned rows, as a loaded state holds them."""
        for key, direction in exchange.bands.split(directions).items():  # one at a time, since they lie on the host
            shards = {key: segments[key].along(direction.to(exchange.device))}
            for bucket in plan_spans({key: segments[key].weight.shape}):
                self.kernel.descend(bucket, shards)

    def _repair_if_drifted(self, fragment: int) -> None:
        if self._drifted:
            self.repair_drift(self.exchanges[fragment].params)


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
