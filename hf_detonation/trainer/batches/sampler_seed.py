"""Gives a generator to a sampler that has none, so that all processes divide the same order of the rows.

It would use the global generator, which masking and dropout move unequally on the processes.
"""

from typing import Any

import torch
from transformers import TrainingArguments

from ...plugin.data_position import DataPosition, random_samplers, shuffler_of


class SamplerSeed:
    """Seeds such a sampler anew for each epoch, from the run's seed and the epoch's number."""

    def __init__(self, loader: Any, args: TrainingArguments) -> None:
        unseeded = (each for each in random_samplers(loader) if each.generator is None)
        self._loader, self._sampler = loader, None if shuffler_of(loader) else next(unseeded, None)
        self._seed = args.seed if args.data_seed is None else args.data_seed

    def start_epoch(self, epoch: int) -> DataPosition:
        if self._sampler is not None:
            self._sampler.generator = torch.Generator().manual_seed(self._seed + epoch)
        return DataPosition.starting(epoch, self._loader)

    def resume_epoch(self, position: DataPosition) -> None:
        """Call this before `position` is rewound. An epoch that has begun without a generator ends without one."""
        if self._sampler is None:
            return
        if position.shuffler is None and position.batches:
            self._sampler.generator = None
            return
        first_state = self.start_epoch(position.epoch).shuffler
        position.shuffler = first_state if position.shuffler is None else position.shuffler
