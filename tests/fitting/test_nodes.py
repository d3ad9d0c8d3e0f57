"""Real nodes fit themselves into what `memory_limit_gb` leaves them."""

import io
import os
from contextlib import redirect_stdout
from unittest.mock import ANY

import pytest
import torch
from accelerate import Accelerator
from processes import assert_all_refuse, attempt, rank, run
from resuming import disk, model_with_dropout, new_trainer, node
from torch.utils.data import DataLoader, IterableDataset
from training import assert_identical, assert_trained, batch, language_model, rows, weights
from transformers import DataCollatorWithFlattening

from hf_detonation import DetonationPlugin, FlexDeMo
from hf_detonation.config.memory_choices import MEMORY_CHOICES
from hf_detonation.fitting.activations import measured
from hf_detonation.fitting.needs import Job, Passes, peak_of
from hf_detonation.fitting.payloads import Layout
from hf_detonation.fitting.shapes import shapes_of
from hf_detonation.fitting.state_sizes import sizes_under
from hf_detonation.plugin.batch_sizes import largest_batch, tokens_of
from hf_detonation.trainer.callbacks import flexdemo_in

WIDE = {"hidden_size": 128, "num_hidden_layers": 3}


def lines_about_memory(printed):
    return [line for line in printed.getvalue().splitlines() if "This node" in line]


def train(output, settings, resume=None):
    trainer = new_trainer(output, settings, model_with_dropout(**WIDE), max_steps=6, save_steps=3, logging_steps=2)
    with redirect_stdout(io.StringIO()) as printed:
        trainer.train(resume_from_checkpoint=resume and str(resume))
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    choice = flexdemo_in(trainer.optimizer).controls.memory.name
    return {"weights": weights(trainer.model), "choice": choice, "said": lines_about_memory(printed), "losses": losses}


def train_unequal_nodes(root):
    """The second node's limit lies between what it needs in bf16 and in fp32, and then below its state in bf16."""
    shapes = shapes_of(model_with_dropout(**WIDE))
    job = Job(shapes, sizes_under(shapes, shapes.settings_for({}), Layout(2, 2, True)), 2, Passes(64, 32, 2, False))
    job = measured(job._replace(passes=job.passes._replace(is_on_gpu=False)), None, (True,))
    short = sum(sum(peak_of(job, MEMORY_CHOICES[name], True)) for name in ("fp32", "bf16")) / 2
    first, last = ({"memory_limit_gb": each / 1e9} if node() else {} for each in (short, 3 * shapes.trained))
    return (
        train(disk(root), first),
        train(disk(root), {}, disk(root) / "checkpoint-3"),
        attempt(train, disk(root), last),
        attempt(loop, {"weight_bits": 16 if node() else 32}),
    )


def test_a_short_node_fits_itself_beside_one_with_room_and_resumes_exactly(tmp_path):
    first, resumed, refused, unlike = zip(*run(train_unequal_nodes, tmp_path, nodes=2, per_node=2), strict=True)
    for results in (first, resumed):
        assert [each["choice"] for each in results] == ["fp32", "fp32", "bf16", "bf16"]
        assert [len(each["said"]) for each in results] == [0, 0, 1, 0]
    assert "memory='bf16'" in first[2]["said"][0] and "Plain memory='fp32' would need" in first[2]["said"][0]
    assert "Its checkpoint was saved so" in resumed[2]["said"][0]
    assert_trained(weights(model_with_dropout(**WIDE)), [each["weights"] for each in (*first, *resumed)])
    assert first[0]["losses"][-1] < first[0]["losses"][0]
    assert_all_refuse(refused, "does not fit", "memory='bf16' needs", "MB", "weight_bits=16", "memory_limit_gb")
    assert_all_refuse(unlike, "differ in the model's weight_bits")


def loop(plugin=None, optimizer=None, batches=(1, 1), model=None, together=True):
    model = model or language_model(**WIDE, attention_dropout=0.1)
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(**plugin or {}))
    with redirect_stdout(io.StringIO()) as printed:
        model = model if together else accelerator.prepare(model)
        model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=3e-3, **optimizer or {}))
        for count in batches:
            accelerator.backward(model(**batch(count, 64 * rank())).loss)
            gradient = next(each.grad for each in model.parameters() if each.requires_grad).dtype
            optimizer.step()
            optimizer.zero_grad()
    formats = optimizer.optimizer.controls.memory.name, next(model.parameters()).dtype, gradient
    return formats, lines_about_memory(printed), model.is_gradient_checkpointing, weights(model)


def loops(folder):
    import peft

    def with_prefix():
        return peft.get_peft_model(language_model(**WIDE), peft.PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=2))

    found = {
        "roomy": loop(batches=(1, 64)),
        "a large batch": loop({"memory_limit_gb": 0.045}, batches=(1, 64)),
        "a large batch, pinned": loop({"memory_limit_gb": 0.045, "memory": "fp32"}, batches=(1, 64)),
        "a prefix": loop({"memory_limit_gb": 0.045}, batches=(1, 64), model=with_prefix()),
        "optimizer": loop(optimizer={"memory": "offload", "weight_bits": 16}),
        "cpu_offload": loop({"cpu_offload": True}),
        "too late": attempt(loop, {}, {"memory": "offload"}, (1,), None, False),
        "twice": attempt(loop, {"memory": "bf16"}, {"memory": "offload"}),
        "pinned": attempt(loop, {"memory": "fp32", "memory_limit_gb": 0.003}),
        "at odds": attempt(loop, {"memory": "bf16", "cpu_offload": True}),
        "first stage": loop({"memory": "host_momentum", "weight_bits": 16}, model=(staged := language_model(**WIDE))),
        "second stage": loop(model=staged),
        "unknown": attempt(loop, {"memory": "int8"}),
    }
    (folder / "settings.yaml").write_text("memory: bf16\n")
    os.environ["HF_DETONATION_CONFIG"] = str(folder / "settings.yaml")
    return found | {"file": loop(), "plugin over file": loop({"memory": "host_momentum"})}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run(loops, tmp_path_factory.mktemp("loops"))[0]


