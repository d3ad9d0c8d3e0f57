"""The state of every global random generator that a step draws from."""

import random
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def get_random_state(device: torch.device | None = None) -> RandomState:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device and device.type == "cuda" else {})


def set_random_state(state: RandomState, device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and device and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)


def has_moved(before: RandomState) -> bool:
    """Whether anything was drawn on the host since `before`."""
    now = get_random_state()
    same_numpy = np.array_equal(now["numpy"][1], before["numpy"][1]) and now["numpy"][2:] == before["numpy"][2:]
    return not (same_numpy and now["python"] == before["python"] and torch.equal(now["torch"], before["torch"]))
