"""The one place where a Trainer asks which kind of run it is in, and gets the parts that suit it."""

from typing import Any

from transformers import Trainer
from transformers.trainer_utils import has_length

from ..distributed import agreement
from ..distributed.run import current_run
from ..distributed.topology import Topology
from ..elastic.handover import is_main_process
from ..elastic.open_run import OpenRun
from ..plugin.data_samples import compare_launched_rows, compare_rows_of_nodes
from .evaluation.evaluation import Evaluation
from .launched_training import LaunchedTraining
from .open_runs.evaluation import OpenEvaluation
from .open_runs.main_process import MainProcess
from .open_runs.training import OpenTraining
from .training_run import TrainingRun


def run_kind_of(trainer: Trainer) -> "UnderLauncher":
    run = current_run()
    return InOpenRun(trainer, run) if isinstance(run, OpenRun) else UnderLauncher(trainer)


class UnderLauncher:
    """A Trainer's parts where the processes are fixed. Its methods stand in the order in which they are needed."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def adjust_arguments(self, topology: Topology) -> None:
        """Change the `TrainingArguments` that do not suit the run. Every process must call this."""

    def evaluation(self, topology: Topology) -> Evaluation:
        return Evaluation(self._trainer, topology)

    def is_main_process(self, by_rank: bool) -> bool:
        """Tell whether this process reports for the run. `by_rank` is Trainer's own answer."""
        return by_rank

    def follow_main_process(self, topology: Topology) -> None:
        """Have the callbacks follow when another process becomes the main one, which here none does."""

    def training(self, topology: Topology) -> TrainingRun:
        return LaunchedTraining(self._trainer, topology)

    def check_rows(self, topology: Topology, loader: Any) -> None:
        """Stop unless the nodes' copies of the training data agree. Every process must call this."""
        if topology.link.size > 1:  # the plainest difference first
            agreement.agree(topology.world, {"batches per epoch": len(loader) if has_length(loader) else None}, False)
        compare_launched_rows(topology, getattr(loader, "dataset", None), "training rows")


class InOpenRun(UnderLauncher):
    """A Trainer's parts where nodes come and go."""

    def __init__(self, trainer: Trainer, run: OpenRun) -> None:
        self._trainer, self._run = trainer, run

    def adjust_arguments(self, topology: Topology) -> None:
        args = self._trainer.args
        args.save_on_each_node = True  # no node is special
        least = topology.world.least(args.per_device_eval_batch_size)
        args.per_device_eval_batch_size = self._run.as_founded("the rows of a batch in evaluation", least)

    def evaluation(self, topology: Topology) -> Evaluation:
        return OpenEvaluation(self._trainer, topology)

    def is_main_process(self, by_rank: bool) -> bool:
        return is_main_process(self._run)

    def follow_main_process(self, topology: Topology) -> None:
        MainProcess(self._trainer, self._run, topology.link).install()

    def training(self, topology: Topology) -> TrainingRun:
        return OpenTraining(self._trainer, topology, self._run)

    def check_rows(self, topology: Topology, loader: Any) -> None:
        compare_rows_of_nodes(topology, getattr(loader, "dataset", None), "training rows")
