"""ms-swift's Trainers, which ask torch.distributed for their place, and so would know only an open run's node."""

from transformers import Trainer

from ..._upstream import swift_internals
from ...plugin import DetonationPlugin, unsupported
from .contract import Integration


class Swift(Integration):
    def __init__(self, trainer: Trainer, plugin: DetonationPlugin) -> None:
        super().__init__(trainer, plugin)
        unsupported.check_parallelism("sequence_parallel_size", trainer.template.sequence_parallel_size)
        swift_internals.use_trainers_own_loader(trainer)
        swift_internals.use_trainers_own_logs(trainer)

    def after_training(self) -> None:
        """ms-swift saves no final model, since its last checkpoint loads as one. Ours does not."""
        self._trainer.save_model(_internal_call=True)
