"""Measures a path by the traffic that it carries anyway, and says how much may be on its way."""

from typing import Any

from .streams import WINDOW_BYTES, Chunk

_LEAST_SECONDS, _LEAST_ROUND_TRIPS = 0.1, 4
# The window holds what the path carries in this time. More would only wait, and hold up small messages or the relay.
_QUEUE_SECONDS = 2.0
_FIRST_WINDOW_BYTES, _LEAST_WINDOW_BYTES = 1 << 18, 1 << 15


class Meter:
    def __init__(self, is_direct: bool) -> None:
        self.is_direct = is_direct
        self.round_trip_seconds: float | None = None
        """The shortest that was seen."""
        self.bytes_per_second: float | None = None
        """From the last stretch in which there was always more to send."""
        self.window_bytes = _FIRST_WINDOW_BYTES
        self.delivered_bytes = 0
        self._stretch: tuple[float, int] | None = None

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip_seconds = min(seconds, self.round_trip_seconds or seconds)

    def note_delivered(self, chunk: Chunk, now: float, has_more: bool) -> None:
        """That chunk has been acknowledged, with all before it."""
        self.delivered_bytes, age, trip = chunk.end, max(now - chunk.sent_at, 1e-6), self.round_trip_seconds or 0.0
        seconds = _QUEUE_SECONDS + 2 * trip
        # A chunk that came quickly may have had little before it, so it shows only what the path carries at least.
        least = _LEAST_WINDOW_BYTES if age > seconds else self.window_bytes
        self.window_bytes = min(max(int(chunk.bytes_on_way * seconds / age), least), WINDOW_BYTES)
        # A stretch starts at an acknowledgement, so the time in which the path fills does not count.
        if self._stretch is not None and has_more:
            since, before = self._stretch
            if now - since < max(_LEAST_SECONDS, _LEAST_ROUND_TRIPS * trip, age):
                return
            self.bytes_per_second = (chunk.end - before) / (now - since)
        self._stretch = (now, chunk.end) if has_more else None

    def describe(self) -> dict[str, Any]:
        known = {"round_trip_seconds": self.round_trip_seconds, "bytes_per_second": self.bytes_per_second}
        return {"direct": self.is_direct} | {name: own for name, own in known.items() if own is not None}
