"""`hf-detonation plan` counts what a run does. Its times are checked by the link benchmark."""

import math
import re

import pytest
import torch
import transformers
from accelerate import Accelerator
from processes import ROOT, rank, run
from training import batch, language_model

from hf_detonation import DetonationConfig, DetonationPlugin, FlexDeMo
from hf_detonation.cli import costs, main
from hf_detonation.cli.plan import CANDIDATES
from hf_detonation.cli.shapes import trainable_shapes
from hf_detonation.config.settings import resolve

SHORT_ROUNDS = [each | {"sync_every": 6} if resolve(each)["sync_every"] > 1 else each for each in CANDIDATES]


def run_each():
    accelerator, results = Accelerator(fsdp_plugin=DetonationPlugin()), []
    model = accelerator.prepare(language_model("gpt2"))
    accelerator.backward(model(**batch(1, rank())).loss)
    for settings in SHORT_ROUNDS:
        optimizer = FlexDeMo(model, lr=1e-3, **settings)
        for _ in range(6):
            optimizer.step()
        state = sum(
            value.nbytes for own in optimizer.state.values() for value in own.values() if torch.is_tensor(value)
        )
        held = state + 2 * sum(parameter.to_local().nbytes for parameter in model.parameters())
        results.append((optimizer.metrics()["bytes_per_step"], held))
        optimizer.finish()
    return results


def test_its_bytes_are_a_real_runs_and_its_memory_covers_the_state(tmp_path):
    language_model("gpt2").config.save_pretrained(tmp_path)
    name, shapes = trainable_shapes(str(tmp_path), 0, False)
    assert name == "GPT2LMHeadModel"
    for settings, (sent, held) in zip(SHORT_ROUNDS, run(run_each, nodes=3, per_node=2)[0], strict=True):
        cost = costs.cost_of(shapes, settings, costs.Cluster(3, 2, 1.0, 1e8, 0.01), costs.Work())
        assert cost.bytes_per_step == sent
        assert held < cost.memory_bytes <= 1.4 * held  # the rest is payloads, and a round's distance from the anchor


@pytest.mark.quick
@pytest.mark.parametrize(
    ("config", "lora_r", "name", "millions"),
    [
        ("causal_lm/olmo2_1b.json", 0, "Olmo2ForCausalLM", 1485),
        ("causal_lm/olmo2_1b.json", 16, "Olmo2ForCausalLM", 12),
        ("seq2seq/t5_base.json", 0, "T5ForConditionalGeneration", 223),
        ("image_classification/vit_base", 0, "ViTForImageClassification", 86),
    ],
)
def test_a_config_is_enough(config, lora_r, name, millions):
    found, shapes = trainable_shapes(str(ROOT / "recipes" / config), lora_r, False)
    assert (found, round(sum(map(math.prod, shapes)) / 1e6)) == (name, millions)


def test_a_family_with_several_heads_takes_the_first(tmp_path):
    transformers.DeiTConfig().save_pretrained(tmp_path)
    assert trainable_shapes(str(tmp_path), 0, False)[0] == "DeiTForImageClassification"


def plan(*flags, model=ROOT / "recipes/causal_lm/olmo2_1b.json"):
    main(["plan", *map(str, (model, "--nodes", 2, "--shard_size", 8, "--step_seconds", 4, *flags))])


@pytest.mark.parametrize(("mbit", "method"), [(400_000, "dense"), (1000, "adaptive_demo"), (20, "sparseloco")])
def test_a_slower_link_gets_a_thriftier_method_to_paste(capsys, monkeypatch, mbit, method):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    plan("--mbit_per_second", mbit, "--round_trip_ms", 0.1, "--device", "cuda")
    printed = capsys.readouterr().out
    assert eval(re.search(r"Choose +(.*)", printed)[1], {"DetonationConfig": DetonationConfig}).method == method
    assert f"--method {method}" in printed and "Compression is left out" in printed


def test_it_times_compression_on_this_machine(capsys):
    plan("--mbit_per_second", 0.1, "--device", "cpu")
    printed = capsys.readouterr().out
    assert "timed on one core" in printed and "No method hides this link" in printed
    assert len(re.findall(r"\d\.\d\dx$", printed, re.MULTILINE)) == len(CANDIDATES)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--nodes", 1], "--nodes=1"), (["--mbit_per_second", 0], "--mbit_per_second=0"), ([], "No config could be read")],
)
def test_mistakes_are_named(tmp_path, capsys, flags, words):
    with pytest.raises(SystemExit):
        plan("--mbit_per_second", 100, *flags, model=tmp_path)
    assert words in capsys.readouterr().err
