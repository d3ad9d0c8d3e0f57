"""How this node is doing, for `hf-detonation status` and the Trainer's loggers. Only an open run keeps these."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.channel import Channel
from ..distributed.waiting import WAITS

_RECENT_STEPS = 20
# So many steps' losses are reported, for `status` to compare the nodes by.
_COMPARED_STEPS = 50


class _Step(NamedTuple):
    seconds: float
    tokens: float
    loss: float | None


class Figures:
    """Sums up this node's losses, tokens and times, step by step. It does nothing until it is `wanted`."""

    def __init__(self) -> None:
        self.wanted = False
        self.saves_at_stop = False
        """Whether the script can be made to save a checkpoint, as a Trainer can."""
        self.training = 0
        """How many trainings the script has begun. Each counts its steps anew."""
        self.step = 0
        self.max_steps: int | None = None
        self.latest: dict[str, Any] = {}
        """Replaced whole after each step, so that another thread may read it."""
        self.resting: str | None = None
        """Why this node gets no rows, if it gets none."""
        self._losses: deque[tuple[int, float, float]] = deque(maxlen=_COMPARED_STEPS)
        """The latest steps, each as its number, its loss and its tokens."""
        self._recent: deque[_Step] = deque(maxlen=_RECENT_STEPS)
        self._seconds = self._data_seconds = self._wait_seconds = 0.0
        self._began: tuple[float, float] | None = None
        self._batch_tokens: Tensor | int = 0
        self._tokens: Tensor | int = 0
        self._loss: Tensor | None = None

    def begin(self, step: int, max_steps: int | None) -> None:
        self.step, self.max_steps, self._began = step, max_steps, (time.perf_counter(), WAITS.seconds)
        self._losses.clear()

    def note_data(self, seconds: float) -> None:
        self._data_seconds += seconds * (self._began is not None)

    def note_batch(self, batch: Any) -> None:
        """Note a batch. It counts once a backward pass follows, so that batches for evaluation do not."""
        if self.wanted:
            self._batch_tokens = tokens_in(batch)

    def note_loss(self, loss: Tensor) -> None:
        """Add a micro-batch's part of this process's loss."""
        if self.wanted:
            self._tokens, self._batch_tokens = self._tokens + self._batch_tokens, 0
            self._loss = loss.detach().float().sum() + (0 if self._loss is None else self._loss)

    def end_step(self, replica: Channel, share: float, bytes_sent: float) -> None:
        """Bring `latest` up to date after a step. Every process of the node must call this."""
        if not self.wanted:
            return
        own = [float(self._tokens), torch.nan if self._loss is None else float(self._loss)]
        everyone = replica.start_gather(torch.tensor(own, dtype=torch.float64, device="cpu")).wait()
        tokens, loss = everyone[:, 0].sum().item(), everyone[:, 1].mean()
        began, self._began = self._began, (time.perf_counter(), WAITS.seconds)
        self.step, self._tokens, self._loss = self.step + 1, 0, None
        if tokens and loss.isfinite():
            self._losses.append((self.step, loss.item(), tokens))
        if began is not None:  # nothing tells when a plain loop's first step began
            self._recent.append(_Step(self._began[0] - began[0], tokens, loss.item() if loss.isfinite() else None))
            self._seconds += self._recent[-1].seconds
            self._wait_seconds += self._began[1] - began[1]
        seconds = sum(each.seconds for each in self._recent)
        left = seconds / len(self._recent) * max(self.max_steps - self.step, 0) if seconds and self.max_steps else None
        self.latest = {
            "training": self.training,
            "step": self.step,
            "max_steps": self.max_steps,
            "loss": self._recent[-1].loss if self._recent else None,
            "losses": [each for each in self._losses if each[0] > self.step - _COMPARED_STEPS],
            "resting": self.resting,
            "saves_at_stop": self.saves_at_stop,
            "seconds_left": left,
            "share": share,
            "tokens_per_second": sum(each.tokens for each in self._recent) / seconds if seconds else 0.0,
            "data_seconds": self._data_seconds,
            "compute_seconds": max(self._seconds - self._data_seconds - self._wait_seconds, 0.0),
            "wait_seconds": self._wait_seconds,
            "bytes_sent": bytes_sent,
        }


FIGURES = Figures()


def tokens_in(batch: Any) -> Tensor | int:
    """Count a batch's tokens, without padding. Where there is no text, a row counts as one."""
    if isinstance(batch, Mapping):
        if isinstance(mask := batch.get("attention_mask"), Tensor) and mask.ndim == 2:
            return mask.count_nonzero()
        if isinstance(ids := batch.get("input_ids"), Tensor):
            return ids.numel()
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return next((len(each) for each in batch if isinstance(each, Tensor) and each.ndim), len(batch))
    return len(batch) if isinstance(batch, Tensor) and batch.ndim else 0
