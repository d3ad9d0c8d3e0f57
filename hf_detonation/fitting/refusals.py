"""What is certain not to fit a node. Where there is doubt, the node tries."""

from collections.abc import Sequence

from ..config.memory_choices import MemoryChoice
from . import wording
from .choosing import Fit, Options, fit_of, least_need
from .needs import Activations, Job
from .rooms import Rooms
from .state_sizes import NO_SIZES

# A GPU is taken to hold at least this share of the activations that the twin has measured.
_CERTAIN_SHARE = 2 / 3


def possible(
    jobs: Sequence[Job], rooms: Rooms, choices: Sequence[MemoryChoice], will_train: bool
) -> list[MemoryChoice]:
    """Give the choices under which the weights and the state fit, or the weights alone if those may never train."""

    def among(jobs: Sequence[Job]) -> list[MemoryChoice]:
        return [each for each in choices if rooms.most.fullness(least_need(jobs, each)) <= 1]

    if (found := among(jobs)) or will_train:
        return found
    return among([job._replace(sizes=NO_SIZES._replace(weight_bytes=job.sizes.weight_bytes)) for job in jobs])


def batch_refusal(jobs: Sequence[Job], rooms: Rooms, options: Options, closest: Fit, rows: int) -> str | None:
    """Give the reason if a micro-batch of so many `rows`, which the model gets whole, cannot fit in any way."""
    if closest.fits or not all(job.activations for job in jobs if job.model.trained):
        return None
    passes = jobs[0].passes
    # Rows that are joined into one may be far shorter than the longest ones, which were measured.
    share = _CERTAIN_SHARE / (rows if passes.tokens == passes.row_tokens else 1)
    certain = [
        job._replace(
            activations={way: Activations(*(share * each for each in own)) for way, own in job.activations.items()}
        )
        for job in jobs
    ]
    return None if fit_of(certain, rooms.most, options).fits else wording.batch_refusal(closest, passes, rows, rooms)
