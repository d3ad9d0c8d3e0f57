"""What `Accelerator.prepare` and its neighbours do besides in an open run."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..._upstream import accelerate_internals, torch_internals
from ..._upstream.patching import wrap_method
from ...elastic.figures import FIGURES
from ...elastic.joining.hooks import hooks_of
from ...elastic.open_run import joined
from ...fsdp.full_state_dict import save_full_model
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

    def _write_model(self, folder: Path) -> None:
        """The first that was prepared, as a checkpoint has it."""
        model: Any = torch_internals.uncompiled(accelerate_internals.prepared(self._accelerator).models[0])
        if hasattr(model, "save_pretrained"):
            return model.save_pretrained(folder)

        def write(state: dict[str, torch.Tensor]) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            save_file({name: each.clone() for name, each in state.items()}, folder / "model.safetensors")

        with self._models.shared_weights():
            return save_full_model(model, self._topology.replica, folder, None if joined().process else write)

    def _prepare_optimizer(self, original: Any, optimizer: Any, device_placement: bool | None = None) -> Any:
        wrapper = super()._prepare_optimizer(original, optimizer, device_placement)
        if self._own_loop and isinstance(wrapper.optimizer, FlexDeMo):
            script = hooks_of(wrapper.optimizer).script
            script.scaler, script.model_writer = self._accelerator.scaler, self._write_model
        return wrapper
