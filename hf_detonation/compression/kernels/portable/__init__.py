"""The back end for any device, in batched torch operations."""

from .backend import TorchKernel, scaled_gradient

__all__ = ["TorchKernel", "scaled_gradient"]
