"""Fits a node: before a model is sharded, chooses how it is held, and says so if that is not the usual way."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from .._upstream import torch_internals
from .._upstream.patching import changed
from ..config import settings_file
from ..config.memory_choices import MEMORY_CHOICES, MemoryChoice
from ..config.settings import FORMAT_SETTINGS, SETTING_NAMES
from ..distributed import agreement
from ..distributed.parameters import local
from ..distributed.run import current_run
from ..distributed.topology import Topology
from ..fitting import checkpointing, refusals, wording
from ..fitting.activations import measured
from ..fitting.choosing import Fit, Options, Room, fit_of, need_of
from ..fitting.needs import USUAL_TOKENS, Activations, Job, Need, Passes, activations_of, weights_of
from ..fitting.payloads import Layout
from ..fitting.rooms import Rooms, measure_rooms
from ..fitting.shapes import Model, shapes_of
from ..fitting.state_sizes import NO_SIZES, sizes_under
from ..fsdp.prepared_model import find_prepared
from ..optimizer import FlexDeMo
from ..optimizer.announcement import say
from .batch_sizes import largest_batch, tokens_of
from .later_batches import at_most, watch_batches
from .outlook import Outlook, after_preparing

# Below this share of the room, no way to hold the weights frees enough to matter.
_SMALL = 0.01
# A node with room for the longest rows reads no data. These stand in where the script or the model does not say.
_MANY_ROWS, _LONG_ROW = 64, 8192


class Asked(NamedTuple):
    """What a script has asked of the plugin."""

    formats: Mapping[str, Any]
    """`memory` and `weight_bits`."""
    limit_gb: float | None
    offloads: bool
    has_checkpointing: bool
    passes: Passes


class Held(NamedTuple):
    """How a model is sharded."""

    choice: MemoryChoice
    weight_bits: int
    device_limit: float = 0


class _Weighed(NamedTuple):
    """What a node has chosen from."""

    jobs: Sequence[Job]
    rooms: Rooms
    options: Options


class NodeFit:
    """One for a plugin. A Trainer sets `foresee`. In a plain loop, the calls of `prepare` tell what is to come."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self._topology, self._device = topology, device
        self.foresee: Callable[[], Outlook] | None = None
        self._of_loop = Outlook()
        self._in_prepare: Callable[[], Outlook] | None = None
        self._held: weakref.WeakKeyDictionary[nn.Module, Held] = weakref.WeakKeyDictionary()
        self._promised: weakref.WeakKeyDictionary[nn.Module, Need] = weakref.WeakKeyDictionary()
        """What the models that have yet to take a step will need beside their weights."""
        self._weighed: weakref.WeakKeyDictionary[nn.Module, _Weighed] = weakref.WeakKeyDictionary()
        self._said: set[tuple[MemoryChoice, bool, bool]] = set()
        torch_internals.before_every_step(self._before_step)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._promised.clear()

    def preparing(self, accelerator: Any, original: Callable[..., Any], *objects: Any, **options: Any) -> Any:
        """In place of `Accelerator.prepare`."""
        before = self._of_loop._replace(per_step=accelerator.gradient_accumulation_steps)
        try:
            # Asked late, since a script that is taken over has its AdamW turned into FlexDeMo amid the call.
            with changed(self, "_in_prepare", partial(after_preparing, before, objects)):
                return original(*objects, **options)
        finally:
            self._of_loop = after_preparing(before, objects)._replace(models=(), untrained=(), will_train=False)

    def tell(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        """Tell an optimizer how its sharded model is held. Refuse one that asks for what can no longer be."""
        if not (found := find_prepared(model)):
            return
        held = Held(found[0].formats.memory, found[0].formats.weight_bits)  # an earlier plugin may have sharded it
        if not isinstance(optimizer, FlexDeMo):
            if held.choice.is_narrow or held.weight_bits == 16:
                raise ValueError(
                    f"The model is held with memory={held.choice.name!r} and weight_bits={held.weight_bits}, and "
                    f"{type(optimizer).__name__} takes only fp32. Use FlexDeMo, or "
                    "DetonationPlugin(memory='fp32', weight_bits=32)."
                )
            return
        own = _beyond_file(optimizer.controls.given_settings)
        choice = MEMORY_CHOICES[own.get("memory", held.choice.name)]
        differ = choice.offloads != held.choice.offloads, own.get("weight_bits", held.weight_bits) != held.weight_bits
        for name in (name for name, differs in zip(FORMAT_SETTINGS, differ, strict=True) if differs):
            raise ValueError(
                f"FlexDeMo has {name}={own[name]!r}, but its model was prepared without that. Prepare both in one "
                f"call, as in accelerator.prepare(model, optimizer), or use DetonationPlugin({name}={own[name]!r})."
            )
        optimizer.controls.set_memory(choice)
        optimizer.controls.set_weight_bits(held.weight_bits)

    def take_saved(self, name: str | None, models: Sequence[nn.Module], optimizers: Sequence[FlexDeMo]) -> None:
        """In a plain loop, change to a checkpoint's choice if that can still be. Every process must call this."""
        saved, held = MEMORY_CHOICES.get(name or ""), next((each.controls.memory for each in optimizers), None)
        if saved is None or held in (None, saved):
            return
        weighed = [self._weighed[each] for each in models if each in self._weighed]
        is_pinned = any(each.controls.given_settings.get("memory") for each in optimizers)
        fits = all(
            fit_of(jobs, rooms.usable, options._replace(choices=[saved])).fits for jobs, rooms, options in weighed
        )
        if is_pinned or not weighed or any(saved not in each.options.choices for each in weighed):
            reason = wording.ASKED_OTHERWISE
        elif self._topology.replica.anywhere(not fits):
            reason = wording.NO_ROOM
        elif saved.offloads != held.offloads:
            reason = wording.placed_already(saved.name)
        else:
            for model in (each for each in models if each in self._weighed):
                find_prepared(model)[0].hold_as(saved)
                self._held[model] = self._held[model]._replace(choice=saved)
            for optimizer in optimizers:
                optimizer.controls.set_memory(saved)
            say(wording.taken_back_line(saved.name), self._topology)
            return
        say(f"This node goes on with memory={held.name!r}. {wording.not_as_saved(saved.name, reason)}", self._topology)

    @contextmanager
    def fitting(self, model: nn.Module, layers: Sequence[nn.Module], asked: Asked) -> Iterator[Held]:
        """Surround the sharding of `model`, and give how it is to be held. Every process must call this."""
        outlook, together = self._outlook(asked), current_run().started_together(self._topology)
        others = (torch_internals.uncompiled(each) for each in outlook.models)
        models = list(dict.fromkeys([model, *(each for each in others if not find_prepared(each))]))
        shapes = [_shapes(each, outlook) for each in models]
        main = models[max(range(len(models)), key=lambda at: shapes[at].trained)]
        options = self._options(outlook, asked, main, layers if main is model else ())
        jobs, rooms, knows_batches, is_certain = self._weigh(models, shapes, outlook, asked, options)
        with agreement.together(together):
            fit = _fit_or_refuse(jobs, rooms, options, outlook, is_certain)
        # The processes may have loaded the model in different ways, and would hang if they then chose differently.
        (last,) = max(self._topology.replica.gather_numbers([options.choices.index(fit.choice)]))
        fit = fit_of(jobs, rooms.usable, options._replace(choices=[options.choices[last]]))
        if not knows_batches:  # the first one will tell
            fit = fit._replace(checkpointing=options.checkpointing[0], fits=True)
        is_trained = main is model and shapes[0].trained > 0
        if is_trained or fit.choice.offloads:
            usual = options.choices[0], options.checkpointing[0]
            self._announce(fit, Fit(*usual, need_of(jobs, *usual), True), rooms, outlook)
        held = Held(fit.choice, outlook.settings["weight_bits"], rooms.usable.device or 0)
        yield held
        self._held[model] = held
        if shapes[0].trained:
            without_twins = [job._replace(model=job.model._replace(twin=None)) for job in jobs]
            self._weighed[model] = _Weighed(without_twins, rooms, options)
            self._promised[model] = need_of(jobs[:1], *fit[:2]).less(weights_of(jobs[0], fit.choice))
        if is_trained and fit.checkpointing > options.checkpointing[0]:
            checkpointing.turn_on(model, layers)
        elif is_trained and len(options.checkpointing) > 1:
            self._watch(model, layers, jobs, rooms)

    def _watch(self, model: nn.Module, layers: Sequence[nn.Module], jobs: Sequence[Job], rooms: Rooms) -> None:
        topology, held = self._topology, self._held

        def need_with(job: Job) -> Need:
            return need_of([job, *jobs[1:]], held[model].choice, False)

        def turn_on(job: Job) -> None:
            if not checkpointing.is_on(model):
                say(wording.checkpointing_line(job.passes.tokens, need_with(job), rooms), topology)
                checkpointing.turn_on(model, layers)

        watch_batches(model, jobs[0], lambda job: rooms.usable.fullness(need_with(job)) <= 1, turn_on)

    def _outlook(self, asked: Asked) -> Outlook:
        """Its settings have `memory` and `weight_bits`. Every process must call this."""
        of_loop = self._in_prepare() if self._in_prepare else self._of_loop
        outlook = self.foresee() if self.foresee else of_loop
        with agreement.together(current_run().started_together(self._topology)):
            formats = _formats(outlook.saved, asked.formats, outlook.settings, of_loop.settings)
            if asked.offloads and formats["memory"] and not MEMORY_CHOICES[formats["memory"]].offloads:
                raise ValueError(
                    f"memory={formats['memory']!r} keeps the weights on the GPUs, and the script asks for CPU offload. "
                    "Leave one out, or choose memory='fp32_offload' or 'offload'."
                )
        agreement.agree(self._topology.replica, {"memory": formats["memory"]}, lasting=False)
        return outlook._replace(settings={**(outlook.settings or settings_file.read()), **formats})

    def _options(self, outlook: Outlook, asked: Asked, main: nn.Module, layers: Sequence[nn.Module]) -> Options:
        """Their first choice and their first kind of checkpointing are those of a node with room."""
        choices = [
            each
            for each in MEMORY_CHOICES.values()
            if (each.offloads or not asked.offloads) and not (each.is_narrow and outlook.has_other_optimizer)
        ]
        pinned, saved = (MEMORY_CHOICES.get(each.get("memory", "")) for each in (outlook.settings, outlook.saved))
        is_on = asked.has_checkpointing or outlook.has_checkpointing or checkpointing.is_on(main)
        is_open = not (is_on or pinned) and checkpointing.is_harmless(main, layers)
        # One optimizer may train the models that are prepared together, and needs them on one device.
        earlier = next((self._held[each].choice for each in self._promised), None)
        return Options([pinned] if pinned else choices, (False, True) if is_open else (is_on,), earlier or saved)

    def _weigh(
        self, models: Sequence[nn.Module], shapes: Sequence[Model], outlook: Outlook, asked: Asked, options: Options
    ) -> tuple[list[Job], Rooms, bool, bool]:
        """Give the models' jobs, the room for them, whether the jobs have real batches, and whether those must come.

        It looks only as closely as the choice requires.
        """
        replica, link, rooms = self._topology.replica, self._topology.link, self._rooms(models, asked.limit_gb)
        is_narrow = asked.passes.is_narrow or outlook.settings["weight_bits"] == 16
        passes = asked.passes._replace(per_step=outlook.per_step, is_narrow=is_narrow)
        passes = passes._replace(is_on_gpu=self._device.type != "cpu", holds_logits=outlook.holds_logits)
        jobs = [Job(each, NO_SIZES, replica.size, passes) for each in shapes]
        weights = sum(4 * each.trained + each.frozen_bytes + each.packed_bytes for each in shapes) / replica.size
        is_small = rooms.usable.fullness(Need(weights)) < _SMALL and options.preferred in (None, options.choices[0])
        if not replica.anywhere(not is_small):
            return _with_tokens(jobs, 0, 0), rooms, False, False

        layout = Layout(link.size, replica.size, link.can_sum)
        jobs = [job._replace(sizes=sizes_under(job.model, _resolved(job.model, outlook), layout)) for job in jobs]
        main, rows, way = (
            max(shapes, key=lambda each: each.trained),
            outlook.rows or _MANY_ROWS,
            options.checkpointing[0],
        )

        def may_be_short(tokens: int, row_tokens: int) -> bool:
            largest = [at_most(job, tokens, row_tokens, way) for job in jobs]
            return replica.anywhere(rooms.usable.fullness(need_of(largest, options.choices[0], way)) > 1)

        longest = main.positions or _LONG_ROW
        assumed = min(rows * longest, USUAL_TOKENS), min(longest, USUAL_TOKENS)
        if not may_be_short(rows * longest, longest):
            return _with_tokens(jobs, *assumed), rooms, False, False
        gc.collect()  # an earlier model may still hold memory
        rooms, batch = (
            self._rooms(models, asked.limit_gb),
            largest_batch(outlook.dataset, outlook.collate, outlook.rows or 1),
        )
        found = max(replica.gather_numbers(tokens_of(batch, main) if batch else (0, 0)))
        jobs = _with_tokens(jobs, *(size := found if any(found) else assumed))
        if may_be_short(*size):
            ways = tuple(options.checkpointing)
            jobs = [self._most_of_node(measured(job, batch, ways) if job.model.trained else job) for job in jobs]
        is_guess = replica.anywhere(batch is None or batch.is_guess or not outlook.takes_batches_whole)
        return jobs, rooms, any(found), any(found) and not is_guess

    def _most_of_node(self, job: Job) -> Job:
        """The processes may have read other rows."""
        if not self._topology.replica.anywhere(bool(job.activations)):
            return job
        own = [int(each) for way in (False, True) for each in activations_of(job, way)]
        most = list(map(max, zip(*self._topology.replica.gather_numbers(own), strict=True)))
        return job._replace(activations={False: Activations(*most[:4]), True: Activations(*most[4:])})

    def _rooms(self, models: Sequence[nn.Module], limit_gb: float | None) -> Rooms:
        loaded = {id(each): each for model in models for each in model.parameters()}.values()
        taken = sum(
            local(each).nbytes for model in self._held for each in model.parameters() if each.device == self._device
        )
        rooms = measure_rooms(self._topology.replica, self._device, loaded, limit_gb and 1e9 * limit_gb - taken)
        return rooms._replace(usable=reduce(Room.less, self._promised.values(), rooms.usable))

    def _announce(self, fit: Fit, usual: Fit, rooms: Rooms, outlook: Outlook) -> None:
        key = fit.choice, fit.checkpointing, fit.fits
        saved, is_pinned = outlook.saved.get("memory") or fit.choice.name, bool(outlook.settings["memory"])
        if (fit[:2] != usual[:2] or not fit.fits or saved != fit.choice.name) and key not in self._said:
            self._said.add(key)
            say(wording.choice_line(fit, usual, rooms, outlook.saved.get("memory"), is_pinned), self._topology)


def _formats(saved: Mapping[str, Any], *sources: Mapping[str, Any]) -> dict[str, Any]:
    """Give `memory` and `weight_bits`. What the script says, in any of the `sources`, beats the settings file."""
    own = dict[str, Any]()
    for name, value in (each for source in sources for each in _beyond_file(source).items()):
        if own.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, as {own[name]!r} and as {value!r}; leave one out.")
    file = settings_file.read()
    return {"memory": file.get("memory"), "weight_bits": file.get("weight_bits", saved.get("weight_bits", 32))} | own


def _beyond_file(given: Mapping[str, Any]) -> dict[str, Any]:
    file = settings_file.read()
    return {name: given[name] for name in FORMAT_SETTINGS if given.get(name) not in (None, file.get(name))}


def _shapes(model: nn.Module, outlook: Outlook) -> Model:
    shapes = shapes_of(model)
    if any(torch_internals.uncompiled(each) is model for each in outlook.untrained):
        frozen_bytes = shapes.frozen_bytes + shapes.trained * outlook.settings["weight_bits"] // 8
        shapes = shapes._replace(shapes=[], frozen_bytes=frozen_bytes)
    return shapes


def _resolved(model: Model, outlook: Outlook) -> dict[str, Any]:
    """A replicator of the script's own counts as one that keeps a momentum and sends nothing."""
    settings = model.settings_for({name: own for name, own in outlook.settings.items() if name in SETTING_NAMES})
    return settings if isinstance(settings["replicator"], str) else settings | {"replicator": "none"}


def _with_tokens(jobs: Sequence[Job], tokens: int, row_tokens: int) -> list[Job]:
    return [job._replace(passes=job.passes._replace(tokens=tokens, row_tokens=row_tokens)) for job in jobs]


def _fit_or_refuse(jobs: Sequence[Job], rooms: Rooms, options: Options, outlook: Outlook, is_certain: bool) -> Fit:
    is_pinned = outlook.settings["memory"] is not None
    needs = refusals.least_needs(jobs, rooms, options, outlook.will_train)
    if possible := [choice for choice, need in needs.items() if rooms.most.fullness(need) <= 1]:
        fit = fit_of(jobs, rooms.usable, options := options._replace(choices=possible))
        if is_pinned or not is_certain or not refusals.batch_is_too_large(jobs, rooms, options, outlook.rows or 1):
            return fit
        why = wording.batch_refusal(fit, jobs[0].passes, outlook.rows or 1, rooms)
    else:
        named = {choice.name: need for choice, need in needs.items()}
        why = wording.refusal(named, rooms, is_pinned, outlook.settings["weight_bits"])
    current_run().excuse(why)
    raise ValueError(why)
