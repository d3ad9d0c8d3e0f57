"""The demo, installed as users install it, and run outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import ROOT, succeed

from hf_detonation.cli import main
from hf_detonation.compression.kernels.cpu.compiled import load_steps

STARTUP = ROOT / "tests/support/startup"
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target"]


def files_of(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")} | {
        "typed": (package / "py.typed").exists()
    }


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "hf_detonation", folder / "hf_detonation", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def lend_compiled_kernels(site):
    """The sources are the same, so the code would be. test_kernels.py tests a start with an empty cache."""
    cache = Path(load_steps().descend.stats.cache_path)
    target = site / "hf_detonation/compression/kernels/cpu/__pycache__"
    shutil.copytree(cache, target, ignore=shutil.ignore_patterns("*.pyc"))


def test_the_demo_runs_from_a_wheel(tmp_path, source):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    succeed([sys.executable, "-m", "build", "--outdir", tmp_path, source])
    succeed([*PIP_INSTALL, site, *tmp_path.glob("*.whl")])
    assert files_of(site / "hf_detonation") == files_of(ROOT / "hf_detonation")
    elsewhere.mkdir()
    lend_compiled_kernels(site)
    command = [site / "bin" / "hf-detonation", "demo", "--steps", 24]
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{STARTUP}", "NUMBA_DEBUG_CACHE": "1"}
    (output,) = succeed(command, cwd=elsewhere, env=environment)

    def row(name):
        return re.search(rf"^{name}\s+(\S+)\s+(\S+)$", output.replace(",", ""), re.MULTILINE).groups()

    for before, after in zip(row("Held-out loss at the start"), row("Held-out loss at the end"), strict=True):
        assert float(after) < float(before) - 1
    ours, dense = map(int, row("Bytes per step"))
    assert dense > 70 * ours > 0
    assert row("Replicas identical") == ("yes", "yes")
    assert "At 100 Mbit/s (computed)" in output
    assert (elsewhere / "demo.png").read_bytes().startswith(b"\x89PNG")
    used = re.findall(r"data (?:loaded from|saved to) '(.*?)'", output)
    assert used and all(Path(path).is_relative_to(site) for path in used), "the workers did not run the installed copy"


def test_a_git_url_installs_the_same_package(tmp_path, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    shutil.copy(ROOT / ".gitignore", source)
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        succeed([*git, *step])
    succeed([*PIP_INSTALL, tmp_path / "site", f"git+{source.as_uri()}"])
    assert files_of(tmp_path / "site" / "hf_detonation") == files_of(ROOT / "hf_detonation")
    assert (tmp_path / "site" / "bin" / "hf-detonation").exists()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "message"), [(["--steps", "0"], "at least 1"), (["--plot", "no/such/a.png"], "cannot be written")]
)
def test_wrong_flags_are_refused_before_training(capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["demo", *flags])
    assert message in capsys.readouterr().err
