"""The shipped YAML files, the large ones on the meta device, and the metrics."""

import json
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import yaml
from processes import ROOT
from recipe_samples import tokenizer, write, write_metric

from hf_detonation import DetonationConfig
from hf_detonation.data import (
    GenerationMetrics,
    MetricArguments,
    ModelArguments,
    load_image_processor,
    load_model,
    load_tokenizer,
    parse_arguments,
)

CONFIGS = sorted(f"{path.parent.name}/{path.stem}" for path in ROOT.glob("recipes/*/*.yaml"))
CONFIGS = [config for config in CONFIGS if not config.startswith(("accelerate/", "papers/"))]


class Parsed(Exception):
    pass


def arguments_of(config, *flags):
    """What the recipe's own call of `parse_arguments` gives."""

    def parse_and_stop(*dataclasses):
        argv = ["--config", f"recipes/{config}.yaml", "--use_cpu", *flags]
        raise Parsed(*parse_arguments(*dataclasses, argv=argv))

    main = runpy.run_path(f"recipes/{config.partition('/')[0]}.py")["main"]
    main.__globals__["parse_arguments"] = parse_and_stop
    with pytest.raises(Parsed) as parsed:
        main()
    return parsed.value.args


@pytest.fixture(autouse=True)
def in_the_clone(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("config", CONFIGS)
def test_one_flag_gives_the_dense_baseline(config):
    assert arguments_of(config, "--train_file", "mine")[-2].method == ("demo" if "paper" in config else None)
    assert arguments_of(config, "--train_file", "mine", "--method", "dense")[-2] == DetonationConfig(method="dense")


@pytest.mark.parametrize("paper", sorted(ROOT.glob("recipes/papers/*.yaml")), ids=lambda path: path.stem)
def test_a_second_file_gives_a_papers_settings_and_a_flag_beats_it(paper):
    recipe, flags = "causal_lm/paper_olmo2_1b_dolma", ("--config", str(paper))
    published = yaml.safe_load(paper.read_text())
    *_, settings, args = arguments_of(recipe, *flags)
    assert settings == DetonationConfig(**published) and args.max_steps == 10000
    assert arguments_of(recipe, "--value_bits", "8", *flags)[-2] == DetonationConfig(**published | {"value_bits": 8})
    assert arguments_of("seq2seq/paper_t5_opus_books", *flags)[-2] == settings


def test_a_flag_displaces_only_the_settings_that_it_makes_void(tmp_path):
    recipe = "causal_lm/paper_olmo2_1b_dolma"
    files = write(tmp_path / "a.yaml", "method: sparseloco"), write(tmp_path / "b.yaml", "update: muon")
    settings = arguments_of(recipe, *(f"--config={file}" for file in files), "--method", "sparseloco")[-2]
    assert settings == DetonationConfig(method="sparseloco", update="muon")
    assert arguments_of(recipe, "--replicator", "full")[-2].momentum_decay is None
    assert arguments_of(recipe, "--replicator", "full", "--value_bits", "8")[-2].momentum_decay == 0.999


@pytest.mark.parametrize(
    ("config", "task", "labels", "parameters"),
    [
        # The counts of allenai/OLMo-2-0425-1B, of google-t5/t5-base, and of ViT-B/16 with a head for 100 classes.
        ("causal_lm/paper_olmo2_1b_dolma", "CausalLM", None, 1_484_916_736),
        ("seq2seq/paper_t5_opus_books", "Seq2SeqLM", None, 222_903_552),
        ("image_classification/paper_vit_b_cifar100", "ImageClassification", list(map(str, range(100))), 85_875_556),
    ],
)
def test_the_papers_configs_build_their_models(config, task, labels, parameters):
    source, *_ = arguments_of(config)
    with torch.device("meta"):
        model = load_model(getattr(transformers, f"AutoModelFor{task}"), source, labels=labels)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    if labels:
        pixels = load_image_processor(source)(np.zeros((32, 32, 3), np.uint8), return_tensors="pt").pixel_values
        assert pixels.shape[-1] == model.config.image_size


def test_an_encoder_that_predicts_the_next_token_does_not_see_it(tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    path = write(tmp_path / "bert.json", json.dumps({"model_type": "bert"} | sizes))
    model = load_model(transformers.AutoModelForCausalLM, ModelArguments(config_name=str(path))).eval()
    one, other = (model(torch.tensor([[1, 2, last]])).logits for last in (3, 4))
    assert torch.equal(one[0, :2], other[0, :2]) and not torch.equal(one, other)


def generation_scores(predictions, targets, cut=None, **arguments):
    own = tokenizer()
    metrics = GenerationMetrics(MetricArguments(**arguments), own)
    labels = [tokens[:cut] for tokens in own(targets).input_ids]
    metrics.compare_with(zip(labels, targets, strict=True))
    predicted = [[*tokens, 0, -100] for tokens in own(predictions).input_ids]
    return metrics(SimpleNamespace(predictions=predicted[::-1], label_ids=labels[::-1]))


def test_generated_text_is_compared_with_the_whole_target_in_any_script():
    targets = ["один два три четыре пять шесть семь восемь", "шесть пять четыре три два один ноль минус"]
    halves = [" ".join(target.split()[:4]) for target in targets]
    scores = generation_scores(halves, targets, cut=6)
    # Every n-gram is right, and half is missing: BLEU's brevity penalty is 1/e, and recall is 1/2.
    expected = {"bleu": 100 / np.e, "rouge1": 200 / 3, "rouge2": 60, "rougeL": 200 / 3}
    assert scores == pytest.approx(expected)
    assert generation_scores(halves, targets, metric="bleu") == scores  # a name of our own needs no Hub


@pytest.mark.parametrize(("options", "message"), [("{scale: 2}", "give JSON"), ({"size": 2}, "failed.*size")])
def test_a_metrics_wrong_option_is_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        generation_scores(["a"], ["a"], metric=str(write_metric(tmp_path, texts=True)), metric_options=options)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    write(tmp_path / "config.json", json.dumps({"model_type": "bert"}))
    for source in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(ValueError, match="--tokenizer_name"):
            load_tokenizer(ModelArguments(config_name=str(source)))


@pytest.mark.quick
def test_the_documented_commands_parse(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    commands = runpy.run_path("benchmarks/recipes.py")["documented_commands"]()
    assert {command[4] for command in commands.values()} == {
        f"recipes/{path.name}" for path in ROOT.glob("recipes/*.py")
    }
    for _, _, _, launch_config, script, _, config, *flags in commands.values():
        assert (ROOT / launch_config).is_file() and config.startswith(script.removesuffix(".py"))
        assert arguments_of(config.removeprefix("recipes/").removesuffix(".yaml"), *flags)


def test_the_vit_config_has_the_rate_of_the_authors_script_and_can_build_its_model():
    flags = "--config_name", "recipes/image_classification/vit_s16"
    source, *_, args = arguments_of("image_classification/paper_vit_b_cifar100", *flags)
    with torch.device("meta"):
        model = load_model(transformers.AutoModelForImageClassification, source, labels=list(map(str, range(100))))
    assert args.learning_rate == 1e-3 and model.num_parameters() == 21_704_164  # ViT-S/16, with 100 classes
