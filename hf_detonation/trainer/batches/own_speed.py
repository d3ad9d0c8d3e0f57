"""A node measures its own speed. While it is too slow for any rows, it says so, and now and then asks for one."""

import time
from collections import deque
from statistics import median_high

# The median of so many steps ignores noise, and follows a lasting change within a few.
_MEASURED_STEPS = 5
# A step that takes so many times the expected time, and so many seconds more, counts at once.
_SUDDEN_TIMES, _SUDDEN_SECONDS = 2, 0.1
# A resting node waits so many times what a row on it costs the run. The wait grows by the first factor.
_FIRST_WAIT, _LONGEST_WAIT = 4, 50


class OwnSpeed:
    """Estimates this node's rows per second from its latest steps. A node **rests** while it gets no rows."""

    def __init__(self) -> None:
        self._measured: deque[float] = deque(maxlen=_MEASURED_STEPS)
        self._sudden: float | None = None
        """The speed of a first step, or of a very slow one. It holds until the next step shows whether it lasts."""
        self.is_only_tried = False
        self._rests, self._wait = False, _FIRST_WAIT
        self._asks_at: float | None = None

    @property
    def speed(self) -> float:
        """The node's rows per second, or 0 until something is measured."""
        return self._sudden or (median_high(self._measured) if self._measured else 0.0)

    @property
    def is_sure(self) -> bool:
        return self._sudden is None and bool(self._measured)

    def note_trial(self, speed: float) -> None:
        self._measured.append(speed)
        self.is_only_tried, self._wait = True, _LONGEST_WAIT

    def note_step(self, rows: int, seconds: float) -> None:
        speed, sudden, self._sudden = rows / max(seconds, 1e-9), self._sudden, None
        if self.is_only_tried and self.speed > _SUDDEN_TIMES * speed:  # however short: a whole share would follow
            self._measured.clear()
        self.is_only_tried = False
        if sudden is not None:
            if speed < _SUDDEN_TIMES * sudden:  # it was no hiccup
                self._measured.clear()
        elif self._rests:
            self._measured.clear()
        elif not self._measured or seconds > _SUDDEN_TIMES * rows / self.speed + _SUDDEN_SECONDS:
            self._sudden = speed
            return
        self._measured.append(speed)

    def note_work(self) -> None:
        """Note that the node's speed has earned it a share of the rows."""
        self._rests, self._asks_at = False, None
        if len(self._measured) == _MEASURED_STEPS:
            self._wait = _FIRST_WAIT

    def note_rest(self, cost_seconds: float) -> None:
        """Note that the node gets no rows, since one would make a step longer by `cost_seconds`."""
        self._rests = True
        if self._asks_at is None and self._sudden is None:
            self._asks_at = time.monotonic() + self._wait * cost_seconds

    def asks_for_row(self) -> bool:
        """Whether its next report is to ask for one, however slow the node seems."""
        if self._asks_at is None or time.monotonic() < self._asks_at:
            return self._sudden is not None
        self._asks_at, self._wait = None, min(self._wait * _FIRST_WAIT, _LONGEST_WAIT)
        return True
