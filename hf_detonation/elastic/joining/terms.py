"""How the nodes of an open run, whose hardware differs, arrive at the `Terms` that they all keep."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from ...compression.kernels.contract import Kernel
from ...compression.kernels.mixing import signature
from ...distributed.channel import Channel
from ...distributed.parameters import local
from ...optimizer.terms import Terms
from ...optimizer.trained_params import TrainedParam
from ...replicators.top_k import TopK


def own_terms(params: Sequence[TrainedParam], kernel: Kernel, replica: Channel) -> Terms:
    """Give the terms that this node would choose by itself. A collective of the node."""
    cuts = not all(isinstance(param.replicator, TopK) for param in params)
    backend = signature(kernel, local(params[0].tensor).device)
    everyone = replica.gather_json([replica.size, backend, torch.get_num_threads()])
    sizes, backends, threads = map(set, zip(*everyone, strict=True))
    return Terms(sorted(sizes) if cuts else [], backends.pop() if len(backends) == 1 else None, min(threads))


def common_terms(own: Terms, world: Channel) -> Terms:
    """Give the terms of nodes that begin together. A collective."""
    everyone = world.gather_json(own)
    return reduce(admitting, everyone, own)._replace(threads=min(threads for *_, threads in everyone))


def admitting(terms: Terms, theirs: Sequence[Any]) -> Terms:
    """Give the terms that also suit a node with these own terms. That node takes the run's number of threads."""
    sizes, backend, _ = theirs
    return Terms(sorted({*terms.sizes, *sizes}), backend if backend == terms.backend else None, terms.threads)
