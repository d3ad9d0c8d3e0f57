"""Tries the paths from one node to others, on pairs of their own, before any script runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from .pairs import Pairs
from .streams import CHUNK_BYTES, WINDOW_BYTES
from .traffic import Traffic

SECONDS = 14.0
"""The longest that a test takes."""
# A relayed pair waits this long for a direct path, which may only have been slower to connect.
_DIRECT_SECONDS = 1.0
# The connections need about so many round trips to open and to reach their full rate.
_ROUND_TRIPS, _LONGEST_SECONDS = 22, 3.0
_POLL_SECONDS, _ASKING_SECONDS, _ANSWERING_SECONDS = 0.01, 0.5, 20.0
_FILLER = memoryview(bytes(CHUNK_BYTES))


async def measure(
    pairs: Pairs, launches: list[str], ask_to_answer: Callable[[str], Awaitable[None]], seconds: float
) -> dict[str, dict[str, Any]]:
    """Sends to all at once, as a step does. Those to which no path is found are left out."""
    connecting_until = time.monotonic() + seconds - _DIRECT_SECONDS - _LONGEST_SECONDS

    async def measure_one(launch: str) -> dict[str, Any] | None:
        pair = pairs.open(f"{pairs.launch}.test", f"{launch}.answer", lambda *_: None, lambda: None)
        try:
            while not pair.has_connected:
                if time.monotonic() > connecting_until:
                    return None
                await ask_to_answer(launch)
                await _until(lambda: pair.has_connected, _ASKING_SECONDS)
            return await _fill(pair.traffic)
        finally:
            pairs.close(pair)

    found = await asyncio.gather(*map(measure_one, launches))
    return {launch: path for launch, path in zip(launches, found, strict=True) if path is not None}


async def _fill(traffic: Traffic) -> dict[str, Any]:
    await _until(lambda: traffic.meter.is_direct and bool(traffic.meter.round_trip_seconds), _DIRECT_SECONDS)
    enough = time.monotonic() + _ROUND_TRIPS * (traffic.meter.round_trip_seconds or 0.0)

    def fill_or_end() -> bool:
        while traffic.outboxes[True].backlog_bytes < WINDOW_BYTES:
            traffic.send(_FILLER, large=True)
        return traffic.meter.bytes_per_second is not None and time.monotonic() > enough

    await _until(fill_or_end, _LONGEST_SECONDS)
    if traffic.meter.bytes_per_second is None:  # the path is too slow for a whole stretch
        traffic.meter.bytes_per_second = traffic.meter.delivered_bytes / _LONGEST_SECONDS
    return traffic.meter.describe()


def answer(pairs: Pairs, tester: str) -> None:
    """Takes what the `launch` of that id sends, and drops it."""
    if not pairs.has(*(ids := (f"{pairs.launch}.answer", f"{tester}.test"))):
        pair = pairs.open(*ids, lambda *_: None, lambda: pairs.close(pair))
        asyncio.get_running_loop().call_later(_ANSWERING_SECONDS, pairs.close, pair)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
