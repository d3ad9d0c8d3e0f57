"""Where a setting comes from: the script, the file that HF_DETONATION_CONFIG names, or the method."""

import copy
import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from transformers import HfArgumentParser, TrainingArguments

from hf_detonation import DetonationConfig, FlexDeMo
from hf_detonation.config.settings import resolve


@pytest.mark.parametrize(
    ("run", "replicator", "bits"),
    [
        ({"method": "sparseloco"}, "full", 32),
        ({"method": "sparseloco", "update": "muon"}, "full", 32),
        ({"method": "sparseloco"}, "random", 32),
        ({"method": "sparseloco"}, "demo", 2),
        ({"method": "sparseloco", "value_bits": 8}, "full", 8),
        ({"method": "streaming_diloco"}, "full", 4),
    ],
)
def test_bits_for_a_blocks_largest_values_reach_no_other_replicator(run, replicator, bits):
    assert resolve({"replicator": replicator}, inherited=run)["value_bits"] == bits
    assert resolve(run | {"replicator": replicator})["value_bits"] == bits


def test_the_seed_is_a_field_like_any_other_but_has_no_flag():
    config = DetonationConfig(replicator="random", seed=3)
    assert config != DetonationConfig(replicator="random", seed=4) == replace(config, seed=4)
    assert asdict(config)["seed"] == replace(config, rate=0.5).seed == 3 and "seed=3" in repr(config)
    assert config == DetonationConfig(**asdict(config)) == copy.deepcopy(config) == pickle.loads(pickle.dumps(config))
    parser = HfArgumentParser((TrainingArguments, DetonationConfig))
    for args, parsed in (parser.parse_args_into_dataclasses(["--seed", "5"]), parser.parse_dict({"seed": 5})):
        assert args.seed == 5 and parsed == DetonationConfig()


def test_tensors_and_numpys_numbers_become_plain_ones():
    given = DetonationConfig(update="adamw", topk=torch.tensor(8), betas=np.array([0.5, 0.75]), eps=np.float32(0.25))
    assert repr(given) == repr(DetonationConfig(update="adamw", topk=8, betas=[0.5, 0.75], eps=0.25))
    with pytest.raises(ValueError, match=r"lr=\[1, 2\] is not allowed"):
        FlexDeMo(torch.nn.Linear(2, 2), lr=torch.tensor([1, 2]))


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DETONATION_CONFIG", str(tmp_path / "mine.yaml"))
    return (tmp_path / "mine.yaml").write_text


def test_the_script_beats_the_file_setting_by_setting(write):
    write("method: diloco\nouter_lr: 0.5\neps: 1e-8\nbetas: [9e-1, 0.95]\ndelay: 1\nshard_size: 2")
    config = DetonationConfig(outer_lr=0.25)
    assert (config.method, config.outer_lr, config.eps, config.betas) == ("diloco", 0.25, 1e-8, [0.9, 0.95])
    parse = HfArgumentParser(DetonationConfig).parse_args_into_dataclasses
    assert parse(["--outer_lr", "0.25"]) == (config,) and config.shard_size == 2
    assert FlexDeMo(torch.nn.Linear(2, 2), lr=0.1, delay=0).controls.settings.items() >= {
        ("outer_lr", 0.5),
        ("delay", 0),
    }
    with pytest.warns(UserWarning, match="no use for outer_lr and eps and betas"):
        for config in (DetonationConfig(method="demo"), *parse(["--method", "demo"])):
            assert (config.method, config.outer_lr, config.delay) == ("demo", None, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("top_k: 8", "did you mean 'topk'"),
        ("topk: 8\ntopk: 16", "given twice"),
        ("- topk", "must hold lines"),
        ("topk: many", "topk='many' is not allowed"),
        ("method: dense\ntopk: 8", "does not apply"),
        ("overrides: {norm: {top_k: 8}}", "did you mean 'topk'|only to an optimizer that the Trainer builds"),
    ],
)
def test_a_wrong_file_is_refused_by_its_name(write, text, message):
    if text is not None:
        write(text)
    for build in (DetonationConfig, lambda: FlexDeMo(torch.nn.Linear(2, 2), lr=0.1)):
        with pytest.raises(ValueError, match=message) as caught:
            build()
        assert "mine.yaml" in str(caught.value) and "HF_DETONATION_CONFIG" in str(caught.value)
