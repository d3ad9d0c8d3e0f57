"""Above `elastic/`, the plugin and the Trainer each ask once which kind of run they are in, and nothing else does."""

import re

import pytest
from processes import ROOT

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "hf_detonation"
ABOVE_ELASTIC = ["_upstream", "fsdp", "plugin", "trainer", "data"]
QUESTION = re.compile(
    r"isinstance\(.*\b(OpenRun|LaunchedRun)\b|open_run\.current|Seat\.taken|\.wanted\b|link\.is_fixed"
)


def test_the_kind_of_run_is_asked_in_one_place_for_the_plugin_and_one_for_the_trainer():
    """Elsewhere, give `Run` a method that both kinds answer, or put the code in a folder `open_runs/`."""
    asking = [
        path.relative_to(PACKAGE).as_posix()
        for folder in ABOVE_ELASTIC
        for path in sorted((PACKAGE / folder).rglob("*.py"))
        for line in path.read_text().splitlines()
        if QUESTION.search(line)
    ]
    assert asking == ["plugin/fsdp_plugin.py", "trainer/run_kinds.py"]
