"""A run's loss over its steps, in a bounded number of points, for `status --watch`."""

from collections.abc import Iterable, Sequence

_MOST_POINTS = 400


class LossCurve:
    def __init__(self) -> None:
        self._sums: dict[int, tuple[float, float]] = {}
        """By a stretch's number, its loss times its tokens, and its tokens."""
        self._steps_each, self._latest = 1, dict[str, int]()

    def note(self, name: str, losses: Iterable[Sequence[float]]) -> None:
        """A node tells of its last steps again and again, each as its number, its loss and its tokens."""
        for step, loss, tokens in losses:
            if step > self._latest.get(name, 0):
                self._latest[name] = int(step)
                self._add(int(step - 1) // self._steps_each, loss * tokens, tokens)
        while len(self._sums) > _MOST_POINTS:
            before, self._sums, self._steps_each = self._sums, {}, 2 * self._steps_each
            for stretch, sums in before.items():
                self._add(stretch // 2, *sums)

    def points(self) -> list[tuple[int, float]]:
        """The first step of each stretch, and its mean loss."""
        return [(n * self._steps_each + 1, total / tokens) for n, (total, tokens) in sorted(self._sums.items())]

    def _add(self, stretch: int, total: float, tokens: float) -> None:
        before = self._sums.get(stretch, (0.0, 0.0))
        self._sums[stretch] = before[0] + total, before[1] + tokens
