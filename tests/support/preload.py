"""What the fork server does once, so that no worker has to. Only the server imports this.

Workers inherit all of it. So it starts no thread, touches no GPU, and builds no process group or Accelerate state.
"""

import gc
import traceback
from importlib import import_module

import torch

FAMILIES = (
    *("bert", "clip", "distilbert", "gpt2", "llama", "m2m_100"),
    *("mixtral", "olmo2", "opt", "resnet", "t5", "vit"),
)
MODULES = (
    *("hf_detonation.trainer", "hf_detonation.data", "datasets", "evaluate", "peft", "pytest", "scipy.fft"),
    *("transformers.trainer_seq2seq", "torch._inductor.compile_fx"),
    *(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES),
)
# Importing these sets CUDA up where there is a GPU, and a fork could then not use it.
WITHOUT_A_GPU = ("bitsandbytes", "peft.tuners.lora.bnb", "trl.trainer.sft_trainer")


def load_kernels():
    import_module("hf_detonation.compression.kernels.cpu").CpuKernel()


def prepare(step, *args):
    """A step that fails must fail only the tests that need it."""
    try:
        step(*args)
    except Exception:
        traceback.print_exc()


for name in MODULES + (() if torch.cuda.device_count() else WITHOUT_A_GPU):
    prepare(import_module, name)
prepare(load_kernels)
gc.freeze()  # or a worker's collections would walk, and so copy, all of this
