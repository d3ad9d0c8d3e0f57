"""The Dockerfile and the SkyPilot task give commands that our parser takes, and bring the files that a build needs."""

import json
import re
import shlex
import subprocess
import tomllib

import pytest
import yaml
from processes import ROOT

from hf_detonation.cli import coordinate, launch, main

pytestmark = pytest.mark.quick
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
TASK = yaml.safe_load((ROOT / "deploy/skypilot.yaml").read_text())


@pytest.fixture
def parse(monkeypatch):
    """Parses a command, and does not run it."""
    parsed = []
    for command in (coordinate, launch):
        monkeypatch.setattr(command, "run", parsed.append)
    return lambda words: main(words) or parsed.pop()


def test_the_images_commands_parse(parse):
    assert json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])[-1] == "hf-detonation"
    lines = re.findall(r"docker run .* hf-detonation (.*)", DOCKERFILE.replace("\\\n#", ""))
    coordinator, node = (parse(shlex.split(line)) for line in lines)
    assert (coordinator.bind, node.join, node.script) == ("0.0.0.0:29510", "HOST:29510", "train.py")


def test_the_tasks_command_parses_as_a_shell_expands_it(parse):
    values = {"COORDINATOR": "HOST:29510", "SCRIPT": "train.py --topk 8", "START_NODES": "3"}
    assert values.keys() == TASK["envs"].keys() and TASK["secrets"] == {"HF_DETONATION_KEY": None}
    (line,) = re.findall(r"^hf-detonation (.*)", TASK["run"], re.MULTILINE)
    node = parse(subprocess.check_output(["/bin/sh", "-uc", f"echo {line}"], env=values, text=True, timeout=30).split())
    assert (node.join, node.start_nodes, node.script, node.script_flags) == (
        "HOST:29510",
        3,
        "train.py",
        ["--topk", "8"],
    )


def test_both_bring_what_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {"hf_detonation", "pyproject.toml", "constraints.txt", project["readme"], *project["license-files"]}
    in_image = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for brought in (in_image, TASK["file_mounts"].values()):
        assert needed <= set(brought) and all((ROOT / name).exists() for name in brought)
