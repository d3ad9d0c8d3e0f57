"""What the Trainers of other libraries need beyond transformers' own."""

from transformers import Trainer

from ...plugin import DetonationPlugin
from .axolotl import Axolotl
from .contract import Integration
from .sentence_transformers import SentenceTransformers
from .swift import Swift
from .trl import Trl

__all__ = ["Integration", "integration_for"]

_BY_LIBRARY = {"trl": Trl, "sentence_transformers": SentenceTransformers, "swift": Swift, "axolotl": Axolotl}


def integration_for(trainer: Trainer, plugin: DetonationPlugin) -> Integration:
    """A Trainer may be of several libraries, as axolotl's for preferences is TRL's too."""
    libraries = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
    kinds = dict.fromkeys(_BY_LIBRARY[name] for name in libraries if name in _BY_LIBRARY)
    return type("Integrations", (*kinds, Integration), {})(trainer, plugin)
