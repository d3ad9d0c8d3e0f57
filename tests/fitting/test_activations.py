"""The activations that a node foresees are the true ones, and measuring them leaves no trace."""

import random
import sys

import pytest
import torch
from accelerate import Accelerator
from processes import ROOT, run
from training import batch, language_model

from hf_detonation import DetonationPlugin
from hf_detonation.fitting.activations import Call, measured
from hf_detonation.fitting.checkpointing import is_on
from hf_detonation.fitting.needs import Job, Passes
from hf_detonation.fitting.shapes import shapes_of
from hf_detonation.fitting.state_sizes import NO_SIZES

# The family, and whether it has checkpointing and LoRA.
CASES = {
    "no": [("GPT-2", False, False), ("Mixtral", True, False), ("T5", False, True), ("LLaVA", True, True)],
    "bf16": [("ResNet", False, False)],
}


def ratios(precision):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from activations import foreseen_over_true

    accelerator = Accelerator(mixed_precision=precision, fsdp_plugin=DetonationPlugin())
    return {case: foreseen_over_true(accelerator, *case) for case in CASES[precision]}


@pytest.mark.parametrize("precision", CASES)
def test_the_foreseen_peak_is_the_allocators(precision):
    (found,) = run(ratios, precision)
    assert all(0.9 <= each <= 1.2 for each in found.values()), found


def activations(model, call=None, rows=2, row_tokens=32):
    return measured(Job(shapes_of(model), NO_SIZES, 1, Passes(rows * row_tokens, row_tokens)), call).activations


class Meter:
    total = 0


class Counting(torch.nn.Module):
    def __init__(self, reduces=False):
        super().__init__()
        self.inner, self.reduces = language_model(attention_dropout=0.1), reduces
        self.losses, self.meter = [], Meter()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, input_ids):
        self.losses.append(f"{random.random()} {torch.rand(1)}")
        loss = self.inner(input_ids=input_ids, labels=input_ids).loss
        self.losses.append(loss.item())
        self.meter.total += 1
        self.calls += 1
        if self.reduces:
            torch.distributed.all_reduce(torch.ones(1))
        return loss


@pytest.mark.quick
def test_the_model_its_hooks_and_the_random_state_notice_nothing():
    model, seen = Counting(), []
    states = torch.get_rng_state(), random.getstate()
    model.inner.lm_head.register_forward_hook(lambda *unused: seen.append("hook"))
    model.inner.model.forward = lambda *args, **kwargs: seen.append("method")
    with torch.nn.modules.module.register_module_forward_hook(lambda *unused: seen.append("global")), torch.no_grad():
        found = activations(model, Call((), batch(2)))
    assert found[True].at_loss < found[False].at_loss
    assert (seen, model.losses, model.meter.total, model.calls) == ([], [], 0, 0)
    assert not is_on(model) and all(each.grad is None for each in model.parameters())
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def with_a_collective():
    Accelerator(fsdp_plugin=DetonationPlugin())
    return activations(Counting(reduces=True))


def test_a_pass_that_needs_other_processes_is_not_measured():
    assert run(with_a_collective) == [{}]


@pytest.mark.quick
def test_a_loss_that_the_script_computes_counts_as_the_models_own():
    model, own = language_model(), batch(2)
    with_loss, without = (activations(model, Call((), each)) for each in (own, {"input_ids": own["input_ids"]}))
    assert without[True].at_loss == pytest.approx(with_loss[True].at_loss, rel=0.1)


@pytest.mark.quick
def test_on_a_gpu_only_eager_attention_keeps_its_scores():
    def growth(attention):
        model = language_model(attention_dropout=0.1)
        model.config._attn_implementation_internal = attention
        long, short = (activations(model, None, rows, 1024 // rows)[False].at_loss for rows in (1, 16))
        return long / short

    assert growth("eager") > 2
    assert growth("sdpa") == pytest.approx(1, abs=0.05) == growth("flash_attention_2")
