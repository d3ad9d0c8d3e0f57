"""`accelerator.save_state` and `load_state` for a plain loop, in place of the originals, which mix up the replicas."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import checkpoint
from .._upstream import accelerate_internals, torch_internals
from ..checkpoint import changes
from ..checkpoint.failed_disks import report_disks
from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed import agreement
from ..distributed.roll_call import Place
from ..distributed.run import current_run
from ..distributed.topology import Topology
from ..fsdp.full_state_dict import meet_to_save
from ..fsdp.model_files import ModelFiles
from ..optimizer import FlexDeMo
from . import model_changes
from .loaders import Loaders
from .lockstep import Lockstep
from .sharded_models import ShardedModels

_PREFIX = "checkpoint_"
TakeChoice = Callable[[str | None, Sequence[torch.nn.Module], Sequence[FlexDeMo]], None]
"""It gets the `memory` that a checkpoint has for this node, before that is restored."""


class LoopState:
    """Saves and loads all that an accelerator has prepared, as one of our checkpoints."""

    def __init__(
        self,
        accelerator: Any,
        topology: Topology,
        models: ShardedModels,
        loaders: Loaders,
        lockstep: Lockstep,
        take_choice: TakeChoice,
    ) -> None:
        self._accelerator, self._topology, self._models, self._loaders = accelerator, topology, models, loaders
        self._lockstep, self._take_choice, self._resumed = lockstep, take_choice, False
        self._identity: str | None = None

    def save(self, output_dir: Any = None, safe_serialization: bool = True, **unused: Any) -> Path:
        """Every process must call this, between two optimizer steps."""
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        folder = self._root(output_dir)
        if project.automatic_checkpoint_naming:
            folder /= f"{_PREFIX}{project.iteration}"
        if not meet_to_save(self._topology.replica, self._models.order):
            raise RuntimeError("Each process saves its own part of the state, so call save_state on every process.")
        self._lockstep.meet(Place.SAVE)
        prepared = accelerate_internals.prepared(accelerator)
        models, optimizers = self._models_and_optimizers()
        if not accelerator.sync_gradients:
            raise ValueError("save_state amid an accumulation would lose its gradients; call it after a whole step.")
        model_changes.take_in(models)
        values = {
            model_changes.KEY: model_changes.describe(models),
            "objects": {kind: [each.state_dict() for each in own] for kind, own in self._objects().items()},
            "loaders": [self._loaders.state_of(loader) for loader in prepared.loaders],
            "random": get_random_state(accelerator.device),
            "step": accelerator.step,
            "iteration": project.iteration,
            "setup": self._setup(),
        }
        with self._models.shared_weights():
            model_files = [ModelFiles(model, self._topology.replica) for model in models]
        world, identity = self._topology.world, self._identify()
        if prepared.save_hooks:
            checkpoint.shelter(self._topology, folder, identity)
        for hook in prepared.save_hooks:
            hook(prepared.models, [], str(folder))
        run = checkpoint.Run(models, optimizers, {key for each in model_files for key in each.left_out})
        save = partial(checkpoint.save, self._topology, folder, run, values, model_files[0].write, identity)
        saved_here = report_disks(self._topology, folder, world.retry_on_departure(save))
        set_random_state(values["random"], accelerator.device)
        if saved_here:
            current_run().note_saved("checkpoint", folder)
        project.iteration += 1
        if project.automatic_checkpoint_naming:
            spare_after = project.iteration - 1 if self._resumed else None
            limit = project.total_limit if saved_here else None
            checkpoint.rotate(world, folder.parent, _PREFIX, identity, limit, {folder.name}, spare_after)
        return folder

    def load(self, input_dir: Any = None, load_kwargs: Any = None, **unused: Any) -> None:
        """`input_dir` is a checkpoint, or a folder of them. Every process must call this."""
        accelerator, prepared = self._accelerator, accelerate_internals.prepared(self._accelerator)
        path = self._root(None) if input_dir is None else Path(input_dir).expanduser()
        if (choice := checkpoint.choose(self._topology, path)) is None:
            if current_run().is_arriving:  # it gets its state from the run
                return
            raise ValueError(f"No node has a finished checkpoint of hf_detonation at {path}; check the path.")
        saved = checkpoint.Checkpoint(self._topology, choice)
        values, objects = saved.values, self._objects()
        with agreement.together(self._topology.world):
            if "objects" not in values:
                raise ValueError(f"{choice.folder} is from a Trainer; pass it as resume_from_checkpoint.")
            for kind in ("schedulers", "registered objects"):
                if len(values["objects"][kind]) != len(objects[kind]):
                    raise ValueError(
                        f"{choice.folder} holds {len(values['objects'][kind])} {kind}, and the accelerator has "
                        f"{len(objects[kind])}. Prepare and register the same things before load_state."
                    )
        for hook in prepared.load_hooks:
            hook([], str(choice.folder))
        models, optimizers = self._models_and_optimizers()
        model_changes.repeat(models, saved)
        self._take_choice(saved.memory, models, optimizers)
        saved.restore(checkpoint.Run(models, optimizers))
        self._resumed, self._identity = True, self._topology.world.gather_json(choice.manifest.run)[0]
        current_run().note_loaded(self._identity)
        changes.warn_of(changes.differences(values.get("setup", {}), self._setup()))
        for kind, own in objects.items():
            for each, state in zip(own, values["objects"][kind], strict=False):
                if state or kind != "scalers":
                    saved.restore_object(each, state)
        for loader, state in zip(prepared.loaders, values["loaders"], strict=False):
            self._loaders.restore(loader, state)
        accelerator.step, accelerator.project_configuration.iteration = values["step"], values["iteration"] + 1
        set_random_state(values["random"], accelerator.device)

    def _identify(self) -> str:
        self._identity = (
            current_run().checkpoint_identity or self._identity or checkpoint.new_identity(self._topology.world)
        )
        return self._identity

    def _setup(self) -> changes.Facts:
        """What the accelerator knows to affect the result, and no state restores."""
        accelerator, prepared = self._accelerator, accelerate_internals.prepared(self._accelerator)
        names = ("gradient_accumulation_steps", "mixed_precision", "split_batches", "step_scheduler_with_optimizer")
        facts = {name: getattr(accelerator, name) for name in names}
        for index, scheduler in enumerate(each.scheduler for each in prepared.schedulers):
            facts[f"the kind of scheduler {index}"] = type(scheduler).__name__
            # transformers' schedules keep their arguments here.
            functions = getattr(scheduler, "lr_lambdas", None) or [None]
            facts |= {f"{key} of scheduler {index}": own for key, own in getattr(functions[0], "keywords", {}).items()}
        for index, loader in enumerate(prepared.loaders):
            with suppress(AttributeError, TypeError):  # a batch sampler need not have a size
                facts[f"the rows per batch of data loader {index}"] = loader.total_batch_size
        return changes.facts_of(facts)

    def _root(self, given: Any) -> Path:
        project = self._accelerator.project_configuration
        if project.automatic_checkpoint_naming:
            return Path(project.project_dir, "checkpoints")
        if given is None:
            raise ValueError("Name a folder, or turn on automatic_checkpoint_naming in the project configuration.")
        return Path(given).expanduser()

    def _models_and_optimizers(self) -> tuple[list[torch.nn.Module], list[FlexDeMo]]:
        prepared = accelerate_internals.prepared(self._accelerator)
        optimizers = list(dict.fromkeys(wrapper.optimizer for wrapper in prepared.optimizers))
        if not prepared.models or any(each not in optimizers for each in self._models.optimizers):
            raise ValueError(
                "The accelerator does not know this run's model or optimizer, so its state would be lost. "
                "Pass both through accelerator.prepare."
            )
        for other in (each for each in optimizers if not isinstance(each, FlexDeMo)):
            raise ValueError(f"{type(other).__name__}'s state cannot be saved; use FlexDeMo. method='dense' is AdamW.")
        return list(dict.fromkeys(map(torch_internals.uncompiled, prepared.models))), optimizers

    def _objects(self) -> dict[str, list[Any]]:
        prepared, scaler = accelerate_internals.prepared(self._accelerator), self._accelerator.scaler
        scalers = [] if scaler is None else [scaler]
        return {"schedulers": prepared.schedulers, "registered objects": prepared.objects, "scalers": scalers}
