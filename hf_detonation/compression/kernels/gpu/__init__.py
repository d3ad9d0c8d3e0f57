"""The back end for CUDA devices, in Triton."""

from .backend import TritonKernel
from .self_check import self_check

__all__ = ["TritonKernel", "self_check"]
