"""The Accelerate plugin, with what it adds to an `Accelerator`: `prepare`, data loaders and `save_state`."""

from .fsdp_plugin import DetonationPlugin

__all__ = ["DetonationPlugin"]
