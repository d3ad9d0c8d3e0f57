import pytest
import torch
from transformers import HfArgumentParser, TrainingArguments

from hf_detonation import DetonationConfig, FlexDeMo
from hf_detonation.compression.update_rules import RULES
from hf_detonation.config.detonation_config import optimizer_settings
from hf_detonation.config.settings import REPLICATOR_SETTINGS, UPDATE_SETTINGS, resolve
from hf_detonation.replicators import REPLICATORS, Replicator


def test_the_defaults_are_the_measured_ones():
    demo = {"replicator": "demo", "update": "sign", "chunk": 64, "topk": 128, "value_bits": 1}
    assert (demo | {"momentum_decay": 0.99, "subtract": 1}).items() <= resolve({"method": "demo"}).items()
    adaptive = {
        "update": "sgd",
        "topk": 120,
        "grad_scaling": True,
        "merge_rule": "agreement",
        "look_ahead": True,
        "momentum_decay": 0.99,
    }
    assert (demo | adaptive).items() <= resolve({"delay": 1}).items()
    assert resolve({"replicator": "random"})["value_bits"] == 32, "or it would not be all-reduced"
    assert resolve({"chunk": 8})["topk"] == 64
    assert {"replicator": "full", "update": "adamw", "betas": (0.9, 0.999)}.items() <= resolve(
        {"method": "dense"}
    ).items()


@pytest.mark.parametrize(
    ("method", "preset"),
    [
        ("diloco", {"replicator": "full", "value_bits": 32, "outer_lr": 0.6, "outer_momentum": 0.7, "delay": 0}),
        ("streaming_diloco", {"replicator": "full", "value_bits": 4, "outer_lr": 0.6, "outer_momentum": 0.7}),
        ("sparseloco", {"topk": 128, "value_bits": 2, "momentum_decay": 0.95, "sync_every": 15, "outer_momentum": 0}),
        ("sparseloco", {"merge_rule": "all"}),
        ("muon_demo", {"update": "muon", "replicator": "demo", "topk": 120, "value_bits": 1, "sync_every": 8}),
        ("muon_demo", {"update": "muon", "merge_rule": "agreement", "muon_momentum": 0.8, "momentum_decay": 0.99}),
    ],
)
def test_local_methods_have_their_documented_presets(method, preset):
    assert ({"update": "adamw"} | preset).items() <= resolve({"method": method}).items()


def test_the_scaling_gives_way_to_adamws_own():
    for given in ({"sync_every": 4}, {"update": "adamw"}):
        resolved = resolve({"method": "adaptive_demo"} | given)
        assert resolved["update"] == "adamw" and not resolved.get("grad_scaling")


def test_muon_changes_sparselocos_preset_only_for_a_whole_run():
    run = {"method": "sparseloco", "update": "muon"}
    for resolved in (resolve(run), resolve({"update": "adamw"}, inherited=run)):
        assert (resolved["sync_every"], resolved["topk"], resolved["value_bits"]) == (20, 2048, 1)
        assert resolved["momentum_decay"] == 0.7
    assert resolve(run | {"sync_every": 15})["sync_every"] == 15
    assert resolve({"update": "muon"}, inherited={"method": "sparseloco"})["sync_every"] == 15


def test_a_group_inherits_only_what_applies_to_it():
    resolved = resolve({"replicator": "full"}, inherited={"topk": 8, "subtract": 0.2, "value_bits": 8})
    assert resolved["value_bits"] == 8 and not {"topk", "subtract"} & resolved.keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"(": {}}, "regular expressions"), ("{", "regular expressions"), ({"a": {"rate": 0.5}}, "does not apply")],
)
def test_a_wrong_override_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        DetonationConfig(overrides=overrides)


def test_a_given_setting_beats_the_method():
    assert resolve({"method": "dense", "replicator": "demo", "topk": 8})["topk"] == 8


