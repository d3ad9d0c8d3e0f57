"""Which way a node takes for a model of real size, and what it takes for free memory."""

import pytest
import torch
from processes import ROOT
from training import language_model

from hf_detonation.cli.planning.shapes import describe_model
from hf_detonation.config.memory_choices import MEMORY_CHOICES
from hf_detonation.fitting.activations import measured
from hf_detonation.fitting.choosing import Options, Room, fit_of
from hf_detonation.fitting.needs import Job, Passes
from hf_detonation.fitting.payloads import Layout
from hf_detonation.fitting.shapes import shapes_of
from hf_detonation.fitting.state_sizes import NO_SIZES, sizes_under
from hf_detonation.optimizer import memory

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def llama():
    model = describe_model(str(ROOT / "recipes/causal_lm/llama3_8b.json"), 0, False)
    return measured(Job(model, sizes_under(model, model.settings_for({}), Layout(2, 1, False)), 1, Passes()), None)


def fit(job, gpus, gigabytes, host_gigabytes=1000, per_step=32, options=Options(), **settings):  # noqa: B008
    sizes = sizes_under(job.model, job.model.settings_for(settings), Layout(2, gpus, False))
    room = Room(0.9 * gigabytes * 2**30, 0.9 * host_gigabytes * 2**30 / gpus)
    found = fit_of([Job(job.model, sizes, gpus, Passes(per_step=per_step), job.activations)], room, options)
    return (found.choice.name, found.checkpointing) if found.fits else None


def test_it_takes_the_fastest_way_that_fits(llama):
    assert fit(llama, 8, 80) == ("fp32", False)
    assert fit(llama, 2, 70) == ("bf16", False)
    assert fit(llama, 1, 80) == fit(llama, 4, 24) == ("bf16", True)
    assert fit(llama, 4, 22) == ("host_momentum", True)
    assert fit(llama, 2, 24)[0] == "fp32_offload"
    assert fit(llama, 2, 24, host_gigabytes=96)[0] == "offload"
    assert fit(llama, 1, 24, host_gigabytes=64) is None
    assert fit(llama, 1, 24, host_gigabytes=64, weight_bits=16)[0] == "offload"


def test_a_long_step_streams_the_momentum_and_a_short_one_computes_its_layers_again(llama):
    assert fit(llama, 2, 48, per_step=32) == ("host_momentum", False)
    assert fit(llama, 2, 48, per_step=1) == ("bf16", True)


def test_a_checkpoints_choice_holds_while_it_fits(llama):
    assert fit(llama, 8, 80, options=Options(preferred=MEMORY_CHOICES["bf16"])) == ("bf16", False)
    assert fit(llama, 2, 70, options=Options(preferred=MEMORY_CHOICES["fp32"])) == ("fp32", True)
    assert fit(llama, 4, 22, options=Options(preferred=MEMORY_CHOICES["fp32"])) == ("host_momentum", True)


def test_quantised_weights_count_with_their_bytes_and_their_true_shapes(tmp_path):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    language_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "dtype": torch.bfloat16}
    base = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", **options)
    real = shapes_of(peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")))
    planned = describe_model(str(tmp_path), 4, False, in_4bit=True)
    held = sum(
        each.nbytes + each.quant_state.absmax.nbytes for each in base.parameters() if hasattr(each, "quant_state")
    )
    assert real.packed_bytes == held > 0
    for name in ("trained", "frozen_bytes", "packed_bytes", "active", "layer_outputs", "vocabulary"):
        assert getattr(real, name) == getattr(planned, name), name
    held, foreseen = (measured(Job(each, NO_SIZES, 1, Passes(64, 32)), None).activations for each in (real, planned))
    assert held[False].at_loss == pytest.approx(foreseen[False].at_loss, rel=0.05)


def test_a_config_with_several_texts_or_unequal_layers_is_no_reason_to_fail():
    several, unequal = language_model(), language_model()
    several.config.text_encoder = several.config.decoder = unequal.config
    unequal.config.per_layer_config = {0: {"num_attention_heads": 1}}
    assert len({str(shapes_of(each)._replace(twin=None)) for each in (several, unequal, language_model())}) == 1


def test_the_tightest_limit_of_the_groups_around_a_process_counts(tmp_path, monkeypatch):
    for folder, limit, used in (("", "max", 9000), ("job", 7000, 4000), ("job/step", 9000, 3000), ("other", 10, 0)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
        (tmp_path / folder / "memory.stat").write_text(f"anon {used}\nfile 2000\nshmem 500\n")
    (tmp_path / "memberships").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CGROUPS", {"": (str(tmp_path), *memory._CGROUPS[""][1:])})
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")
    assert memory.free_on_host() == 2500
