"""Another path to `DetonationCallback`, which released programs may import it by."""

from .trainer import DetonationCallback

__all__ = ["DetonationCallback"]
