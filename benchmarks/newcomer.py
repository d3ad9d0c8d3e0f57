"""Follows the README's lines outside the clone: an unchanged `trl sft` behind NAT loses a node, gains one, is stopped,
goes on, and is fetched. One node has installed a wheel, and another a git URL. It takes what is committed."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import yaml
from cluster import wait_until
from internet import NAT, PUBLIC, Internet
from processes import ROOT
from tools import QUIET, held_out_loss, write_inputs
from transformers import AutoModelForCausalLM
from transport.commands import Command

LINES = {
    own[0]: own
    for line in re.findall(r"^hf-detonation ([^#\n]*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    if (own := shlex.split(line))
}
CONFIG = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "max_steps": 10**5, "bf16": False}
CONFIG |= {"use_cpu": True, "learning_rate": 1e-3, "per_device_train_batch_size": 2, "save_steps": 500}


def install(folder):
    """Gives the Python of each environment."""
    git, same_torch = f"git+file://{ROOT}", f"torch=={torch.__version__.partition('+')[0]}"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, git], check=True)
        for name, source in {"wheel": next(folder.glob("*.whl")), "git": git}.items():
            subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
            subprocess.run([folder / name / "bin/pip", "install", "--quiet", same_torch, source, "trl"], check=True)
    return folder / "wheel/bin/python", folder / "git/bin/python"


class Trial(ExitStack):
    def __init__(self, pythons):
        super().__init__()
        self.folder, self._pythons, self._began = (
            Path(self.enter_context(TemporaryDirectory())),
            pythons,
            time.monotonic(),
        )
        *self._machines, self._host = self.enter_context(Internet([NAT, NAT, NAT, PUBLIC])).machines
        self._environment = QUIET | {"PYTHONPATH": "", "HOME": str(self.folder), "XDG_STATE_HOME": str(self.folder)}
        self._address = ""
        coordinator = self.start("coordinate")
        self._address = wait_until(lambda: coordinator.find(r"launch --join (\S+)"), "the lines to paste")[1][1]
        self._environment |= dict([coordinator.find(r"export (\w+)=(\w+)")[1].groups()])

    def start(self, name, *flags, machine=None, folder="laptop", python=0):
        words = [word.replace("HOST:29510", self._address) for word in LINES[name] if word != "--watch"]
        own = machine or self._host, [words[0], *flags, *words[1:]], self.folder / folder, self._environment
        return self.enter_context(Command(*own, self._pythons[python]))

    def run(self, name, *flags):
        command = self.start(name, *flags)
        assert command.process.wait(200) == 0, command.lines
        time.sleep(0.1)
        return "".join(line for _, line in command.lines)

    def launch(self, number):
        if not (folder := self.folder / f"node-{number}").exists():
            folder.mkdir()
            write_inputs("trl sft", folder)
            (folder / "sft.yaml").write_text(yaml.safe_dump(CONFIG))
        own = {"machine": self._machines[number % 3], "folder": folder.name, "python": number % 2}
        return self.start("launch", "--name", folder.name, **own)

    def wait_for(self, what, numbers, beyond):
        """Until just those nodes train, past that step."""

        def reached():
            time.sleep(2)
            status = json.loads(self.run("status", "--json"))
            training = [each["name"] for each in status["nodes"] if each["state"] == "training" and each["share"]]
            return (
                sorted(training) == [f"node-{each}" for each in numbers] and status["step"] > beyond and status["step"]
            )

        step = wait_until(reached, what, 400)
        print(f"After {time.monotonic() - self._began:.0f} s, at step {step}: {what}.", flush=True)
        return step


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--environments", type=Path, help="where to keep them (default: a temporary folder)")
    folder = parser.parse_args().environments
    if not os.environ.get("ISOLATED"):  # pip needs the network
        with TemporaryDirectory() as temporary:
            install(folder := folder or Path(temporary, "environments"))
            isolated = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--environments", folder]
            sys.exit(subprocess.run(isolated, env=os.environ | {"ISOLATED": "1"}).returncode)
    with Trial(install(folder)) as trial:
        nodes = {number: trial.launch(number) for number in range(3)}
        step = trial.wait_for("three nodes train", nodes, 50)
        nodes.pop(2).__exit__(None, None, None)
        step = trial.wait_for("one is lost", nodes, step + 20)
        assert "node-2: " in trial.run("logs")
        nodes[5] = trial.launch(5)
        trial.wait_for("a new one has joined", nodes, step + 20)
        print(stopped := trial.run("stop"), end="")
        assert [each.process.wait(60) for each in nodes.values()] == [143] * 3
        nodes = {number: trial.launch(number) for number in nodes}
        trial.wait_for("they go on", nodes, step := int(re.search(r"step (\d+)", stopped)[1]))
        print(trial.run("status"), trial.run("fetch"), sep="", end="")
        assert all((trial.folder / f"node-{number}/out/checkpoint-{step}").is_dir() for number in nodes)
        model, untrained = map(
            AutoModelForCausalLM.from_pretrained, (trial.folder / "laptop/my-model", trial.folder / "node-0/model")
        )
        before, after = (held_out_loss("trl sft", each, untrained) for each in (untrained, model))
        assert after < 0.8 * before
        print(f"The fetched model's held-out loss is {after:.2f}, from {before:.2f}.")


if __name__ == "__main__":
    main()
