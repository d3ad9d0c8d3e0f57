"""What the Trainers of other libraries need beyond transformers' own."""

from transformers import Trainer

from ...plugin import DetonationPlugin
from .contract import Integration
from .sentence_transformers import SentenceTransformers
from .trl import Trl

__all__ = ["Integration", "integration_for"]

_BY_LIBRARY = {"trl": Trl, "sentence_transformers": SentenceTransformers}


def integration_for(trainer: Trainer, plugin: DetonationPlugin) -> Integration:
    libraries = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
    return next((_BY_LIBRARY[name] for name in libraries if name in _BY_LIBRARY), Integration)(trainer, plugin)
