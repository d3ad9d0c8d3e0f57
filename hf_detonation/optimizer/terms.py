"""What the nodes of an open run must do alike, although their hardware differs."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from ..compression.kernels.contract import Kernel
from ..compression.kernels.mixing import exact_instead, signature
from ..distributed.channel import Channel
from ..replicators.top_k import TopK
from .trained_params import TrainedParam


class Terms(NamedTuple):
    sizes: list[int]
    """Tensors are cut into cells wherever the shards of a node with so many processes end. Blocks need none."""
    backend: str | None
    """The signature of the one that all have, or `None` for the exact one."""
    threads: int
    """For Muon, whose bits depend on them."""

    @classmethod
    def of(cls, params: Sequence[TrainedParam], kernel: Kernel, device: torch.device, replica: Channel) -> "Terms":
        """Those of this node alone. A collective of the node."""
        cuts = not all(isinstance(param.replicator, TopK) for param in params)
        everyone = replica.gather_json([replica.size, signature(kernel, device), torch.get_num_threads()])
        sizes, backends, threads = map(set, zip(*everyone, strict=True))
        return cls(sorted(sizes) if cuts else [], backends.pop() if len(backends) == 1 else None, min(threads))

    def among(self, world: Channel) -> "Terms":
        """For nodes that begin together. A collective."""
        everyone = world.gather_json(self)
        return reduce(Terms.admitting, everyone, self)._replace(threads=min(threads for *_, threads in everyone))

    def admitting(self, theirs: Sequence[Any]) -> "Terms":
        sizes, backend, _ = theirs
        return Terms(sorted({*self.sizes, *sizes}), backend if backend == self.backend else None, self.threads)

    def kernel(self, own: Kernel, device: torch.device) -> Kernel:
        return own if self.backend is not None else exact_instead(own, device)
