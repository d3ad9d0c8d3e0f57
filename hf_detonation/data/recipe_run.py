"""How a recipe ends: with its model and its figures, or with a message."""

import json
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

_COSTS = ("_runtime", "_per_second", "_preparation_time", "_bytes_sent")


def train_and_report(trainer: Any) -> dict[str, Any]:
    """Evaluate, train, evaluate again and save. The figures are printed, and written to `all_results.json`."""
    args = trainer.args
    args.eval_on_start = True  # that logs the figures, so checkpoints carry them through a resume
    results = trainer.train().metrics
    at_start = (entry for entry in trainer.state.log_history if entry["step"] == 0 and "eval_loss" in entry)
    before: dict[str, Any] = next(at_start, {})
    after = trainer.evaluate()
    trainer.save_model()
    names = [name for name in after if name in before and name.startswith("eval_") and not name.endswith(_COSTS)]
    results |= after | {f"{name}_before": before[name] for name in names}
    if args.should_save:
        Path(args.output_dir, "all_results.json").write_text(json.dumps(results, indent=4, sort_keys=True) + "\n")
        lines = [f"{name.removeprefix('eval_'):<20}{before[name]:>12.4f}{after[name]:>12.4f}" for name in names]
        print(
            f"\n{'before':>32}{'after':>12}", *lines, f"The model and the figures are in {args.output_dir}.", sep="\n"
        )
    return results


def run_recipe(main: Callable[[], object]) -> None:
    """Call `main`. A mistake that it or this package finds ends in the message alone, other errors in a traceback."""
    try:
        main()
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        mistake = isinstance(error, ValueError) and module.partition(".")[0] in ("hf_detonation", main.__module__)
        if mistake:
            error.__traceback__, error.__cause__, error.__suppress_context__ = None, None, True
        ErrorHandler().record_exception(error)  # the launcher then ends its own output with it
        if mistake:
            raise SystemExit(f"Error: {error}") from None
        raise
    dist.destroy_process_group()
