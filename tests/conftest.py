import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch

# Two cores run up to six processes, and forked workers must not inherit a thread pool.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
# For the scripts that tests launch.
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (Path(__file__).parent / "support", Path(__file__).parents[1])))
with suppress(AttributeError, OSError):  # fewer switches between them, where Linux allows it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--replicator", help="module:name of a Replicator class or instance, for the contract tests")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
