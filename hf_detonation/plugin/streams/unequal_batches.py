"""A stream's last rows make batches of unequal size, and a process may have none. Every row must still count once."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from ..._upstream import accelerate_internals
from ..._upstream.patching import wrap_method


class Share(NamedTuple):
    """This process's part of a batch of all processes."""

    batch: Any = None
    rows: int = 1
    """With none, the batch is a stand-in: the processes of a node must run the model equally often."""
    everyone: tuple[int, ...] = ()
    """The `rows` of each process, once they are known."""
    sample: dict[str, str] | None = None
    """Digests that are equal on the processes that share a stream."""
    digest_sum: int = 0
    """Of its rows, where the script seems to have divided the stream."""

    @property
    def is_unequal(self) -> bool:
        return len(set(self.everyone)) > 1

    @property
    def weight(self) -> float:
        """Of this process's mean loss, in the mean over the processes."""
        return self.rows * len(self.everyone) / sum(self.everyone) if self.is_unequal else 1.0


USUAL = Share()


def least_rows(models: Iterable[nn.Module]) -> int:
    """BatchNorm cannot take a single row, which is then given twice."""
    return 1 + any(isinstance(each, nn.BatchNorm1d) for model in models for each in model.modules())


def gather_unequal(gather: Callable[[Any], Any], data: Any) -> Any:
    """Accelerate's `gather` needs tensors of one length."""

    def of_one(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor)
        lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = torch.cat([tensor, tensor.new_zeros(max(*lengths, 1) - len(tensor), *tensor.shape[1:])])
        return torch.cat(
            [own[:length] for own, length in zip(gather(padded).split(len(padded)), lengths, strict=False)]
        )

    return recursively_apply(of_one, data, error_on_other_type=True)


def gather_real_rows(
    gather_for_metrics: Callable[..., Any], rows: int, input_data: Any, *args: Any, **kwargs: Any
) -> Any:
    """A list that holds no tensors counts as rows, as it does for Accelerate."""
    tensors = list[Tensor]()
    recursively_apply(tensors.append, input_data)
    if isinstance(input_data, list) and (not tensors or any(args) or kwargs.get("use_gather_object")):
        return gather_for_metrics(input_data[:rows], *args, **kwargs)
    return gather_for_metrics(
        recursively_apply(lambda each: torch.atleast_1d(each)[:rows], input_data), *args, **kwargs
    )


class Draws:
    """The batches that a plain loop has drawn from one loader. It may draw those of a step before it runs any."""

    def __init__(self, loop: "UnequalBatches") -> None:
        self.loop, self._waiting = loop, deque[Share](maxlen=1 << 12)
        self.latest = self._present = USUAL
        self._has_run = self._trains = False

    def note(self, share: Share = USUAL) -> None:
        if self._has_run:
            self._waiting.clear()
        self._waiting.append(share)
        self._has_run, self.latest, self.loop.draws = False, share, self

    def begin_pass(self) -> None:
        """A pass that has not trained leaves its batches behind."""
        if not self._trains:
            self._waiting.clear()

    def next_to_run(self, is_amid_pass: bool) -> Share:
        """A backward pass after the loader's pass has ended may belong to other data."""
        self._trains |= is_amid_pass
        if self._waiting and self._trains:
            self._present = self._waiting.popleft()
        elif not is_amid_pass:
            self._present = USUAL
        self._has_run = True
        return self._present


class UnequalBatches:
    """Weights a plain loop's backward passes by their rows, and lets it gather tensors of unequal length."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._is_installed = accelerator, False
        self.draws = Draws(self)
        """Of the loader that has given the latest batch."""

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            wrap_method(self._accelerator, "backward", self._backward)
            wrap_method(self._accelerator, "gather", self._gather)
            wrap_method(self._accelerator, "gather_for_metrics", self._gather_for_metrics)

    def models(self) -> list[nn.Module]:
        return accelerate_internals.prepared(self._accelerator).models

    def _backward(self, original: Callable[..., None], loss: Tensor, **options: Any) -> None:
        share = self.draws.next_to_run(self._accelerator.gradient_state.in_dataloader)
        original(loss * share.weight if share.is_unequal else loss, **options)

    def _gather(self, original: Callable[[Any], Any], tensor: Any) -> Any:
        """Also after the pass, since a loop may gather all its results only then."""
        return gather_unequal(original, tensor) if self.draws.latest.is_unequal else original(tensor)

    def _gather_for_metrics(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.draws.latest.is_unequal and self._accelerator.gradient_state.in_dataloader:
            original = partial(gather_real_rows, original, self.draws.latest.rows)
        return original(*args, **kwargs)
