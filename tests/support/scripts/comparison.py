"""What a layout's processes must share with the stock Trainer, and with each other.

A layout adds the same numbers in another order, so results differ by rounding. A weight's error is measured against
how far that tensor has moved, since a step is small beside the weight, and a wrong step must not hide behind it.

- In fp32 a sum is good to about 1e-7 of its terms, which a few steps through two layers can magnify a hundredfold.
  We allow 2e-4. One row lost or doubled in a batch of twelve changes a step by about a tenth.
- Under bf16 each process rounds its own rows' gradient to 8 bits, which is 4e-3, and the next steps round the slightly
  different weights to other neighbours. We allow 5e-2.

A logged or read value is measured against the largest that it is in the run: where one row's error happens to be near
zero, so are its loss and gradient, but not their rounding errors.
"""

from collections import Counter
from typing import NamedTuple

import torch

TOLERANCE, BF16_TOLERANCE = 2e-4, 5e-2
# Each step rounds a weight itself, however little it moves.
WEIGHT_ROUNDING = 1e-6
# A gradient that cancels to nothing, as that of a key's bias does, keeps the rounding errors of its terms. So a tensor
# counts as having moved at least this share of what the model's weights have on average.
LEAST_MOVEMENT = 0.2
# Times, and the operations, which count padding and so depend on which rows share a batch.
UNCOMPARED = ("_runtime", "_per_second", "_preparation_time", "total_flos")


class Difference(NamedTuple):
    kind: str
    """The same words for every failure of one cause, as far as that can be told."""
    detail: str


def differences(stock, ranks, replicas):
    """`stock` and each of `ranks` have an outcome for each call of `train`."""
    if any(len(each) != len(stock) for each in ranks):
        yield Difference("checkpoints", "only one of the Trainers has saved a checkpoint to resume from")
        return
    for is_resumed, (expected, *found) in enumerate(zip(stock, *ranks, strict=True)):
        tolerance = BF16_TOLERANCE if expected.coarse else TOLERANCE
        # A replica logs the norm of its own gradient. After a resume, our mean loss covers the whole run.
        ignored = UNCOMPARED + ("grad_norm",) * (replicas > 1) + ("train_loss",) * is_resumed
        results = [*_rows(expected, found), *_replicas(found), *_weights(expected, found[0], tolerance)]
        for rank, own in enumerate(found):
            results += [*_notes(expected, own, rank, tolerance), *_logs(expected, own, rank, tolerance, ignored)]
        yield from (Difference("resumed " * is_resumed + kind, detail) for kind, detail in results)


def has_trained(outcome):
    """A run that diverged, or whose weights stayed put, would show nothing."""
    finite = all(each.isfinite().all() and each.abs().max() < 1e3 for each in outcome.last.values())
    return finite and any(not torch.equal(each, outcome.first[name]) for name, each in outcome.last.items())


def _rows(expected, found):
    together = sum((each.rows for each in found), Counter())
    if together != expected.rows:
        extra, missing = (
            dict(Counter(step for step, _ in rows.elements()))
            for rows in (together - expected.rows, expected.rows - together)
        )
        yield "rows", f"by step, the rows too many are {extra}, and those missing {missing}"


def _replicas(found):
    for rank, own in enumerate(found):
        if unequal := [name for name, each in own.last.items() if not torch.equal(each, found[0].last[name])]:
            yield "unequal replicas", f"rank {rank} differs from rank 0 in {unequal[:3]}"


def _weights(expected, own, tolerance):
    if own.last.keys() != expected.last.keys():
        yield "names of weights", str(own.last.keys() ^ expected.last.keys())
        return
    movements = {name: _size(each - expected.first[name]) for name, each in expected.last.items()}
    moved = [each for each in movements.values() if each]
    least = LEAST_MOVEMENT * sum(moved) / max(len(moved), 1)
    for name, weight in expected.last.items():
        error = _size(own.last[name] - weight) if own.last[name].shape == weight.shape else torch.inf
        allowed = tolerance * max(movements[name], least) + WEIGHT_ROUNDING * _size(weight)
        if not error <= allowed:
            yield "weights", f"{name} is off by {error:.3g}, and has moved by {movements[name]:.3g}"


def _notes(expected, own, rank, tolerance):
    wanted = {name: each for name, each in expected.notes.items() if not (rank and name.startswith("main: "))}
    if own.notes.keys() != wanted.keys():
        yield "what is read", f"rank {rank} differs in {sorted(own.notes.keys() ^ wanted.keys())[:3]}"
        return
    for name, value in wanted.items():
        largest = max(
            _size(each.nan_to_num())
            for other, each in wanted.items()
            if other.split(" at ")[0] == name.split(" at ")[0]
        )
        if not _is_close(own.notes[name], value, tolerance * largest):
            shown = (each.flatten()[:4].tolist() for each in (own.notes[name], value))
            yield "read values", "rank {}, {}: {} in place of {}".format(rank, name, *shown)


def _logs(expected, own, rank, tolerance, ignored):
    if [each["step"] for each in own.logs] != [each["step"] for each in expected.logs]:
        yield "logged steps", f"rank {rank} logs at {[each['step'] for each in own.logs]}"
        return
    for found, wanted in zip(own.logs, expected.logs, strict=True):
        for name in (name for name in wanted if not name.endswith(ignored)):
            is_rounded = any(word in name for word in ("loss", "norm", "size"))
            largest = torch.tensor([float(each.get(name, 0)) for each in expected.logs]).nan_to_num().abs().max().item()
            if name not in found or not _is_close(found[name], wanted[name], is_rounded * tolerance * largest):
                yield f"logged {name}", f"rank {rank}, step {wanted['step']}: {found.get(name)} for {wanted[name]}"


def _size(values):
    """The root of the mean square."""
    values = torch.as_tensor(values, dtype=torch.float64)
    return values.square().mean().sqrt().item() if values.numel() else 0.0


def _is_close(found, wanted, allowed):
    found, wanted = torch.as_tensor(found, dtype=torch.float64), torch.as_tensor(wanted, dtype=torch.float64)
    if found.shape != wanted.shape or not torch.equal(found.isnan(), wanted.isnan()):
        return False
    return _size((found - wanted).nan_to_num()) <= allowed + 1e-9
