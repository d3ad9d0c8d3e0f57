import gc
import os
import re
import runpy
import signal
from pathlib import Path

import pytest
from scheduling import keep_gloo_from_spinning

SUPPORT = Path(__file__).parent / "support"
# Started late, these long files would leave a core idle at the end.
FIRST = {"hiding_the_link", "kernels", "notebooks", "recipes", "stopping_and_starting", "trainer", "triton", "turnover"}
FIRST |= {"traffic", "whole_run"}
# The files of these folders are short, so the jobs end together.
LAST = {"_upstream", "compression", "config", "data", "readers", "replicators"}
# Folders and files in which every test counts as marked `quick`.
ALL_QUICK = {"_upstream", "config", "data", "test_coordinator.py", "test_launcher.py", "test_layers.py"}

# Two cores run up to six processes, and forked workers must not inherit a thread pool.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["XDG_STATE_HOME"] = os.devnull  # so that no key is read that a coordinator has kept, and none is kept
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
# Inductor would start a pool of interpreters, and one more to try each instruction set that the processor reports.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# For the scripts that tests launch. What is there stays: a machine with no network may have its packages there.
inherited = [Path(each).resolve() for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
paths = dict.fromkeys((SUPPORT / "startup", SUPPORT, SUPPORT.parents[1], *inherited))
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
runpy.run_path(str(SUPPORT / "startup/sitecustomize.py"))
# Under `nohup` or in the background these are ignored, which the commands under test must not inherit.
for ignored in (each for each in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(each) == signal.SIG_IGN):
    signal.signal(ignored, lambda *_: None)
keep_gloo_from_spinning()


def pytest_addoption(parser):
    parser.addoption("--replicator", help="module:name of a Replicator class or instance, for the contract tests")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` does not import the files without such a test, so it needs none of their packages."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Under `-m gpu`, a file that lacks a package is skipped, and so does not keep the others from running."""
    report = yield
    missing = report.failed and re.search(r"No module named '(?!hf_detonation)([\w.]+)'", str(report.longrepr))
    if missing and collector.config.option.markexpr == "gpu":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"{missing[1]} is not installed")
    return report


def pytest_itemcollected(item):
    if not ALL_QUICK.isdisjoint(Path(item.location[0]).parts):
        item.add_marker(pytest.mark.quick)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    import torch  # not at the top, since xdist's controller has no use for it

    files = {item.path for item in items}
    places = {file: _place_of(file, files) for file in files}
    items.sort(key=lambda item: places[item.path])
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def _place_of(file, files):
    """Each folder is spread over the whole run. Some mostly wait, and the cores are busy only if others compute."""
    folder = sorted(each for each in files if each.parent == file.parent)
    position = (folder.index(file) + 0.5) / len(folder)
    return file.stem.removeprefix("test_") not in FIRST, file.parent.name in LAST, position, file


def pytest_collection_finish():
    gc.freeze()
    gc.callbacks.clear()  # sitecustomize.py's would hide a test's own objects from the collector


@pytest.fixture(scope="module")
def reused_workers():
    """For a file whose tests need no new process, and start no process group themselves."""
    from processes import reusing_workers

    with reusing_workers():
        yield
