"""The back end for any device, in batched torch operations."""

from .backend import TorchKernel

__all__ = ["TorchKernel"]
