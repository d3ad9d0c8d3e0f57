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
from ..fitting import wording
from ..fitting.choosing import Fit, Options, Room, fit_of, least_need, need_of
from ..fitting.needs import USUAL_TOKENS, Job, Need, Passes, weights_of
from ..fitting.payloads import Layout
from ..fitting.rooms import Rooms, measure_rooms
from ..fitting.shapes import Model, shapes_of
from ..fitting.state_sizes import NO_SIZES, sizes_under
from ..fsdp.prepared_model import find_prepared
from ..optimizer import FlexDeMo
from ..optimizer.announcement import say
from . import checkpointing
from .batch_sizes import largest_batch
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

    @contextmanager
    def fitting(self, model: nn.Module, layers: Sequence[nn.Module], asked: Asked) -> Iterator[Held]:
        """Surround the sharding of `model`, and give how it is to be held. Every process must call this."""
        outlook, together = self._outlook(asked), current_run().started_together(self._topology)
        others = (torch_internals.uncompiled(each) for each in outlook.models)
        models = list(dict.fromkeys([model, *(each for each in others if not find_prepared(each))]))
        shapes = [_shapes(each, outlook) for each in models]
        main = models[max(range(len(models)), key=lambda at: shapes[at].trained)]
        options = self._options(outlook, asked, main, layers if main is model else ())
        jobs, rooms, knows_batches = self._weigh(models, shapes, outlook, asked, options)
        with agreement.together(together):
            possible = _possible(jobs, rooms, options.choices, outlook)
        fit = fit_of(jobs, rooms.usable, options._replace(choices=possible))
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
            self._promised[model] = need_of(jobs[:1], *fit[:2]).less(weights_of(jobs[0], fit.choice))
        if is_trained and fit.checkpointing > options.checkpointing[0]:
            checkpointing.turn_on(model, layers)
        elif is_trained and len(options.checkpointing) > 1:
            is_needed = partial(_is_too_large, jobs, fit.choice, rooms, self._topology)
            checkpointing.turn_on_when_needed(model, layers, shapes[0], is_needed)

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
        is_open = not is_on and checkpointing.is_harmless(main, layers)
        # One optimizer may train the models that are prepared together, and needs them on one device.
        earlier = next((self._held[each].choice for each in self._promised), None)
        return Options([pinned] if pinned else choices, (False, True) if is_open else (is_on,), earlier or saved)

    def _weigh(
        self, models: Sequence[nn.Module], shapes: Sequence[Model], outlook: Outlook, asked: Asked, options: Options
    ) -> tuple[list[Job], Rooms, bool]:
        """Give the models' jobs, the room for them, and whether the jobs have real batches.

        It looks only as closely as the choice requires.
        """
        replica, link, rooms = self._topology.replica, self._topology.link, self._rooms(models, asked.limit_gb)
        is_narrow = asked.passes.is_narrow or outlook.settings["weight_bits"] == 16
        passes = asked.passes._replace(per_step=outlook.per_step, is_narrow=is_narrow)
        jobs = [Job(each, NO_SIZES, replica.size, passes) for each in shapes]
        weights = sum(4 * each.trained + each.frozen_bytes + each.packed_bytes for each in shapes) / replica.size
        is_small = rooms.usable.fullness(Need(weights)) < _SMALL and options.preferred in (None, options.choices[0])
        if not replica.anywhere(not is_small):
            return _with_tokens(jobs, 0, 0), rooms, False

        layout = Layout(link.size, replica.size, link.can_sum)
        jobs = [job._replace(sizes=sizes_under(job.model, _resolved(job.model, outlook), layout)) for job in jobs]
        main = max(shapes, key=lambda each: each.trained)
        longest, found = main.positions or _LONG_ROW, [0, 0]
        largest = _with_tokens(jobs, (outlook.rows or _MANY_ROWS) * longest, longest)
        if replica.anywhere(rooms.usable.fullness(need_of(largest, options.choices[0], options.checkpointing[0])) > 1):
            gc.collect()  # an earlier model may still hold memory
            rooms = self._rooms(models, asked.limit_gb)
            own = largest_batch(outlook.dataset, outlook.collate, outlook.rows or 1, main)
            found = max(replica.gather_numbers(own or found))
        assumed = min((outlook.rows or _MANY_ROWS) * longest, USUAL_TOKENS), min(longest, USUAL_TOKENS)
        return _with_tokens(jobs, *(found if any(found) else assumed)), rooms, any(found)

    def _rooms(self, models: Sequence[nn.Module], limit_gb: float | None) -> Rooms:
        loaded = {id(each): each for model in models for each in model.parameters()}.values()
        taken = sum(
            local(each).nbytes for model in self._held for each in model.parameters() if each.device == self._device
        )
        rooms = measure_rooms(self._topology.replica, self._device, loaded, limit_gb and 1e9 * limit_gb - taken)
        return rooms._replace(usable=reduce(Room.less, self._promised.values(), rooms.usable))

    def _announce(self, fit: Fit, usual: Fit, rooms: Rooms, outlook: Outlook) -> None:
        key = fit.choice, fit.checkpointing, fit.fits
        if (fit[:2] != usual[:2] or not fit.fits) and key not in self._said:
            self._said.add(key)
            say(wording.choice_line(fit, usual, rooms, fit.choice.name == outlook.saved.get("memory")), self._topology)


def _is_too_large(
    jobs: Sequence[Job], choice: MemoryChoice, rooms: Rooms, topology: Topology, tokens: int, row_tokens: int
) -> bool:
    """Tell whether a later batch needs gradient checkpointing, and say so."""
    need = need_of(_with_tokens(jobs, tokens, row_tokens), choice, False)
    if is_needed := rooms.usable.fullness(need) > 1:
        say(wording.checkpointing_line(tokens, need, rooms), topology)
    return is_needed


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
        shapes = shapes._replace(shapes=[], frozen_bytes=frozen_bytes, idle_layers=shapes.layers)
    return shapes if outlook.holds_logits else shapes._replace(vocabulary=0)


def _resolved(model: Model, outlook: Outlook) -> dict[str, Any]:
    """A replicator of the script's own counts as one that keeps a momentum and sends nothing."""
    settings = model.settings_for({name: own for name, own in outlook.settings.items() if name in SETTING_NAMES})
    return settings if isinstance(settings["replicator"], str) else settings | {"replicator": "none"}


def _with_tokens(jobs: Sequence[Job], tokens: int, row_tokens: int) -> list[Job]:
    return [job._replace(passes=job.passes._replace(tokens=tokens, row_tokens=row_tokens)) for job in jobs]


def _possible(
    jobs: Sequence[Job], rooms: Rooms, choices: Sequence[MemoryChoice], outlook: Outlook
) -> list[MemoryChoice]:
    """Give the choices that are not certain to fail. Activations are a guess, so they never lead to a refusal."""

    def among(jobs: Sequence[Job]) -> list[MemoryChoice]:
        return [each for each in choices if rooms.most.fullness(least_need(jobs, each)) <= 1]

    if possible := among(jobs):
        return possible
    if not outlook.will_train:
        jobs = [job._replace(sizes=NO_SIZES._replace(weight_bytes=job.sizes.weight_bytes)) for job in jobs]
        if possible := among(jobs):
            return possible
    needs = {each.name: least_need(jobs, each) for each in choices}
    why = wording.refusal(needs, rooms, outlook.settings["memory"] is not None, outlook.settings["weight_bits"])
    current_run().excuse(why)
    raise ValueError(why)
