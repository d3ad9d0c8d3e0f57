"""The schedule with an exchange in every step."""

from ..compression.kernels.contract import Shard
from ..compression.update_rules import Rates, Rule
from ..distributed.parameters import local
from .progress import Pending
from .schedule import Schedule
from .updater import Gradients


class EveryStep(Schedule):
    """The gradient goes into the momentum, and the update acts on what the replicas exchange.

    While a replica looks ahead, the shared weights are its anchors, and the model holds its guess of their next values.
    """

    def _step(self, gradients: Gradients, dropped: bool) -> None:
        present = {number for number, gradient in enumerate(gradients) if gradient is not None}
        usable = {number: None if dropped else gradient for number, gradient in enumerate(gradients)}
        shards = {number: param.to_encode(usable[number]) for number, param in enumerate(self.params)}
        pending = self._send(0, shards, present, usable)
        if not self.delay:
            self._apply(pending)
            return
        self._put_off(pending)
        for param in self.params:
            if param.looks_ahead:
                param.keep_anchor()
        self._apply_due()
        if self.exchanges[0].looks_ahead:
            self._look_ahead()

    def finish(self) -> None:
        super().finish()
        for param in self.params:
            if "anchor" in param.state:
                local(param.tensor).copy_(param.state.pop("anchor"))
        self.updater.note_change()

    def _apply(self, pending: Pending) -> None:
        # In `finish`, these are the last step's rates: a scheduler may have gone on to zero since.
        with self.updater.updating([None] * len(self.params), self.progress.lrs, shared=True) as shards:
            self._receive(pending, shards)
        self._repair_if_drifted(0)

    def _look_ahead(self) -> None:
        """From the anchors, take the steps that the exchanges in flight would bring if all replicas sent alike."""
        exchange, shards = self.exchanges[0], {}
        for number, (param, lr) in enumerate(zip(self.params, self.progress.lrs, strict=True)):
            weight = local(param.tensor).contiguous()
            shards[number] = Shard(weight, None, None, (), Rule(), Rates(0.0, 1.0))
            if param.looks_ahead:
                weight.copy_(param.state["anchor"])
                shards[number].rule, shards[number].rates = param.rule, Rates(lr * param.gain, 1.0)
        exchange.marks.show(shards)
        for pending in self.progress.pending:
            with exchange.bands.updating(shards, self.kernel) as segments:
                if pending.sending is not None:
                    exchange.apply_own(pending.sending, segments)
                else:
                    own = {number: param.state[pending.own_name].clone() for number, param in enumerate(self.params)}
                    self._descend(exchange, segments, own)
        for param, shard in zip(self.params, shards.values(), strict=True):
            if not param.tensor.is_contiguous():
                local(param.tensor).copy_(shard.weight)
        self.updater.note_change()
