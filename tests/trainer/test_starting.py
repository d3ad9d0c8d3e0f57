"""How a Trainer gets its settings, and what it says of them."""

import contextlib
import io
import os
import re
import sys
from pathlib import Path

import pytest
from processes import assert_all_refuse, attempt, rank, run, succeed
from training import arguments, assert_trained, language_model, rows, weights
from transformers import Trainer

from hf_detonation import DetonationConfig, DetonationTrainer, FlexDeMo

KWARGS = {"weight_decay": 0.5, "topk": 8, "timeout_seconds": 77}


def small_model():
    return language_model(hidden_size=4, intermediate_size=4, num_hidden_layers=1)


def train(kind, given):
    model = small_model()
    trainer = kind(model, arguments(max_steps=2), train_dataset=rows(16), **given(model))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        sent = trainer.train().metrics["bytes_per_step"]
    lines = re.findall("^hf_detonation.*", printed.getvalue(), re.MULTILINE)
    return weights(model), trainer.accelerator.state.fsdp_plugin.timeout_seconds, sent, lines


def start_in_each_way():
    results = {
        "object": train(Trainer, lambda model: {"optimizers": (FlexDeMo(model, lr=3e-3, **KWARGS), None)}),
        "class": train(Trainer, lambda _: {"optimizer_cls_and_kwargs": (FlexDeMo, KWARGS)}),
    }
    os.environ["HF_DETONATION_CONFIG"] = f"{rank()}.yaml"
    text = "method: sparseloco\nsync_every: 2\ntimeout_seconds: 9e1\noverrides: {norm: {replicator: full}}"
    if rank() < 2:
        Path(f"{rank()}.yaml").write_text(text)
    results["a file on one node"] = attempt(train, DetonationTrainer, lambda _: {})
    Path(f"{rank()}.yaml").write_text(text)
    results["file"] = train(DetonationTrainer, lambda _: {})
    config = DetonationConfig(method="demo", sync_every=1, shard_size=1)
    return results | {"beaten": train(DetonationTrainer, lambda _: {"detonation": config})}


@pytest.fixture(scope="module")
def started():
    return run(start_in_each_way, nodes=2, per_node=2)


def test_an_optimizer_class_with_its_arguments_is_as_that_optimizer(started):
    everyone, timeouts, *_ = zip(*(own[way] for own in started for way in ("object", "class")), strict=True)
    assert_trained(weights(small_model()), everyone)
    assert set(timeouts) == {77}


@pytest.mark.parametrize(
    ("way", "words"), [("file", "method sparseloco (sync_every=2), 2 x 2"), ("beaten", "method demo, 4 x 1")]
)
def test_a_run_starts_with_one_line_per_node_that_gives_what_it_then_does(started, way, words):
    everyone, timeouts, sent, lines = zip(*(own[way] for own in started), strict=True)
    assert_trained(weights(small_model()), everyone)
    assert list(map(len, lines)) == [1, 0, 1, 0] and set(timeouts) == {90}
    assert words in lines[0][0] and f" {round(sent[0]):,} bytes per step" in lines[0][0]


def test_a_file_that_one_node_lacks_stops_all(started):
    assert_all_refuse([own["a file on one node"] for own in started], "HF_DETONATION_CONFIG", "to every node")


SCRIPT = """
import os, sys, accelerate, torch, torch._dynamo, transformers.modeling_utils
assert "transformers.trainer" not in sys.modules and "hf_detonation" not in sys.modules
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    from transformers import Trainer
    from hf_detonation import FlexDeMo
else:
    from hf_detonation import FlexDeMo
    from transformers import Trainer
args = transformers.TrainingArguments(sys.argv[1], report_to="none")
trainer = Trainer(torch.nn.Linear(2, 2), args, optimizer_cls_and_kwargs=(FlexDeMo, {}))
print(type(trainer.accelerator.state.fsdp_plugin).__name__, type(trainer.create_optimizer()).__name__, flush=True)
os._exit(0)
"""


def test_an_optimizer_class_is_noticed_in_a_fresh_interpreter_for_either_order_of_imports(tmp_path):
    (printed,) = succeed([sys.executable, "-c", SCRIPT, tmp_path], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert printed.count("DetonationPlugin FlexDeMo") == 2


def give_a_method_beside_an_optimizer():
    model, config = language_model(num_hidden_layers=1), DetonationConfig(method="demo")
    given = {"optimizer_cls_and_kwargs": (FlexDeMo, {})}, {"optimizers": (FlexDeMo(model, 1e-3), None)}
    return [attempt(DetonationTrainer, model, arguments(), detonation=config, **each) for each in given]


def test_a_method_in_a_config_is_refused_beside_an_optimizer():
    assert_all_refuse(run(give_a_method_beside_an_optimizer)[0], "Both an optimizer and settings", "keep one")
