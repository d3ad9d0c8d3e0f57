"""The FlexDeMo optimizer."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ..compression.kernels import choose_kernel
from ..compression.kernels.contract import Kernel
from ..config import settings_file
from ..config.settings import (
    ADAM_SETTINGS,
    SETTING_NAMES,
    Settings,
    looks_like_setting,
    takes_local_steps,
)
from ..config.validation import check_number, plain_numbers
from ..distributed import agreement, roll_call
from ..distributed.parameters import are_sharded, common_device, local, local_gradient, own_replica, reshard
from ..distributed.roll_call import Place, RollCall
from ..distributed.run import current_run
from ..distributed.topology import Topology
from ..elastic import open_run
from ..elastic.figures import FIGURES
from ..elastic.joining.script_state import ScriptState
from ..elastic.joining.turnover import Turnover
from . import facts
from .announcement import announce
from .calls import Call
from .exchange.staging import Staging
from .gradient_checks import agree_on_gradients, check_gradients_differ
from .metrics import Meter
from .model.buffers import Buffers
from .model.shared_weights import SharedWeights
from .run_settings import GroupSettings, RunSettings
from .schedules import look_ahead
from .schedules.every_step import EveryStep
from .schedules.local_steps import LocalSteps
from .schedules.progress import Progress
from .schedules.schedule import Schedule
from .share import Share, Weights
from .state import saved_state, shared_state
from .state.first_format import tile_whole_tensors
from .state.state_kinds import is_amid
from .terms import Terms
from .trained_params import Group, TrainedParam, build_trained_params

# Schedulers change AdamW's settings in the groups. The others are fixed when a group is added, and leave it.
_FIXED = frozenset(SETTING_NAMES) - ADAM_SETTINGS.keys()


class _State(defaultdict[Tensor, Any]):
    def __bool__(self) -> bool:
        """torch's `get_optimizer_state_dict` takes a real step to fill a state that it finds empty."""
        return True


