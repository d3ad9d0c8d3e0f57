"""Brings a `state_dict()` of the first release up to date. There, blocks tiled each shard by itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compression.momentum_layout import first_format_shape, retile
from ...compression.tiling import is_stack
from ...config.settings import Settings
from ...distributed.parameters import local
from ...replicators import build_replicator
from ..exchange.bands import Bands
from ..trained_params import TrainedParam


def tile_whole_tensors(parameters: Sequence[tuple[Tensor, Settings]], states: Mapping[Tensor, Any]) -> None:
    """Rearrange the states of these parameters, which may be frozen by now. A collective of the node."""
    for tensor, settings in parameters:
        shape, state = local(tensor).shape, states.get(tensor, {})
        param = TrainedParam(tensor, {}, settings, build_replicator(settings), None, state)
        if not (param.ownership or (is_stack(shape) and "chunk" in settings)):
            continue
        bands, tiling = Bands({0: param}), (param.chunk, param.settings["replicator"] == "demo")
        for name in sorted(name for name in state if name == "momentum" or name.startswith("pending_")):
            plain = state[name]
            if name == "momentum":
                plain = retile(plain, first_format_shape(shape), *tiling, undo=True).view(shape)
            segments = [plain]
            if own := param.ownership:
                segments = [plain[len(own.lent) :][: len(own.inside)], bands.gather({0: plain})[0]]
            if name == "momentum":
                segments = [retile(segment.flatten(), segment.shape, *tiling) for segment in segments]
            state[name] = torch.cat(segments)
