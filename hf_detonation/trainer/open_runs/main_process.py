"""Has the next main process of an open run take over a Trainer's progress bar, trackers and repository."""

import warnings
from collections.abc import Callable
from inspect import unwrap
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, Trainer, TrainerCallback
from transformers.integrations import TensorBoardCallback
from transformers.trainer_callback import tqdm

from ..._upstream import tracker_runs
from ..._upstream.patching import changed, wrap_method
from ...distributed.channel import Channel
from ...elastic.handover import HANDOVER, is_main_process, main_node, share_handover
from ...elastic.open_run import OpenRun

_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_") and name != "on_train_begin"]
# A callback raises these if it uses a writer or a folder that the script has made on the first main process alone.
_NEVER_SET_UP = (AttributeError, NameError, TypeError, KeyError, FileNotFoundError)


class MainProcess:
    """Ahead of every event, it brings `state.is_world_process_zero` and the callbacks in line with the roster."""

    def __init__(self, trainer: Trainer, run: OpenRun, link: Channel) -> None:
        self._trainer, self._run, self._link = trainer, run, link
        self._main, self._own, self._has_begun = main_node(run), run.roster.own, False

    def install(self) -> None:
        wrap_method(self._trainer.callback_handler, "call_event", self._call_event)

    def _call_event(self, original: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        self._has_begun &= event != "on_train_begin"
        self._follow_roster(original)
        control = original(event, *args, **kwargs)
        if event == "on_train_begin":
            self._has_begun = True
            HANDOVER.update(self._describe() if is_main_process(self._run) else {})
            share_handover(self._link)
        return control

    def _describe(self) -> dict[str, Any]:
        trainer, boards = self._trainer, self._callbacks(TensorBoardCallback)
        folders = [Path(each.logging_dir) for each in boards if each.logging_dir]
        inside = [each for each in folders if each.is_relative_to(trainer.args.output_dir)]
        return {
            "runs": tracker_runs.open_runs(),
            "tensorboard": next((str(each.relative_to(trainer.args.output_dir)) for each in inside), None),
            "repository": trainer.hub_model_id,
        }

    def _follow_roster(self, call_event: Callable[..., Any]) -> None:
        trainer, state, before = self._trainer, self._trainer.state, self._main
        was_main, self._main = state.is_world_process_zero, main_node(self._run)
        stayed, self._own = self._own == self._run.roster.own, self._run.roster.own
        state.is_world_process_zero = is_main_process(self._run)
        if not self._has_begun or self._main == before:
            return
        trainer.hub_model_id = trainer.hub_model_id or HANDOVER.get("repository")
        if was_main:
            self._step_down()
        if state.is_world_process_zero:
            self._step_up()
        # All members do this together, as at the start, since such a callback may wait for the other processes.
        if state.is_world_process_zero or (before and self._main and stayed):
            with tracker_runs.continuing(HANDOVER.get("runs", {}) if state.is_world_process_zero else {}):
                for callback in list(trainer.callback_handler.callbacks):
                    if _asks_for_main(callback, "on_train_begin"):  # any other must not start over
                        self._begin_again(callback, call_event)
        if state.is_world_process_zero:
            tracker_runs.reopen(HANDOVER.get("runs", {}))

    def _step_down(self) -> None:
        trainer = self._trainer
        for bar in self._callbacks(ProgressCallback):
            for each in (bar.training_bar, bar.prediction_bar):
                if each is not None:
                    each.close()
            bar.training_bar = bar.prediction_bar = None
        for board in self._callbacks(TensorBoardCallback):
            board.on_train_end(trainer.args, trainer.state, trainer.control)
        tracker_runs.let_go(HANDOVER.get("runs", {}))

    def _step_up(self) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        print(f"hf_detonation: This node is the main one from step {step} on, and takes over the reports.", flush=True)
        for bar in self._callbacks(ProgressCallback) if trainer.is_in_train else ():
            bar.training_bar = tqdm(total=trainer.state.max_steps, initial=step, dynamic_ncols=True)
            bar.current_step = step
        for board in self._callbacks(TensorBoardCallback):
            if board.logging_dir is None and HANDOVER.get("tensorboard"):
                board.logging_dir = str(Path(trainer.args.output_dir, HANDOVER["tensorboard"]))
        for callback in trainer.callback_handler.callbacks:
            for event in (each for each in _EVENTS if _asks_for_main(callback, each) and each not in vars(callback)):
                wrap_method(callback, event, _forgiving)

    def _begin_again(self, callback: Any, call_event: Callable[..., Any]) -> None:
        """Send a callback `on_train_begin` again. Drop it if that fails, as it would on each next main node too."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        tracker_runs.set_up_again(callback)
        try:
            with changed(handler, "callbacks", [callback]):
                call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
        except Exception as error:
            handler.callbacks[:] = [each for each in handler.callbacks if each is not callback]
            name = type(callback).__name__
            warnings.warn(f"{name} could not start on this node, so training goes on without it: {error}", stacklevel=1)

    def _callbacks(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kind)]


def _forgiving(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a callback's method, and only warn if it was never set up here. That would end each main node in turn."""
    try:
        return method(*args, **kwargs)
    except _NEVER_SET_UP as error:
        name = getattr(method, "__qualname__", "A callback")
        warnings.warn(
            f"{name} fails since this node has become the main one, and training goes on: {error!r}. "
            "Set up what it needs in on_train_begin, if state.is_world_process_zero; a new main node runs that again.",
            stacklevel=1,
        )
        return None


def _asks_for_main(callback: Any, event: str) -> bool:
    """Tell whether a callback's code for the event names the main process, itself or through its other methods."""
    names, seen = [event], set()
    kinds = [each for each in type(callback).__mro__ if not each.__module__.startswith("hf_detonation.")]
    while names:
        seen.add(name := names.pop())
        for method in (vars(kind)[name] for kind in kinds if name in vars(kind) and kind is not ProgressCallback):
            code = getattr(unwrap(method), "__code__", None)
            names += [each for each in getattr(code, "co_names", ()) if each not in seen]
    return not seen.isdisjoint({"is_world_process_zero", "is_main_process", "process_index"})
