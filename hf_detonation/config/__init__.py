"""The settings, the methods that preset them, and their validation."""

from .detonation_config import DetonationConfig

__all__ = ["DetonationConfig"]
