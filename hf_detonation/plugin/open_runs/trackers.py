"""Has the next main process of an open run take over the trackers of a plain loop."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._upstream import tracker_runs
from ..._upstream.patching import wrap_method
from ...elastic.handover import HANDOVER, is_main_process
from ...elastic.open_run import OpenRun


class Trackers:
    """Starts and drops the trackers as the main process changes. Accelerate's own check would fool a late loop."""

    def __init__(self, accelerator: Any, run: OpenRun) -> None:
        self._accelerator, self._run = accelerator, run
        self._start: Callable[..., None] = accelerator.init_trackers
        self._asked: dict[str, Any] | None = None
        """The arguments that the script has given on this process. Many scripts give them on the main one alone."""
        self._has_started = False

    def install(self) -> None:
        wrap_method(self._accelerator, "init_trackers", self._init_trackers)
        wrap_method(self._accelerator, "log", self._after_following)
        wrap_method(self._accelerator, "get_tracker", self._after_following)

    def _init_trackers(
        self, original: Callable[..., None], project_name: str, config: Any = None, init_kwargs: Any = None
    ) -> None:
        self._asked = {"project_name": project_name, "init_kwargs": init_kwargs or {}}
        if not is_main_process(self._run):
            return
        with tracker_runs.continuing(HANDOVER.get("runs", {}) if self._run.seat.late else {}):
            original(config=config, **self._asked)
        self._has_started = True
        HANDOVER.update(runs=tracker_runs.open_runs(), init_trackers={"project_name": str(project_name)})
        with suppress(TypeError, ValueError):  # the script's own objects do not travel
            HANDOVER["init_trackers"] = json.loads(json.dumps(self._asked))

    def _after_following(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_main, asked = is_main_process(self._run), self._asked or HANDOVER.get("init_trackers")
        if self._has_started and not is_main:
            self._has_started = False
            self._accelerator.trackers.clear()
            tracker_runs.let_go(HANDOVER.get("runs", {}))
        elif is_main and asked and not self._has_started:
            self._has_started = True
            self._take_over(asked)
        return original(*args, **kwargs)

    def _take_over(self, asked: dict[str, Any]) -> None:
        """Start the trackers on their earlier runs. A failure only warns, as it would recur on each next main node."""
        try:
            with tracker_runs.continuing(HANDOVER.get("runs", {})):
                self._start(**asked)
        except Exception as error:
            self._accelerator.trackers.clear()
            warnings.warn(f"The trackers could not start on this node, which trains on without: {error}", stacklevel=1)
