"""Pins the private upstream names and behaviours that we lean on, so that an upgrade fails here, by name."""

import inspect

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DistributedType
from processes import run
from training import language_model

from hf_detonation import DetonationPlugin, DetonationTrainer, FlexDeMo
from hf_detonation._upstream import _compat

OUR_OWN = {
    *("_timeout_seconds", "_resumed", "_replayed", "_choose_checkpoint", "_facts_of_run", "_rows_per_batch"),
    *("_end_epoch", "_save_run", "_begin", "_exit_if_terminated", "_run", "_detonation", "_check_mesh"),
    *("_step_without_padding", "_share_buffers", "_weight", "_inputs_seen", "_all_flos", "_count_labels"),
    *("_count_inputs", "_divides_whole_loss", "_next_batches"),
}


def test_what_the_trainer_overrides_exists():
    ours = [kind for kind in DetonationTrainer.__mro__ if kind.__module__.startswith("hf_detonation")]
    names = {name for kind in ours for name in vars(kind) if not name.startswith("__")}
    assert {name for name in names if not hasattr(transformers.Trainer, name)} == OUR_OWN


def test_what_the_trainer_calls_exists():
    assert list(inspect.signature(transformers.Trainer._save).parameters) == ["self", "output_dir", "state_dict"]
    assert "epoch=epoch" in inspect.getsource(transformers.Trainer._inner_training_loop)
    assert hasattr(transformers.Trainer, "_get_output_dir") and hasattr(transformers.Trainer, "_push_from_checkpoint")
    for name in ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged"):
        assert f"self.{name} = " in inspect.getsource(transformers.Trainer._inner_training_loop)
    assert "nested_gather(tr_loss" in inspect.getsource(transformers.Trainer._maybe_log_save_evaluate)
    assert "self.accelerator.gather(" in inspect.getsource(transformers.Trainer._track_num_input_tokens)
    assert "self._unscale_grads_(" in inspect.getsource(torch.amp.GradScaler.unscale_)
    assert "_step_supports_amp_scaling" in inspect.getsource(torch.amp.GradScaler.step)


def test_bitsandbytes_has_the_switch_for_its_inference_layout():
    assert hasattr(pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64), "support_avx512bf16_for_cpu")


def prepare_and_watch():
    assert _compat.existing_device() is None and not _compat.accelerator_state()
    plugin = DetonationPlugin()
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    optimizer = FlexDeMo(model, lr=0.1)
    _, wrapper = accelerator.prepare(model, optimizer)
    assert accelerator.prepare(wrapper) is wrapper
    assert _compat.prepared(accelerator)[:2] == ([model], [wrapper])
    assert _compat.accelerator_state()["fsdp_plugin"] is plugin
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    return accelerator.distributed_type, accelerator.is_fsdp2, accelerator.device.type, accelerator.num_processes


@pytest.mark.parametrize("processes", [1, 2])
def test_accelerate_runs_fsdp2_on_cpu_and_knows_what_we_prepared(processes):
    assert set(run(prepare_and_watch, per_node=processes)) == {(DistributedType.FSDP, True, "cpu", processes)}


def test_models_name_their_blocks_and_compiled_ones_unwrap():
    model = language_model()
    assert _compat.block_class_names(torch.nn.Sequential(model)) == {"LlamaDecoderLayer"}
    assert _compat.uncompiled(torch.compile(model)) is model


def test_a_callback_runs_after_the_backward_pass():
    weight, seen = torch.ones(2, requires_grad=True), []
    (loss,) = _compat.tensors_in(transformers.modeling_outputs.CausalLMOutput(loss=weight.sum()))
    loss.register_hook(lambda _: _compat.after_backward(lambda: seen.append(weight.grad.tolist())))
    loss.backward()
    assert seen == [[1, 1]]


def save_on_every_rank():
    DetonationPlugin()
    model, folder = language_model(), f"rank{torch.distributed.get_rank()}"
    with _compat.saving_on_this_rank(model):
        model.save_pretrained(folder)
    return type(transformers.AutoModelForCausalLM.from_pretrained(folder)).__name__


def test_any_rank_can_save():
    assert run(save_on_every_rank, nodes=2) == ["LlamaForCausalLM"] * 2