class FlexDeMo(torch.optim.Optimizer):
    """Keeps replicas identical while only a small part of their momentum crosses the link (arXiv 2502.06728).

    Args:
        params: A module, parameters or parameter groups. Sharded by `DetonationPlugin`, they form one replica per
            node. Plain tensors make each process a replica. A group may have its own replicator and update settings.
        lr: The learning rate.
        weight_decay: Decoupled weight decay, as in AdamW.
        **settings: The settings of `DetonationConfig`, except `shard_size`, `global_batch_size` and `overrides`. The
            file that `HF_DETONATION_CONFIG` names fills in those that are left out.

    `step()` and `finish()` are collectives: every process must call them. A parameter that has no gradient on any
    replica stays as it is.
    """

    # torch's GradScaler then calls step() after an overflow too, instead of leaving the other replicas waiting in it.
    _step_supports_amp_scaling = True

    def __init__(self, params: nn.Module | ParamsT, lr: float, weight_decay: float = 0.0, **settings: Any) -> None:
        given = plain_numbers(settings_file.fill_in_optimizer(settings))
        self._model: nn.Module | None = None
        self._topology: Topology | None = None
        self._schedule: Schedule | None = None
        self._own_roll: RollCall | None = None
        self._restored_groups: list[set[int]] = []
        """By `id`, the parameters of each group that a checkpoint has added. The script may add it once more."""
        self._tiles_shards = False
        self._share: Share | None = None
        """Of the next step, where a Trainer divides its rows. Otherwise each process counts alike."""
        self._turnover: Turnover | None = None
        self._script = ScriptState(weakref.ref(self))
        self._terms: Terms | None = None
        """With `_own_terms`, which this node alone would choose, those of an open run."""
        self._own_terms: Terms | None = None
        self._errors: dict[str, Tensor] = {}
        """On the host, the error memory of the blocks that this process merges in stages."""
        self._meter = Meter()
        if isinstance(params, nn.Module):
            reshard(params)
            self._model, params = params, list(params.parameters())
        listed: Any = params if isinstance(params, Tensor | set) else list(params)  # torch refuses those two
        self._run = RunSettings(given, [_settings_in(group) for group in listed if isinstance(group, dict)])
        self._progress = Progress.start(self._settings.get("fragments", 1))
        self._buffers = Buffers(self._progress)
        self._buffers.follow([] if self._model is None else [self._model])
        self._shared = SharedWeights(self, self._buffers)
        adam = {name: self._settings[name] for name in ADAM_SETTINGS if name in self._settings}
        super().__init__(listed, {"lr": lr, "weight_decay": weight_decay, **adam})
        self.state = _State(dict)
        weakref.finalize(self, _warn_if_unfinished, self._progress)

    def add_param_group(self, param_group: Group) -> None:
        group, settings = self._new_group(param_group)
        if not isinstance(group["params"], Tensor | set):
            group["params"] = list(group["params"])
        listed = group["params"] if isinstance(group["params"], list) else [group["params"]]
        if (held := {id(each[1] if isinstance(each, tuple) else each) for each in listed}) in self._restored_groups:
            self._restored_groups.remove(held)
            return
        super().add_param_group(group)
        self._run.groups.append(settings)

    def _new_group(self, given: Group) -> tuple[Group, GroupSettings]:
        own = _settings_in(given)
        resolved = self._run.resolve_group(own)
        group = {name: value for name, value in given.items() if name not in SETTING_NAMES}
        group |= {name: resolved[name] for name in ADAM_SETTINGS if name in resolved}
        for name in ("lr", "weight_decay"):
            value = group.get(name, self.defaults[name])
            check_number(name, value)
            # A tensor stays, since its owner may change it in place. NumPy's numbers would reach the logs' JSON.
            group[name] = value if isinstance(value, Tensor) else plain_numbers(value)
        return group, GroupSettings(resolved, own, facts.rates_of(self.defaults | group))

    def _set_groups(self, groups: Sequence[tuple[Group, GroupSettings]]) -> None:
        """Ahead of `load_state_dict`."""
        added = (group for group, settings in groups if not any(settings is own for own in self._run.groups))
        self._restored_groups = [set(map(id, group["params"])) for group in added]
        self.param_groups, self._run.groups = [group for group, _ in groups], [settings for _, settings in groups]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check_not_showing("A step")
        if roll := self._roll():
            roll.call(Place.STEP)
        topology, schedule = self._plan()
        if self._overflowed(schedule.params, topology) or not self._begin(Call.STEP):
            return loss
        schedule = self._schedule or schedule  # an open run may have rebuilt it meanwhile
        share = self._share or Share.by_processes(topology)
        weights = Weights.of(share, topology.link.size)
        with schedule.changing(), self._meter.measuring(topology, schedule, steps=1):
            parameters = [param.tensor for param in schedule.params]
            gradients = [local_gradient(parameter) for parameter in parameters]
            finite = schedule.kernel.all_finite([gradient for gradient in gradients if gradient is not None])
            with self._meter.waiting():
                gradients, finite = agree_on_gradients(topology.replica, parameters, gradients, finite)
            schedule.step(gradients, dropped=not finite, weights=weights)
        FIGURES.end_step(topology.replica, share.planned, self._meter.metrics()["bytes_sent"])
        if self._turnover:
            self._turnover.end(Call.STEP, dropped=not finite)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if roll := self._roll():
            roll.note_zero_grad()
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def finish(self) -> None:
        """Apply the exchanges that `delay` holds back, and close a partial round of local steps.

        Call it after the last step of a plain loop. Training may go on afterwards, with a new round.
        """
        if self._schedule is not None or self._progress.unfinished:
            self._check_not_showing("A step")
            if roll := self._roll():
                roll.call(Place.FINISH)
                roll.settle()
                if roll.finishes_alone and self._turnover:
                    self._turnover.withdraw()
            self._plan()
            if self._begin(Call.FINISH):
                self._perform(Call.FINISH)
                if self._turnover:
                    self._turnover.end(Call.FINISH)

    def steps(self) -> int:
        """How many steps the run has taken, those before a resume or before this node joined included."""
        return self._meter.steps

    def shared_weights(self) -> AbstractContextManager[None]:
        """Within this context the model holds the weights that all replicas share, even amid a round of local steps.

        It does not change the run, and is not a collective. Copy what you want to keep before the context ends.
        """
        return self._shared.show()

    def metrics(self) -> dict[str, float]:
        """This node's traffic and this process's time so far. Not a collective."""
        return self._meter.metrics() | {"dropped_gradients": self._progress.dropped.total}

    def state_dict(self) -> dict[str, Any]:
        """This process's own state. Each replica's momentum is different, so every process saves its own."""
        self._check_not_showing("state_dict()")
        saved = super().state_dict()
        saved["state"] = {index: dict(state) for index, state in saved["state"].items()}
        indices = {id(p): index for index, p in enumerate(p for group in self.param_groups for p in group["params"])}
        for param, name, tensor in self._schedule.pending_state() if self._schedule else ():
            saved["state"][indices[id(param.tensor)]][name] = tensor
        own: dict[str, Any] = {
            "owner": self._owner(),
            "progress": self._progress.state_dict(),
            "meter": self._meter.state_dict(),
        }
        if buffers := self._buffers.state_dict():
            own["buffers"] = buffers
        if run := open_run.current():
            own["run"] = run.identity
            run.notes.saved_state()
        return saved | own | {"tiles_shards": self._tiles_shards, "errors": dict(self._errors)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_not_showing("load_state_dict()")
        state_dict = saved_state.to_load(state_dict, self.param_groups, self._run)
        super().load_state_dict(state_dict)
        self.state = _State(dict, self.state)
        self._meter.load_state_dict(state_dict.get("meter", {}))
        fresh = Progress.start(self._settings.get("fragments", 1)).state_dict()
        self._progress.load_state_dict(state_dict["progress"] if state_dict["state"] else fresh)
        self._tiles_shards = state_dict.get("tiles_shards", True)
        errors = state_dict.get("errors", {}) if state_dict["state"] else {}
        self._errors = {key: each.to("cpu", copy=True) for key, each in errors.items()}
        self._buffers.load_state_dict(state_dict.get("buffers", {}) if state_dict["state"] else {})
        self._schedule = None  # the next step checks the sizes, and that the replicas' weights are equal
        if (run := open_run.current()) and not run.optimizers and state_dict.get("run"):
            run.identity = state_dict["run"]
        if state_dict["state"]:
            self._show_shared_weights_by_itself()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("FlexDeMo holds process groups and cannot be pickled or copied; save its state_dict().")

    def _begin(self, call: Call) -> bool:
        """Whether to carry it out."""
        return self._turnover is None or self._turnover.begin(call)

    @torch.no_grad()
    def _pass_boundary(self) -> None:
        """For a Trainer in an open run, between two steps."""
        if self._turnover is None:
            self._plan()
        assert self._turnover is not None
        self._turnover.pass_boundary()

    def _perform(self, call: Call, terms: Terms | None = None) -> None:
        """A step is one without a gradient, for a node that only follows the others."""
        topology, schedule = self._topology, self._schedule
        assert topology is not None and schedule is not None
        if call == Call.STEP:
            schedule.step([None] * len(schedule.params), dropped=False, weights=Weights())
            self._meter.steps += 1
        elif call != Call.PAUSE:
            with schedule.changing(), self._meter.measuring(topology, schedule, steps=0):
                schedule.finish()
            schedule.repair_drift(range(len(schedule.params)))
            self._meter.tally(topology, schedule, self._buffers.finish(topology))
        if terms is not None:
            self._rebuild(terms)

    def _rebuild(self, terms: Terms) -> None:
        """A collective of the node, with no exchange in flight."""
        assert self._topology is not None and self._schedule is not None
        self._terms, params = terms, self._schedule.params
        self._schedule = self._build(self._topology, params, self._schedule.kernel.private)

    def _check_not_showing(self, call: str) -> None:
        if self._shared.showing:
            raise ValueError(f"{call} needs this replica's own weights; call it outside shared_weights().")

    def _owner(self) -> dict[str, Any]:
        return saved_state.owner_of(self.param_groups, self._run)

    @property
    def _settings(self) -> Settings:
        return self._run.resolved

    def _migrate(self) -> None:
        """A collective of the node, after a state of the first release was loaded."""
        if self._tiles_shards:
            groups = zip(self.param_groups, self._run.groups, strict=True)
            tile_whole_tensors([(p, own.resolved) for group, own in groups for p in group["params"]], self.state)
            self._tiles_shards = False

    @torch.no_grad()
    def _keep_edits(self) -> None:
        """A collective of the node, ahead of a checkpoint."""
        self._check_not_showing("A checkpoint")
        if self._schedule is not None:
            self._schedule.keep_edits()

    def _roll(self) -> RollCall | None:
        """That of the accelerator which has prepared the model, or else this optimizer's own once it has connected."""
        return self._own_roll if self._model is None else roll_call.OF_MODEL.get(self._model, self._own_roll)

    def _settle_roll(self) -> None:
        if roll := self._roll():
            roll.settle()

    def _connect(self, parameters: Sequence[Tensor]) -> Topology:
        members, timeout_seconds = current_run(), self._settings["timeout_seconds"]
        world = members.connect_world(timeout_seconds, "payloads")
        topology = members.connect_replicas(world, own_replica(parameters), timeout_seconds, "payloads")
        if (self._model is None or self._model not in roll_call.OF_MODEL) and world.size > 1:
            # It is made amid the first step.
            self._own_roll = RollCall(members.connect_lane(topology, timeout_seconds, "roll call"), steps=1)
        elif self._roll() and self._run.given.get("timeout_seconds"):  # a step waits there first
            members.connect_lane(topology, timeout_seconds, "roll call")
        return topology

    def _plan(self) -> tuple[Topology, Schedule]:
        """Connect and plan at the first step, when the model is sharded, and again if what is trained changes."""
        for name in (name for group in self.param_groups for name in _FIXED.intersection(group)):
            raise ValueError(f"{name} cannot change once its parameter group is added; build a new FlexDeMo.")
        parameters = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        planned = [id(param.tensor) for param in self._schedule.params] if self._schedule else None
        if self._topology and self._schedule and list(map(id, parameters)) == planned:
            return self._topology, self._schedule
        self._settle_roll()
        common_device(parameters)
        starting = self._topology is None
        topology = self._topology = self._topology or self._connect(parameters)
        amid = [p for group in self.param_groups for p in group["params"] if is_amid(self.state.get(p, {}))]
        if self._schedule:
            self._begin(Call.NEW_PLAN)
            self._schedule.finish()
        elif amid and list(map(id, amid)) != list(map(id, parameters)):  # the loaded state was training others
            self._new_schedule(topology, amid).finish()
        self._schedule = self._new_schedule(topology, parameters)
        check_gradients_differ(topology.world, topology.link, parameters, self._script.knows_batches())
        if starting and (run := open_run.current()):
            self._turnover = Turnover(self, run, topology, self._settings["timeout_seconds"])
        self._meter.predict(topology, self._schedule)
        if starting:
            announce(self._settings, topology, self._meter.predicted_bytes_per_step)
        self._show_shared_weights_by_itself()
        return topology, self._schedule

    def _new_schedule(self, topology: Topology, parameters: Sequence[Tensor]) -> Schedule:
        groups, device = list(zip(self.param_groups, self._run.groups, strict=True)), common_device(parameters)
        params = build_trained_params(groups, self.state, self._model, set(map(id, parameters)))
        agreement.agree(topology.world, lasting := facts.lasting(self._run, params))
        standing = facts.standing(self.param_groups, self._progress, self._tiles_shards)
        alike = {} if topology.link.whole_nodes else {"the kind of device": device.type}
        agreement.agree(topology.world, alike | standing, lasting=False)
        self._migrate()
        with agreement.together(topology.world):
            for param in params:
                param.prepare_state()
        look_ahead.keep_edits_since_loading(params, topology.replica)
        shared = [param.state.get("anchor", local(param.tensor)) for param in params]
        sharded = are_sharded([param.tensor for param in params])
        topology.link.retry_on_departure(partial(agreement.equalise, topology.link, shared, sharded))
        # A launcher's machines are alike. The nodes of an open run each take their fastest back end, and compare them.
        run = open_run.current()
        kernel = choose_kernel(device, topology.replica if run else topology.world)
        if run:
            self._own_terms = Terms.of(params, kernel, device, topology.replica)
            self._terms = self._own_terms.among(topology.world)
            frozen = shared_state.fingerprint_frozen(
                shared_state.frozen_in(self._model, self.param_groups), topology.replica
            )
            run.note_plan(lasting | {"the checksum of the frozen weights": sum(frozen)})
        current_run().start_training()
        return self._build(topology, params, kernel)

    def _build(self, topology: Topology, params: Sequence[TrainedParam], kernel: Kernel) -> Schedule:
        kernel = self._terms.kernel(kernel, local(params[0].tensor).device) if self._terms else kernel
        kind = LocalSteps if takes_local_steps(self._settings) else EveryStep
        chosen = {id(param.tensor) for param in params}
        trained = [id(each) in chosen for group in self.param_groups for each in group["params"]]
        staging = Staging.of(self._settings, self._errors, trained, topology)
        schedule = kind(params, self._settings, self._progress, kernel, topology, self._terms, staging, self._buffers)
        if roll := self._roll():
            for exchange in schedule.exchanges:  # with a delay, the later steps' answers need not have come
                exchange.before_waiting = partial(roll.settle, schedule.delay)
        return schedule

    def _show_shared_weights_by_itself(self) -> None:
        if (self._settings["delay"] or takes_local_steps(self._settings)) and self._model is not None:
            self._shared.follow(self._model)

    def _overflowed(self, params: Sequence[TrainedParam], topology: Topology) -> bool:
        """Under a GradScaler, whether any process overflowed. If none did, the gradients are unscaled on return."""
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is None:
            return False
        self._settle_roll()
        if topology.world.anywhere(bool(found_inf)):
            return True
        if scale is not None:
            for gradient in (local(param.tensor.grad) for param in params if param.tensor.grad is not None):
                gradient.div_(scale.to(gradient.device))
        return False


def _settings_in(group: Group) -> Settings:
    return {name: value for name, value in group.items() if looks_like_setting(name)}


def _warn_if_unfinished(progress: Progress) -> None:
    if progress.unfinished:
        warnings.warn(
            "FlexDeMo.finish() was not called after the last step, so the last steps never reached the weights that "
            "the replicas share. Call optimizer.finish() on every process.",
            stacklevel=1,
        )
