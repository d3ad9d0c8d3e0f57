"""The script that `commands.py` launches. It trains until the step that the file `last step` comes to name."""

import json
import os
import re
import time
from hashlib import sha256
from pathlib import Path

import torch

from hf_detonation import FlexDeMo

WIDTH, LAST_STEP = 70, Path("../last step")


def loss_of(model):
    inputs = torch.randn(64, WIDTH)
    return (model(inputs) - inputs).square().mean()


def main():
    assert os.getuid() and not int(re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH))
    optimizer, first = FlexDeMo(model, lr=3e-3), loss_of(model).item()
    with open("steps", "w", buffering=1) as steps:
        while not (LAST_STEP.exists() and optimizer.steps() >= int(LAST_STEP.read_text())):
            loss_of(model).backward()
            optimizer.step(), optimizer.zero_grad()
            print(optimizer.steps(), file=steps)
            time.sleep(0.02)
    optimizer.finish()
    weights = sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()
    Path("result").write_text(json.dumps({"weights": weights, "has_learned": loss_of(model).item() < first / 2}))


if __name__ == "__main__":
    main()
