"""What replicas with different hardware must do alike, so that their weights keep the same bits."""

from typing import NamedTuple

import torch

from ..compression.kernels.contract import Kernel
from ..compression.kernels.mixing import exact_instead


class Terms(NamedTuple):
    sizes: list[int]
    """The replicas' numbers of processes. A tensor without blocks is cut wherever a shard of any of them ends."""
    backend: str | None
    """The signature of the kernel that all replicas have, or `None` if they must use the exact one."""
    threads: int
    """The number of threads for Muon, whose bits depend on it."""

    def kernel(self, own: Kernel, device: torch.device) -> Kernel:
        """Give the kernel to use where this replica would choose `own`."""
        return own if self.backend is not None else exact_instead(own, device)
