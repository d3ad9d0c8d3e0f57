"""The activations that a node foresees are the true ones, and measuring them leaves no trace."""

import random
import sys

import pytest
import torch
from accelerate import Accelerator
from processes import ROOT, run
from training import batch, language_model
from transformers import BeitConfig, BeitModel, LlamaForCausalLM
from transformers.models.beit.modeling_beit import BeitRelativePositionBias

from hf_detonation import DetonationPlugin
from hf_detonation._upstream import hollow_tensors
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


CALLS = []


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = language_model(attention_dropout=0.1)

    def forward(self, input_ids, labels):
        CALLS.append("wrapper")
        return self.inner(input_ids=input_ids, labels=labels).loss


class Subclass(LlamaForCausalLM):
    def forward(self, input_ids, labels):
        CALLS.append("subclass")
        return super().forward(input_ids=input_ids, labels=labels)


@pytest.mark.quick
def test_the_model_its_hooks_and_the_random_state_notice_nothing():
    model, seen = Wrapper(), []
    states = torch.get_rng_state(), random.getstate()
    model.inner.lm_head.register_forward_hook(lambda *unused: seen.append("hook"))
    model.inner.model.forward = lambda *args, **kwargs: seen.append("method")
    with torch.nn.modules.module.register_module_forward_hook(lambda *unused: seen.append("global")), torch.no_grad():
        found = activations(model, Call((), batch(2)))
    assert found[True].at_loss < found[False].at_loss
    assert not seen and not CALLS
    assert not is_on(model) and all(each.grad is None for each in model.parameters())
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


@pytest.mark.quick
def test_code_of_the_scripts_own_never_runs():
    model, call = language_model(vocab_size=200, num_hidden_layers=4), Call((), batch(2))
    whole, within = (activations(each, call)[True].at_loss for each in (model, Subclass(model.config)))
    assert within == pytest.approx(whole, rel=0.1)
    model.model.norm = Wrapper()
    assert activations(model, call) == {} and not CALLS


@pytest.mark.quick
def test_no_cache_keeps_what_the_twin_has_computed(monkeypatch):
    monkeypatch.setattr(hollow_tensors, "_MOST_REAL_BYTES", 1 << 10)  # as for a large image
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BeitModel(BeitConfig(image_size=80, use_relative_position_bias=True, **sizes))
    index_of = BeitRelativePositionBias.generate_relative_position_index
    assert activations(model)
    index = index_of((5, 5))
    assert type(index) is torch.Tensor and index.equal(index_of.__wrapped__((5, 5)))


@pytest.mark.quick
def test_passes_with_too_many_operators_are_given_up(monkeypatch):
    monkeypatch.setattr(hollow_tensors, "_MOST_OPERATORS", 50)
    assert activations(language_model()) == {}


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
