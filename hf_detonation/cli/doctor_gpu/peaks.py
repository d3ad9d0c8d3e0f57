"""Trains a Llama for a few steps under a choice of memory, and measures its peak beside the predicted one."""

import ctypes
import gc
import math
import multiprocessing
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil
import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

from ...compression.kernels import choose_kernel
from ...config.memory_choices import MEMORY_CHOICES
from ...fitting.activations import measured
from ...fitting.checkpointing import turn_on
from ...fitting.choosing import Fit
from ...fitting.needs import Job, Passes, peak_of
from ...fitting.payloads import Layout
from ...fitting.shapes import shapes_of
from ...fitting.state_sizes import sizes_under
from ...optimizer import FlexDeMo
from ...plugin import DetonationPlugin
from ..planning.memory import kept_bytes

# The width, the layers, the vocabulary and the tokens of a micro-batch. On a GPU these are 171M parameters.
_SIZES = {"cuda": (1024, 8, 32768, 2048), "cpu": (256, 10, 1024, 8)}
_WARM_UP = (64, 1, 64, 8)
# On a GPU, the third step of offload computes with the weights that the second has uploaded.
_STEPS, _MICRO_BATCHES = {"cuda": 3, "cpu": 2}, 2
_M_MMAP_THRESHOLD = -3


class Peak(NamedTuple):
    true_bytes: float
    predicted_bytes: float
    parameters: int
    first_loss: float
    last_loss: float


def peak_under(device: str, memory: str, weight_bits: int) -> Peak:
    """On a GPU it is the peak of that. On a CPU it is the process's, so each choice gets a process of its own."""
    if device == "cuda":
        return _measure(device, memory, weight_bits)
    choose_kernel(torch.device("cpu"))  # once for all forks
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")) as own:
        return own.submit(_measure, device, memory, weight_bits).result()


def _measure(device: str, memory: str, weight_bits: int) -> Peak:
    plugin = DetonationPlugin(memory=memory, weight_bits=weight_bits)
    accelerator = Accelerator(mixed_precision="bf16", cpu=device == "cpu", fsdp_plugin=plugin)
    _train(accelerator, _WARM_UP)  # which loads the kernels and their workspaces
    accelerator.free_memory()
    gc.collect()
    with (_watching_gpu if device == "cuda" else _watching_process)() as peak:
        shapes, losses = _train(accelerator, _SIZES[device])
    accelerator.free_memory()
    tokens, settings = _SIZES[device][-1], shapes.settings_for({"weight_bits": weight_bits})
    sizes = sizes_under(shapes, settings, Layout(1, 1, can_sum=True))
    job = measured(Job(shapes, sizes, 1, Passes(tokens, tokens, is_on_gpu=device == "cuda")), None, (True,))
    choice = MEMORY_CHOICES[memory]
    need = peak_of(job, choice, checkpointing=True)
    on_gpu = need.device + kept_bytes(job, Fit(choice, True, need, True), math.inf)  # any GPU has room for these
    return Peak(peak[0], on_gpu if device == "cuda" else sum(need), shapes.trained, losses[0], losses[-1])


def _train(accelerator: Accelerator, size: tuple[int, int, int, int]) -> tuple[Any, list[float]]:
    """Give the model's shapes, and the losses of its micro-batches, which are all the same row."""
    width, layers, vocabulary, tokens = size
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes))
    turn_on(model, ())
    shapes, row, losses = shapes_of(model), torch.randint(64, (1, tokens), device=accelerator.device), []
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=1e-3))
    for _ in range(_STEPS[accelerator.device.type]):
        for _ in range(_MICRO_BATCHES):
            accelerator.backward(loss := model(input_ids=row, labels=row).loss)
            losses.append(loss.item())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return shapes, losses


@contextmanager
def _watching_gpu() -> Iterator[list[int]]:
    """Give a list that holds the peak afterwards."""
    torch.cuda.reset_peak_memory_stats()
    before, peak = torch.cuda.memory_allocated(), [0]
    yield peak
    peak[0] = torch.cuda.max_memory_allocated() - before


@contextmanager
def _watching_process() -> Iterator[list[int]]:
    with suppress(AttributeError):  # glibc would keep freed tensors of up to 32 MB
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 14)
        ctypes.CDLL(None).malloc_trim(0)
    process, has_ended = psutil.Process(), threading.Event()
    before, peak = process.memory_info().rss, [0]

    def watch() -> None:
        while not has_ended.wait(0.002):
            peak[0] = max(peak[0], process.memory_info().rss - before)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        has_ended.set()
