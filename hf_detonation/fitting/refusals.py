"""What is certain not to fit a node. Where there is doubt, the node tries."""

from collections.abc import Sequence

from ..config.memory_choices import MemoryChoice
from .choosing import Options, fit_of, least_need
from .needs import Activations, Job, Need
from .rooms import Rooms
from .state_sizes import NO_SIZES

# A GPU is taken to hold at least this share of the activations that the twin has measured.
_CERTAIN_SHARE = 2 / 3


def least_needs(jobs: Sequence[Job], rooms: Rooms, options: Options, will_train: bool) -> dict[MemoryChoice, Need]:
    """Give those of the weights and the state. If none fits, a model that may never train needs its weights alone."""
    needs = {each: least_need(jobs, each) for each in options.choices}
    if will_train or min(map(rooms.most.fullness, needs.values())) <= 1:
        return needs
    weights = [job._replace(sizes=NO_SIZES._replace(weight_bytes=job.sizes.weight_bytes)) for job in jobs]
    return {each: least_need(weights, each) for each in options.choices}


def batch_is_too_large(jobs: Sequence[Job], rooms: Rooms, options: Options, rows: int) -> bool:
    """Whether a micro-batch of so many `rows`, which the model gets whole, cannot fit in any way."""
    if not all(job.activations for job in jobs if job.model.trained):
        return False
    # Rows that are joined into one may be far shorter than the longest ones, which were measured.
    share = _CERTAIN_SHARE / (rows if jobs[0].passes.tokens == jobs[0].passes.row_tokens else 1)

    def least(job: Job) -> Job:
        shares = {way: Activations(*(share * each for each in own)) for way, own in job.activations.items()}
        return job._replace(activations=shares)

    return not fit_of(list(map(least, jobs)), rooms.most, options).fits
