"""A file on its way from another node to this one's disk."""

import hashlib
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .source import PART_BYTES

_LEAST_PARTS, _MOST_PARTS = 2, 64
_QUEUE_SECONDS = 0.02


class Download:
    """It keeps just enough parts on the way to fill the link. More would make the run's payloads queue behind them."""

    def __init__(self, offer: Mapping[str, Any], path: Path) -> None:
        self.offer, self.path, self.size = offer, path, int(offer["bytes"])
        path.write_bytes(b"")
        self.received, self.began = 0, time.monotonic()
        self._asked: deque[float] = deque()
        self._window, self._quickest, self._digest = _LEAST_PARTS, float("inf"), hashlib.sha256()

    @property
    def bytes_per_second(self) -> float:
        return max(self.received, 1) / max(time.monotonic() - self.began, 1e-3)

    def to_ask_for(self) -> range:
        """Offsets."""
        first = self.received + len(self._asked) * PART_BYTES
        offsets = range(first, min(self.received + self._window * PART_BYTES, self.size), PART_BYTES)
        self._asked.extend(time.monotonic() for _ in offsets)
        return offsets

    def take(self, header: Mapping[str, Any], part: np.ndarray) -> bool:
        """Whether the file is whole. Raises `ValueError` if this is not what was asked for."""
        if (header["offset"], len(part)) != (self.received, min(PART_BYTES, self.size - self.received)):
            raise ValueError("a part of the snapshot is out of place")
        took = time.monotonic() - self._asked.popleft() - float(header["held"])
        self._quickest = min(self._quickest, took)
        growth = 1 if took < 1.5 * self._quickest + _QUEUE_SECONDS else -1
        self._window = min(max(self._window + growth, _LEAST_PARTS), _MOST_PARTS)
        with self.path.open("ab") as file:
            file.write(part.data)
        self._digest.update(part.data)
        self.received += len(part)
        if self.received == self.size and self.offer.get("sha256") not in (None, self._digest.hexdigest()):
            raise ValueError("the snapshot does not match its hash")
        return self.received == self.size
