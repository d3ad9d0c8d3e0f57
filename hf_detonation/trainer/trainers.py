"""The public Trainer classes."""

from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from .._upstream.classes import insert_base
from ..config import DetonationConfig
from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..plugin.launch import keep_world_on_gloo
from .sharded_trainer import ShardedTrainer


class DetonationTrainerMixin:
    """Makes a subclass of `Trainer` shard the model inside each node, and train it with `FlexDeMo` between nodes.

    Name it first: `class MyTrainer(DetonationTrainerMixin, SFTTrainer)`. The class takes its parent's arguments and
    `detonation`, a `DetonationConfig`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Our methods go right above `Trainer`'s, so that the parent's overrides wrap them as they wrapped those."""
        super().__init_subclass__(**kwargs)
        if issubclass(cls, Trainer) and not issubclass(cls, ShardedTrainer):
            if cls.__mro__.index(DetonationTrainerMixin) > cls.__mro__.index(Trainer):
                raise TypeError(f"Name the mixin first: class {cls.__name__}(DetonationTrainerMixin, ...).")
            insert_base(cls, ShardedTrainer)

    def __init__(self, *args: Any, detonation: DetonationConfig | None = None, **kwargs: Any) -> None:
        if not isinstance(self, Trainer):
            raise TypeError(f"{type(self).__name__} needs a subclass of Trainer beside DetonationTrainerMixin.")
        self._detonation = detonation
        # Now, since TRL's trainers wait for each other over their data before they build an Accelerator.
        keep_world_on_gloo(getattr(detonation, "timeout_seconds", None) or DEFAULT_TIMEOUT_SECONDS)
        super().__init__(*args, **kwargs)


class DetonationTrainer(DetonationTrainerMixin, Trainer):
    """A `Trainer` that shards the model inside each node, and trains it with `FlexDeMo` between nodes.

    It takes `Trainer`'s arguments and `detonation`, a `DetonationConfig`. The learning rate, its schedule, weight
    decay and clipping come from the `TrainingArguments`.
    """


class DetonationSeq2SeqTrainer(DetonationTrainerMixin, Seq2SeqTrainer):
    """As `DetonationTrainer`, for `Seq2SeqTrainer` and its `predict_with_generate`."""
