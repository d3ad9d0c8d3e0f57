"""In which types a prepared model holds its weights and gradients, and where."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy

from ..config.memory_choices import MemoryChoice
from ..distributed.parameters import training_dtype
from ..distributed.pinned import host_empty


class Formats(NamedTuple):
    policy: MixedPrecisionPolicy
    memory: MemoryChoice
    weight_bits: int
    pins: bool = False
    """Whether what is offloaded lies in pinned memory."""
    device_limit: float = 0
    """The bytes that the process may fill on its GPU, if it has one. Offloaded weights keep copies within that."""

    def trained_dtype(self, weight: Tensor) -> torch.dtype:
        """Give the type that the weight has once it is trained."""
        dtype = training_dtype(weight.dtype)
        return torch.bfloat16 if self.weight_bits == 16 and dtype == torch.float32 else dtype

    def placed(self, shard: Tensor) -> Tensor:
        """Give a new shard in the memory where it stays."""
        return host_empty(shard.shape, shard.dtype, self.pins).copy_(shard) if self.memory.offloads else shard

    @property
    def is_lean(self) -> bool:
        """Whether anything is held otherwise than in fp32 on the device."""
        return self.memory.is_narrow or self.memory.offloads or self.weight_bits == 16
