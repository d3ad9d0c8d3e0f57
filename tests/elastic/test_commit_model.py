"""spin explores every order of events in a model of the commit protocol."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs spin and a C compiler")


def check(folder, *defines):
    model, options = shutil.copy(Path(__file__).with_name("commit.pml"), folder), {"cwd": folder, "text": True}
    subprocess.run(["spin", *(f"-D{each}" for each in defines), "-a", model], check=True, **options)
    subprocess.run(["cc", "-O1", "-DSAFETY", "-w", "-o", "pan", "pan.c"], check=True, **options)
    return subprocess.check_output(["./pan", "-m1000000"], **options)


def test_all_nodes_commit_the_same_and_none_hangs(tmp_path):
    said = check(tmp_path)
    assert "errors: 0" in said and "Search not completed" not in said and "too small" not in said, said
    assert int(re.search(r"(\d+) states, stored", said)[1]) > 10_000


@pytest.mark.parametrize("rule", ["NO_CONFIRMATIONS", "NO_FREEZE", "NO_KEEPING"])
def test_without_any_one_rule_the_replicas_split(tmp_path, rule):
    assert "assertion violated ((result" in check(tmp_path, rule)
