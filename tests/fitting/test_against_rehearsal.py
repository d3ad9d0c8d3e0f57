"""The predicted peak is the rehearsal's, for Llama-3-8B cut to a few layers, where the passes are most of it."""

import json
import sys

import pytest
import torch
from processes import ROOT, run
from transformers import LlamaConfig, LlamaForCausalLM

from hf_detonation.config.memory_choices import MEMORY_CHOICES
from hf_detonation.fitting.activations import measured
from hf_detonation.fitting.needs import Job, Passes, peak_of
from hf_detonation.fitting.payloads import Layout
from hf_detonation.fitting.shapes import shapes_of
from hf_detonation.fitting.state_sizes import sizes_under

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux")
OPTIONS = ("memory", "weight_bits", "per_node", "checkpointing", "tokens", "delay", "dtype")
CASES = [
    ("fp32", 32, 8, True, 4096, 0, "bfloat16"),
    ("bf16", 16, 2, False, 2048, 1, "bfloat16"),
    ("host_momentum", 32, 4, True, 512, 0, "float32"),
]


def rehearse(options):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from rehearsal import peaks

    return [each.total() for each in peaks(**options)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_predicted_peak_is_within_a_tenth_of_the_rehearsals(tmp_path, case):
    memory, weight_bits, shards, checkpointing, tokens, delay, dtype = case
    config = json.loads((ROOT / "recipes/causal_lm/llama3_8b.json").read_text()) | {"num_hidden_layers": 4}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = shapes_of(
            LlamaForCausalLM(LlamaConfig.from_pretrained(path, use_cache=False)).to(getattr(torch, dtype))
        )
    sizes = sizes_under(
        model, model.settings_for({"weight_bits": weight_bits, "delay": delay}), Layout(2, shards, True)
    )
    job = measured(Job(model, sizes, shards, Passes(tokens, tokens)), None, (checkpointing,))
    predicted = peak_of(job, MEMORY_CHOICES[memory], checkpointing)
    ((on_gpu, on_host),) = run(rehearse, dict(zip(OPTIONS, case, strict=True)) | {"config": path})
    assert predicted.device == pytest.approx(on_gpu, rel=0.1)
    assert 0.9 * on_host <= predicted.host <= 1.6 * on_host, "a fake link lets go of a payload at once"
