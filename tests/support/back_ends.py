"""The back ends that run on a CPU, and one tensor's way through them."""

import torch

from hf_detonation.compression import wire
from hf_detonation.compression.buckets import Block, plan_blocks
from hf_detonation.compression.kernels import cpu
from hf_detonation.compression.kernels.contract import Shard
from hf_detonation.compression.kernels.portable import TorchKernel
from hf_detonation.compression.update_rules import Rates, Rule

CPU = torch.device("cpu")
KERNELS = {"cpu": cpu.CpuKernel, "torch": lambda: TorchKernel(CPU)}
SGD = Rule(), Rates(1.0, 1.0)


def compress(kernel, shape, *, gradient=None, momentum=None, chunk=64, topk=32, bits=32, dct=True):
    shard = Shard(torch.zeros(shape), gradient, torch.zeros(shape).view(-1), [], *SGD)
    if momentum is not None:
        shard.momentum.copy_(momentum.view(-1))
    (bucket,) = plan_blocks({0: shape}, Block(chunk, chunk, topk, bits), topk, kernel.piece_entries)
    payload = wire.new_payload(bucket.payload_bytes, CPU)
    kernel.encode_blocks(bucket, {0: shard}, payload, dct, 1.0, 1.0)
    return bucket, shard, payload
