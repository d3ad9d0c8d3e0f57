"""Our patches do what they are for, so that an upgrade of another library fails here, by name."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DistributedType
from processes import run
from training import language_model

from hf_detonation import DetonationPlugin, FlexDeMo
from hf_detonation._upstream import accelerate_internals, model_internals, torch_internals


def test_bitsandbytes_has_the_switch_for_its_inference_layout():
    assert hasattr(pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64), "support_avx512bf16_for_cpu")


def prepare_and_watch():
    assert accelerate_internals.existing_device() is None and not accelerate_internals.accelerator_state()
    plugin = DetonationPlugin()
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    optimizer = FlexDeMo(model, lr=0.1)
    _, wrapper = accelerator.prepare(model, optimizer)
    assert accelerator.prepare(wrapper) is wrapper
    assert accelerate_internals.prepared(accelerator)[:2] == ([model], [wrapper])
    assert accelerate_internals.accelerator_state()["fsdp_plugin"] is plugin
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    return accelerator.distributed_type, accelerator.is_fsdp2, accelerator.device.type, accelerator.num_processes


@pytest.mark.parametrize("processes", [1, 2])
def test_accelerate_runs_fsdp2_on_cpu_and_knows_what_we_prepared(processes):
    assert set(run(prepare_and_watch, per_node=processes)) == {(DistributedType.FSDP, True, "cpu", processes)}


def test_models_name_their_blocks_and_compiled_ones_unwrap():
    model = language_model()
    assert model_internals.block_class_names(torch.nn.Sequential(model)) == {"LlamaDecoderLayer"}
    assert torch_internals.uncompiled(torch.compile(model)) is model


def test_a_callback_runs_after_the_backward_pass():
    weight, seen = torch.ones(2, requires_grad=True), []
    (loss,) = torch_internals.tensors_in(transformers.modeling_outputs.CausalLMOutput(loss=weight.sum()))
    loss.register_hook(lambda _: torch_internals.after_backward(lambda: seen.append(weight.grad.tolist())))
    loss.backward()
    assert seen == [[1, 1]]


def save_on_every_rank():
    DetonationPlugin()
    model, folder = language_model(), f"rank{torch.distributed.get_rank()}"
    with model_internals.saving_on_this_rank(model):
        model.save_pretrained(folder)
    return type(transformers.AutoModelForCausalLM.from_pretrained(folder)).__name__


def test_any_rank_can_save():
    assert run(save_on_every_rank, nodes=2) == ["LlamaForCausalLM"] * 2
