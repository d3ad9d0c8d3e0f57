"""What `Accelerator.prepare` and its neighbours do besides in an open run."""

from functools import partial
from typing import Any

import torch

from ..._upstream.patching import wrap_method
from ...elastic.figures import FIGURES
from ...elastic.joining.hooks import hooks_of
from ...elastic.open_run import joined
from ...optimizer import FlexDeMo
from ..data_samples import compare_rows_of_nodes
from ..prepare import Preparing
from .loaders import OpenLoaders
from .schedulers import SchedulerPace
from .trackers import Trackers
from .world import survivors_for_metrics


class OpenPreparing(Preparing):
    """Lets a plain loop's loaders, schedulers, trackers and metrics follow the nodes that come and go."""

    _loaders_class = OpenLoaders
    _compare_rows = staticmethod(compare_rows_of_nodes)
    _scheduler_class = SchedulerPace
    _scheduler_watch: SchedulerPace

    def install(self) -> None:
        super().install()
        accelerator = self._accelerator
        if self._own_loop:
            wrap_method(accelerator, "backward", self._note_loss)
            wrap_method(accelerator, "gather_for_metrics", partial(survivors_for_metrics, accelerator))
            wrap_method(accelerator, "prepare_scheduler", self._scheduler_watch.prepare)
        Trackers(accelerator, joined()).install()

    def _note_loss(self, original: Any, loss: torch.Tensor, **options: Any) -> None:
        FIGURES.note_loss(loss / self._accelerator.gradient_accumulation_steps)
        original(loss, **options)

    def _prepare_optimizer(self, original: Any, optimizer: Any, device_placement: bool | None = None) -> Any:
        wrapper = super()._prepare_optimizer(original, optimizer, device_placement)
        if self._own_loop and isinstance(wrapper.optimizer, FlexDeMo):
            hooks_of(wrapper.optimizer).script.scaler = self._accelerator.scaler
        return wrapper
