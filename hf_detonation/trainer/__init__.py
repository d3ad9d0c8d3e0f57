"""The Trainers."""

from .plain_trainer import DetonationCallback
from .trainers import DetonationSeq2SeqTrainer, DetonationTrainer, DetonationTrainerMixin

__all__ = ["DetonationCallback", "DetonationSeq2SeqTrainer", "DetonationTrainer", "DetonationTrainerMixin"]
