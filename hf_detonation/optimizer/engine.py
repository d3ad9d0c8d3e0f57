"""The running part of an optimizer: it connects the replicas, and plans the schedule for what is trained."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from ..compression.kernels import choose_kernel
from ..compression.kernels.contract import Kernel
from ..compression.kernels.cores import cores_in_node
from ..config.memory_choices import MEMORY_CHOICES, MemoryChoice
from ..config.settings import ADAM_SETTINGS, SETTING_NAMES, resolve, takes_local_steps
from ..distributed import agreement, roll_call
from ..distributed.gradient_sums import hold_gradient, is_held
from ..distributed.parameters import are_sharded, check_dtypes, common_device, local, own_replica, stays_whole
from ..distributed.roll_call import Place, RollCall
from ..distributed.run import current_run
from ..distributed.topology import Topology
from . import facts
from .announcement import announce
from .exchange.drift import refuse_unequal_writes
from .exchange.staging import Staging
from .gradient_checks import are_gradients_equal
from .hooks import StepHooks
from .idle_weights import probes
from .metrics import Meter
from .model.buffers import Buffers
from .model.max_norm import Table, tables_in, unite_lookups
from .model.shared_weights import SharedWeights
from .run_settings import GroupSettings, RunSettings
from .schedules import look_ahead
from .schedules.every_step import EveryStep
from .schedules.local_steps import LocalSteps
from .schedules.progress import Progress
from .schedules.schedule import Schedule
from .share import Share
from .state.first_format import tile_whole_tensors
from .state.state_kinds import is_amid
from .terms import Terms
from .trained_params import Group, TrainedParam, build_trained_params

# Schedulers change AdamW's settings in the groups. The others are fixed when a group is added, and leave it.
_FIXED = frozenset(SETTING_NAMES) - ADAM_SETTINGS.keys()


class Engine:
    """Holds all that a `FlexDeMo` has beside torch's groups and state. Only this folder uses it."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, settings: RunSettings, new_hooks: Callable[["Engine"], StepHooks]
    ) -> None:
        self._optimizer = weakref.ref(optimizer)  # so that a dropped optimizer frees its state at once
        self._new_hooks = new_hooks
        self._hooks: StepHooks | None = None
        self._own_roll: RollCall | None = None
        self._max_norm_tables: dict[str, Table] = {}
        self.settings = settings
        self.memory = MEMORY_CHOICES[settings.resolved["memory"] or "fp32"]
        self.model: nn.Module | None = None
        self.topology: Topology | None = None
        self.schedule: Schedule | None = None
        """It is `None` until the first step, and after a state was loaded."""
        self.terms: Terms | None = None
        self.share: Share | None = None
        """This replica's part of the next step, where a Trainer divides the rows. Else each process counts alike."""
        self.errors: dict[str, Tensor] = {}
        """The error feedback of the blocks that this process merges in stages, on the host."""
        self.tiles_shards = False
        """Whether a loaded state still has the layout of format 1."""
        self.progress = Progress.start(settings.resolved.get("fragments", 1))
        self.buffers = Buffers(self.progress)
        self.shared_weights = SharedWeights(optimizer, self.buffers)
        self.meter = Meter()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def groups(self) -> list[tuple[Group, GroupSettings]]:
        return list(zip(self.optimizer.param_groups, self.settings.groups, strict=True))

    @property
    def hooks(self) -> StepHooks:
        self._hooks = self._hooks or self._new_hooks(self)
        return self._hooks

    @property
    def planned(self) -> tuple[Topology, Schedule]:
        """The topology and the schedule, for callers that come after `plan`."""
        assert self.topology is not None and self.schedule is not None
        return self.topology, self.schedule

    @property
    def trained(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]

    @property
    def is_planned(self) -> bool:
        """Whether the schedule is one for the parameters that are trained now."""
        return bool(self.schedule and list(map(id, self.trained)) == [id(each.tensor) for each in self.schedule.params])

    @property
    def roll(self) -> RollCall | None:
        """The roll call of the accelerator that has prepared the model, or else this optimizer's own."""
        return self._own_roll if self.model is None else roll_call.OF_MODEL.get(self.model, self._own_roll)

    def follow(self, models: Sequence[nn.Module]) -> None:
        """Take these as the models that the optimizer trains. The first is the main one."""
        self.model = models[0]
        self.buffers.follow(models)
        self.shared_weights.guess.follow(models)

    def set_memory(self, memory: MemoryChoice) -> None:
        self.memory = memory
        for param in self.schedule.params if self.schedule else ():
            if param.memory != memory:
                param.memory = memory
                param.prepare_state()

    def hold_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Give plain parameters' gradients the type that the settings ask for. A plugin does so when it shards them."""
        is_named, bits = bool(self.settings.resolved["memory"]), self.settings.resolved["weight_bits"]
        for each in parameters if is_named or bits == 16 else ():
            if not (isinstance(each, DTensor) or is_lazy(each)) and (is_named or not is_held(each)):
                hold_gradient(each, self.memory.is_narrow and not stays_whole(each))

    def follow_probes(self) -> None:
        """Hook the layers that are to be probed next. Most steps change none."""
        for masks in (each.marks.masks for each in self.planned[1].exchanges):
            if masks.has_new_probes:
                masks.has_new_probes = False
                probes.follow_probes(self.model, self.optimizer.state)

    def call_roll(self, place: Place) -> None:
        if roll := self.roll:
            roll.call(place)

    def settle_roll(self) -> None:
        if roll := self.roll:
            roll.settle()

    def plan(self) -> None:
        """Connect and plan at the first step, when the model is sharded, and again if what is trained changes."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        for name in (name for group in groups for name in _FIXED.intersection(group)):
            raise ValueError(f"{name} cannot change once its parameter group is added; build a new FlexDeMo.")
        if self.is_planned:
            return
        self.settle_roll()
        parameters = self.trained
        self._check_formats(parameters)
        starting = self.topology is None
        topology = self.topology = self.topology or self._connect(parameters)
        amid = [p for group in groups for p in group["params"] if is_amid(state.get(p, {}))]
        if self.schedule:
            self.hooks.before_new_plan()
            self.schedule.finish()
        elif amid and list(map(id, amid)) != list(map(id, parameters)):  # the loaded state was training others
            self._new_schedule(topology, amid).finish()
        self._max_norm_tables = tables_in(self.model) if self.model is not None else {}
        self.unite_lookups()
        self.schedule = self._new_schedule(topology, parameters)
        if topology.link.size > 1:
            self.hooks.check_first_gradients(topology, are_gradients_equal(topology, parameters))
        self.hooks.after_plan(topology, self.settings.resolved["timeout_seconds"])
        self.predict(announces=starting and not current_run().is_arriving)
        self.show_shared_weights_in_evaluation()

    def predict(self, announces: bool) -> None:
        """Work out the bytes of a step among the present replicas. A collective of the node."""
        topology, schedule = self.planned
        self.meter.predict(topology, schedule)
        if announces:
            announce(self.in_force(self.settings.resolved), topology, self.meter.predicted_bytes_per_step)

    def set_terms(self, terms: Terms) -> None:
        """Build the schedule again for other terms. A collective of the node, with no exchange in flight."""
        topology, schedule = self.planned
        self.terms = terms
        self.schedule = self._build(topology, schedule.params, schedule.kernel)

    def set_automatic_delay(self, is_on: bool) -> None:
        """Start or end it between two steps. A collective of the node, or with an exchange in flight of all."""
        if self.progress.unfinished:
            self.finish()
        topology, schedule = self.planned
        self.progress.automatic_delay = is_on
        self.schedule = self._build(topology, schedule.params, schedule.kernel)

    def in_force(self, resolved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Give the settings that the steps follow."""
        delay = self.settings.resolved["delay"] or int(self.progress.automatic_delay)
        return resolved if resolved["delay"] == delay else resolve({}, {**resolved, "delay": delay})

    def unite_lookups(self) -> None:
        """Where the models hold the shared weights, and no node replays steps without their batches. A collective."""
        if not self._max_norm_tables:
            return
        settings, topology = self.in_force(self.settings.resolved), self.topology
        holds_shared = not (takes_local_steps(settings) or settings.get("look_ahead"))
        if holds_shared and topology and topology.link.is_fixed and topology.link.size > 1:
            self.settle_roll()
            unite_lookups(self._max_norm_tables, topology)

    def finish(self) -> None:
        """Apply all that is under way, and make sure that the replicas end with the same weights and buffers."""
        self.unite_lookups()
        topology, schedule = self.planned
        with schedule.changing(), self.meter.measuring(topology, schedule, steps=0):
            schedule.finish()
        schedule.repair_drift(range(len(schedule.params)))
        self.meter.tally(topology, schedule, self.buffers.finish(topology))
        for upload in filter(None, (param.upload for param in schedule.params)):
            upload.give_up()

    def migrate(self) -> None:
        """Bring a loaded state of format 1 up to date. A collective of the node."""
        if self.tiles_shards:
            parameters = [(p, own.resolved) for group, own in self.groups for p in group["params"]]
            tile_whole_tensors(parameters, self.optimizer.state)
            self.tiles_shards = False

    def show_shared_weights_in_evaluation(self) -> None:
        settings = self.settings.resolved
        if (settings["delay"] or takes_local_steps(settings)) and self.model is not None:
            self.shared_weights.follow(self.model)

    def _check_formats(self, parameters: Sequence[Tensor]) -> None:
        check_dtypes(parameters, self.settings.resolved["weight_bits"])
        if (device := common_device(parameters)).type != "cpu" and self.memory.offloads:
            raise ValueError(
                f"memory={self.memory.name!r} keeps the weights on the host, and these are on {device}. Let "
                "DetonationPlugin or DetonationTrainer prepare the model, or choose memory='host_momentum'."
            )

    def _connect(self, parameters: Sequence[Tensor]) -> Topology:
        run, timeout_seconds = current_run(), self.settings.resolved["timeout_seconds"]
        world = run.connect_world(timeout_seconds, "payloads")
        topology = run.connect_replicas(world, own_replica(parameters), timeout_seconds, "payloads")
        if (self.model is None or self.model not in roll_call.OF_MODEL) and world.size > 1:
            # It is made amid the first step.
            self._own_roll = RollCall(run.connect_lane(topology, timeout_seconds, "roll call"), steps=1)
        elif self.roll and self.settings.given.get("timeout_seconds"):  # a step waits there first
            run.connect_lane(topology, timeout_seconds, "roll call")
        return topology

    def _new_schedule(self, topology: Topology, parameters: Sequence[Tensor]) -> Schedule:
        """Check that the replicas train alike, give them equal weights, and choose a kernel."""
        optimizer, device, alike = self.optimizer, common_device(parameters), self.hooks.alike_processes(topology)
        params = build_trained_params(self.groups, optimizer.state, self.model, set(map(id, parameters)), self.memory)
        agreement.agree(topology.world, lasting := facts.lasting(self.settings, params))
        agreement.agree(alike, {"the kind of device": device.type}, lasting=False)
        standing = facts.standing(optimizer.param_groups, self.progress, self.tiles_shards)
        agreement.agree(topology.world, standing, lasting=False)
        if self.progress.automatic_delay:
            self.progress.automatic_delay = not topology.world.anywhere(not self.hooks.allows_automatic_delay())
        self.migrate()
        with agreement.together(topology.world):
            for param in params:
                param.prepare_state()
        look_ahead.keep_edits_since_loading(params, topology.replica)
        shared = [param.state.get("anchor", local(param.tensor)) for param in params]
        sharded = are_sharded([param.tensor for param in params])
        rests = self.schedule is not None and self.schedule.weights.rests
        topology.link.retry_on_departure(partial(refuse_unequal_writes, topology.link, params, rests))
        topology.link.retry_on_departure(partial(agreement.equalise, topology.link, shared, sharded))
        kernel = choose_kernel(device)
        if self.memory.offloads:  # a launcher leaves torch one thread
            kernel.least_threads = cores_in_node(topology.replica.size)
        self.terms = self.hooks.agree_on_terms(topology, params, lasting)
        current_run().start_training()
        return self._build(topology, params, kernel)

    def _build(self, topology: Topology, params: Sequence[TrainedParam], kernel: Kernel) -> Schedule:
        settings = self.in_force(self.settings.resolved)
        params = [replace(param, settings=self.in_force(param.settings)) for param in params]
        kind = LocalSteps if takes_local_steps(settings) else EveryStep
        chosen = {id(param.tensor) for param in params}
        trained = [id(each) in chosen for group in self.optimizer.param_groups for each in group["params"]]
        staging = Staging.of(settings, self.errors, trained, topology)
        schedule = kind(params, settings, self.progress, kernel, topology, self.terms, staging, self.buffers)
        if isinstance(schedule, EveryStep):
            schedule.in_place = self.shared_weights.guess
        if roll := self.roll:
            for exchange in schedule.exchanges:  # with a delay, the later steps' answers need not have come
                exchange.before_waiting = partial(roll.settle, schedule.delay)
        return schedule
