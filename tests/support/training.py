"""Small real models, real English, and what every run must show."""

from functools import cache
from pydoc_data.topics import topics

import torch
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

from hf_detonation.compression.kernels.portable import TorchKernel
from hf_detonation.optimizer import flexdemo

ENGLISH = "\n".join(topics[name] for name in sorted(topics))
# Sizes that no chunk and no shard size divides.
SIZES = {"vocab_size": 131, "hidden_size": 68, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "llama": {"intermediate_size": 97, "num_key_value_heads": 2},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mixtral": {"intermediate_size": 36, "num_key_value_heads": 2, "num_local_experts": 5},
    "opt": {"ffn_dim": 97, "word_embed_proj_dim": 68, "layerdrop": 0.3},
}


def language_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **(SIZES | FAMILIES[family] | changes))
    return AutoModelForCausalLM.from_config(config)


@cache
def _tokens():
    return torch.frombuffer(bytearray(" ".join(ENGLISH.split()), "ascii", "ignore"), dtype=torch.uint8).long()


def rows(count, start=0, length=32):
    blocks = _tokens().unfold(0, length, length)[start : start + count]
    return [{"input_ids": block.clone(), "labels": block.clone()} for block in blocks]


def batch(count, start=0):
    return torch.utils.data.default_collate(rows(count, start))


def arguments(**changes):
    defaults = {
        "output_dir": "out",
        "max_steps": 12,
        "learning_rate": 3e-3,
        "per_device_train_batch_size": 2,
        "logging_steps": 4,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return TrainingArguments(**(defaults | changes))


def weights(model):
    """Whole copies of the trainable parameters, as this replica has them."""
    return {name: whole(parameter) for name, parameter in model.named_parameters() if parameter.requires_grad}


def whole(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.to("cpu", copy=True)


def assert_identical(everyone):
    for other in everyone[1:]:
        assert other.keys() == everyone[0].keys()
        for name, weight in everyone[0].items():
            assert torch.equal(weight, other[name]), name


def assert_trained(before, everyone):
    """Every trainable tensor has moved and is finite, and the replicas are bit-identical."""
    assert_identical(everyone)
    assert before and before.keys() == everyone[0].keys()
    for name, weight in everyone[0].items():
        assert weight.isfinite().all() and not torch.equal(weight, before[name].float()), name


def use_kernel(name):
    """In a worker process: the back end is otherwise chosen automatically."""
    if name == "torch":
        use_kernel_class(TorchKernel)


def use_kernel_class(kind):
    flexdemo.choose_kernel = lambda device, world: kind(device)
