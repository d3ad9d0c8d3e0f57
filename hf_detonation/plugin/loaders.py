"""Where the data loaders of a plain loop stand, so that a resumed loop gets the same batches and random numbers."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..checkpoint.random_state import get_random_state, set_random_state


class LoopLoaders:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._epoch_shufflers: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def follow(self, loader: Any) -> Any:
        """Remember the generator that shuffles `loader` as it is at the start of each epoch."""
        if not hasattr(loader, "synchronized_generator") or "begin" in vars(loader):
            return loader
        sampler, begin = loader.get_sampler(), loader.begin
        # Accelerate does this too, but only for several processes. Its seedable sampler needs no state.
        if _shuffler(loader) is None and hasattr(sampler, "generator") and not hasattr(sampler, "initial_seed"):
            sampler.generator = sampler.generator or torch.Generator().manual_seed(_draw_seed())
            loader.synchronized_generator = sampler.generator

        def remember_and_begin() -> None:
            if (shuffler := _shuffler(loader)) is not None:
                self._epoch_shufflers[loader] = shuffler.get_state()
            begin()

        loader.begin = remember_and_begin
        return loader

    def state_of(self, loader: Any) -> dict[str, Any]:
        """`skip_first_batches` makes a new loader, so the one that is being read is known by its data set."""
        reading = self._accelerator.gradient_state.active_dataloader
        reading = reading if reading is not None and reading.dataset is loader.dataset else None
        amid_epoch = reading is not None and not reading.end_of_dataloader
        now = None if (shuffler := _shuffler(loader)) is None else shuffler.get_state()
        return {
            "iteration": getattr(loader, "iteration", 0) if reading is None else reading.iteration + (not amid_epoch),
            "amid_epoch": amid_epoch,
            "shuffler": self._epoch_shufflers.get(loader, now) if amid_epoch else now,
            "stateful": loader.state_dict() if getattr(loader, "use_stateful_dataloader", False) else None,
        }

    def restore(self, loader: Any, state: dict[str, Any]) -> None:
        loader.iteration = state["iteration"]
        if state["shuffler"] is not None and (shuffler := _shuffler(loader)) is not None:
            shuffler.set_state(state["shuffler"])
            self._epoch_shufflers[loader] = state["shuffler"]
        if state["stateful"] is not None:
            loader.load_state_dict(state["stateful"])


def spare_generators_if_empty(rest: Any) -> Any:
    """A loop that was saved at an epoch's last batch may enter that epoch again, which the saved run never did."""
    if not hasattr(rest, "synchronized_generator"):
        return rest
    begin, end, shuffler = rest.begin, rest.end, _shuffler(rest) or torch.Generator()
    before: list[Any] = []

    def remember_and_begin() -> None:
        before[:] = get_random_state(), shuffler.get_state()
        begin()

    def restore_and_end() -> None:
        if not rest.end_of_dataloader:  # it never had a last batch
            set_random_state(before[0])
            shuffler.set_state(before[1])
        end()

    rest.begin, rest.end = remember_and_begin, restore_and_end
    return rest


def undo_a_loaders_draw(model: torch.nn.Module) -> None:
    """Entering an epoch draws a seed from torch's generator, which the saved run had drawn long before."""
    restored = torch.get_rng_state()
    _draw_seed()
    after_draw = torch.get_rng_state()
    torch.set_rng_state(restored)

    @torch.compiler.disable
    def undo(*unused: Any) -> None:
        hook.remove()
        if torch.equal(torch.get_rng_state(), after_draw):
            torch.set_rng_state(restored)

    hook = model.register_forward_pre_hook(undo)


def _shuffler(loader: Any) -> torch.Generator | None:
    return getattr(loader, "synchronized_generator", None)


def _draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64).random_())