def test_a_batch_that_is_too_large_turns_checkpointing_on_and_changes_no_bit(found):
    _, said, is_on, after = found["a large batch"]
    assert is_on and len(said) == 1 and "a micro-batch of 2,048 tokens" in said[0]
    assert found["roomy"][1:3] == ([], False)
    assert_trained(weights(language_model(**WIDE)), [after, found["roomy"][3]])
    assert not found["a large batch, pinned"][2]
    assert not found["a prefix"][2], "such layers would run without their prefix"


def test_a_pinned_choice_is_obeyed_wherever_it_is_given(found):
    for case, formats in {
        "optimizer": ("offload", torch.bfloat16, torch.bfloat16),
        "cpu_offload": ("fp32_offload", torch.float32, torch.float32),
        "second stage": ("host_momentum", torch.bfloat16, torch.bfloat16),
        "file": ("bf16", torch.float32, torch.bfloat16),
        "plugin over file": ("host_momentum", torch.float32, torch.bfloat16),
    }.items():
        assert found[case][:3] == (formats, [], False), case
    assert_identical([found["file"][3], found["plugin over file"][3]])


def test_what_cannot_be_obeyed_is_refused(found):
    assert_all_refuse([found["too late"]], "DetonationPlugin(memory='offload')")
    assert_all_refuse([found["twice"]], "memory is given twice")
    assert_all_refuse([found["pinned"]], "memory='fp32' needs", "leave memory unset")
    assert_all_refuse([found["at odds"]], "the script asks for CPU offload")
    assert_all_refuse([found["unknown"]], "memory='int8' is not known")


def resume_loop(folder, plugin, is_first=False, before=()):
    """Give the choice, what was said at `load_state`, and the weights after a step with accumulation."""
    torch.manual_seed(0)
    model = language_model(**WIDE)
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(**plugin), mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=3e-3))

    def step():
        for first in (0, 8):
            accelerator.backward(model(**batch(1, first + 64 * rank())).loss)
        optimizer.step()
        optimizer.zero_grad()

    with redirect_stdout(io.StringIO()) as printed:
        if is_first:
            step()
            accelerator.save_state(folder)
        else:
            for earlier in before:
                accelerator.load_state(earlier)
                step()
            accelerator.load_state(folder)
    step()
    return optimizer.optimizer.controls.memory.name, lines_about_memory(printed), weights(model)


def resume_loops(root, processes):
    short = {
        "memory_limit_gb": 11 * sum(each.numel() for each in language_model(**WIDE).parameters()) / processes / 1e9
    }
    first = {name: resume_loop(root / name, {"memory": name}, True) for name in ("bf16", "fp32", "offload")}
    cases = {"bf16": {}, "fp32": short, "offload": {}}
    resumed = {name: resume_loop(root / name, plugin) for name, plugin in cases.items()}
    resumed["there and back"] = resume_loop(root / "fp32", {}, before=[root / "bf16"])
    return first, resumed, resume_loop(root / "bf16", {"memory": "fp32"})


@pytest.mark.parametrize("processes", [1, 2])
def test_a_plain_loop_changes_to_its_checkpoints_choice_or_says_why_not(tmp_path, processes):
    first, resumed, pinned = run(resume_loops, tmp_path, processes, per_node=processes)[0]
    assert resumed["bf16"][:2] == ("bf16", [ANY]) and "changes to memory='bf16'" in resumed["bf16"][1][0]
    assert_identical([first["bf16"][2], resumed["bf16"][2]])
    assert_identical([first["fp32"][2], resumed["there and back"][2]])
    assert resumed["fp32"][0] != "fp32" and "no longer fits" in resumed["fp32"][1][0]
    assert resumed["offload"][0] == "fp32" and "DetonationPlugin(memory='offload')" in resumed["offload"][1][0]
    assert pinned[0] == "fp32" and "the script asks for another" in pinned[1][0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(20, length=9))


@pytest.mark.quick
def test_the_largest_batch_comes_from_the_longest_rows_as_they_are_collated():
    def padded_and_cut(features):
        torch.rand(1)
        longest = max(len(each["input_ids"]) for each in features)
        return {"input_ids": torch.zeros(2 * len(features), min(longest, 40), dtype=torch.int64)}

    shapes, data = shapes_of(language_model()), [*rows(30, length=8), *rows(1, length=50)]
    state = torch.get_rng_state()

    def tokens_in(*args):
        return tokens_of(largest_batch(*args), shapes)

    assert tokens_in(data, padded_and_cut, 16) == (2 * 16 * 40, 40)
    assert torch.equal(state, torch.get_rng_state())
    assert tokens_in(data, DataCollatorWithFlattening(), 3) == (66, 66)
    assert tokens_in(data, DataLoader(data).collate_fn, 4) == (200, 50)  # which fails on unequal rows
    assert tokens_in(Stream(), DataLoader(data).collate_fn, 4) == (36, 9)
    assert largest_batch([{"prompt": "Why?"}], list, 4) is largest_batch(None, None, 1) is None
