"""The fused CPU back end. Numba brings its own LLVM, so users need no compiler."""

from .backend import CpuKernel

__all__ = ["CpuKernel"]