def test_every_choice_has_its_code():
    assert REPLICATOR_SETTINGS.keys() == REPLICATORS.keys()
    assert UPDATE_SETTINGS.keys() == {*RULES, "muon"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "demon"}, "method='demon' is not known; choose 'adaptive_demo', 'demo'"),
        ({"replicator": "all"}, "replicator='all' is not known"),
        ({"update": "adam"}, "update='adam' is not known.*'adamw'"),
        ({"topk": 0}, "topk=0 .* from 1 to 4096"),
        ({"topk": 2.5}, "whole number"),
        ({"topk": True}, "whole number"),
        ({"chunk": 4, "topk": 32}, "topk=32 .* from 1 to 16, the entries of a block at chunk=4"),
        ({"chunk": 300}, "chunk=300 .* to 256"),
        ({"momentum_decay": 1.5}, "momentum_decay=1.5 .* at most 1"),
        ({"subtract": float("nan")}, "subtract=nan"),
        ({"timeout_seconds": 0}, "above 0"),
        (
            {"method": "dense", "topk": 8},
            "topk=8 does not apply to replicator='full'; leave it out.*'demo'",
        ),
        ({"method": "dense", "subtract": 0.5}, "does not apply"),
        ({"method": "demo", "betas": (0.9, 0.99)}, "does not apply to update='sign'"),
        ({"look_ahead": True}, "it needs a delay"),
        ({"method": "diloco", "grad_scaling": True}, "does not apply to local steps"),
        ({"grad_scaling": "yes"}, "choose True or False"),
        ({"merge_rule": "mean"}, "choose 'all', 'senders' or 'agreement'"),
        ({"method": "dense", "merge_rule": "all"}, "choose replicator='demo' or 'topk'"),
        ({"update": "adamw", "betas": (0.9, 1)}, "two numbers"),
        ({"update": "adamw", "eps": 0}, "eps=0"),
        ({"replicator": Replicator}, "an instance of a Replicator"),
        ({"rate": 0.5}, "rate=0.5 does not apply to replicator='demo'.*'random', 'striding' or 'slicing'"),
        ({"replicator": "random", "rate": 0}, "above 0 and at most 1"),
        ({"replicator": "striding", "seed": 1}, "does not apply.*replicator='random'"),
        ({"replicator": "none", "value_bits": 8}, "does not apply to replicator='none'"),
        ({"value_bits": 3}, "choose 32, 16, 8, 4, 2 or 1"),
        ({"method": "dense", "momentum_decay": 0.9}, "only rounding errors"),
        ({"replicator": "full", "momentum_decay": 0.9}, "only rounding errors"),
        ({"outer_lr": 0.7}, "without local steps.*sync_every above 1"),
        ({"fragments": 2}, "without local steps"),
        ({"method": "diloco", "sync_every": 4, "fragments": 5}, "fragments=5 .* each needs its own step"),
        ({"method": "diloco", "sync_every": 4, "delay": 4}, "delay=4 .* must end before the next"),
        ({"method": "diloco", "outer_momentum": 1}, "below 1"),
        ({"method": "demo", "update": "muon", "betas": (0.9, 0.99)}, "does not apply to update='muon'"),
        ({"sync_every": 0}, "sync_every=0"),
        ({"delay": -1}, "delay=-1"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(settings, message):
    with pytest.raises(ValueError, match=message):
        DetonationConfig(**settings)
    with pytest.raises(ValueError, match=message):
        FlexDeMo(torch.nn.Linear(2, 2), lr=0.1, **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_k": 8}, "did you mean 'topk'"),
        ({"shard_size": 2}, "pass it to DetonationPlugin"),
        ({"lr": -1}, "lr=-1"),
        ({"weight_decay": "0.1"}, "weight_decay='0.1'"),
    ],
)
def test_a_wrong_optimizer_argument_is_refused_with_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        FlexDeMo(torch.nn.Linear(2, 2), **({"lr": 0.1} | arguments))


def test_flags_parse_beside_training_arguments():
    flags = [
        "--update",
        "adamw",
        "--betas",
        "0.8",
        "0.9",
        "--topk",
        "16",
        "--shard_size",
        "2",
        "--output_dir",
        "unused",
    ]
    config, _ = HfArgumentParser((DetonationConfig, TrainingArguments)).parse_args_into_dataclasses(flags)
    assert optimizer_settings(config) == {"update": "adamw", "betas": [0.8, 0.9], "topk": 16}
    assert (config.method, config.shard_size) == (None, 2)
    (config,) = HfArgumentParser(DetonationConfig).parse_args_into_dataclasses(
        ["--delay", "1", "--look_ahead", "false"]
    )
    assert optimizer_settings(config) == {"delay": 1, "look_ahead": False}
