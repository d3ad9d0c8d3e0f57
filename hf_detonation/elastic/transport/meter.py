"""Measures a path by the traffic that it carries anyway."""

from typing import Any

_LEAST_SECONDS, _LEAST_ROUND_TRIPS = 0.1, 4


class Meter:
    def __init__(self, is_direct: bool) -> None:
        self.is_direct = is_direct
        self.round_trip_seconds: float | None = None
        """The shortest that was seen."""
        self.bytes_per_second: float | None = None
        """From the last stretch in which there was always more to send."""
        self._since: float | None = None
        self._bytes = 0

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip_seconds = min(seconds, self.round_trip_seconds or seconds)

    def note_delivered(self, nbytes: int, now: float, has_more: bool) -> None:
        """A stretch starts at an acknowledgement, so the time in which the path fills does not count."""
        self._bytes += nbytes
        least = max(_LEAST_SECONDS, _LEAST_ROUND_TRIPS * (self.round_trip_seconds or 0.0))
        if self._since is not None and now - self._since >= least and has_more:
            self.bytes_per_second, self._since = self._bytes / (now - self._since), None
        if self._since is None or not has_more:
            self._since, self._bytes = now if has_more else None, 0

    def describe(self) -> dict[str, Any]:
        known = {"round_trip_seconds": self.round_trip_seconds, "bytes_per_second": self.bytes_per_second}
        return {"direct": self.is_direct} | {name: own for name, own in known.items() if own is not None}
