"""The back end for nodes that round differently: right, and the same to the bit however a device orders its sums."""

from contextlib import nullcontext

import pytest
import torch
from back_ends import CPU, KERNELS, SGD, compress
from torch.overrides import TorchFunctionMode

from hf_detonation.compression.kernels.contract import Merge, Shard
from hf_detonation.compression.kernels.mixing import trial
from hf_detonation.compression.kernels.portable import TorchKernel
from hf_detonation.compression.kernels.portable.exact import ExactKernel

pytestmark = pytest.mark.quick


class OtherOrder(TorchFunctionMode):
    """Adds up every product and every sum of floats backwards, one term at a time."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("matmul", "__matmul__", "bmm"):
            left, right = args
            result = sum(left[..., i, None] * right[..., i, None, :] for i in reversed(range(left.shape[-1])))
            return kwargs["out"].copy_(result) if "out" in kwargs else result
        if name == "sum" and args[0].is_floating_point() and args[1:]:
            args = args[0].flip(args[1]), *args[1:]
        return function(*args, **kwargs)


def direction(kernel, shape, chunk, merge, size, mode=nullcontext):
    common = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    payloads = []
    for replica in range(1, 4):
        own = size * (common + torch.randn(shape, generator=torch.Generator().manual_seed(replica)))
        bucket, _, payload = compress(TorchKernel(CPU), shape, gradient=own, chunk=chunk, topk=chunk * chunk // 4)
        payloads.append(payload)
    shard = Shard(torch.zeros(shape), None, None, [], *SGD)
    with mode():
        kernel.apply_blocks(bucket, {0: shard}, torch.stack(payloads), True, merge)
    return shard.weight


@pytest.mark.parametrize("merge", Merge)
@pytest.mark.parametrize(("shape", "chunk", "size"), [((70, 130), 64, 1.0), ((256, 256), 256, 1e-8), ((200,), 8, 1e9)])
def test_it_gives_the_fast_kernels_direction_with_bits_that_no_order_changes(shape, chunk, size, merge):
    fast = KERNELS["cpu"]()
    exact = ExactKernel(CPU, fast)
    ours, expected = direction(exact, shape, chunk, merge, size), direction(fast, shape, chunk, merge, size)
    # 22 bits of a block's largest coefficient, and 16 in the factor of `agreement`.
    torch.testing.assert_close(ours, expected, atol=3e-5 * expected.abs().max().item(), rtol=0)
    assert ours.numpy().tobytes() == direction(exact, shape, chunk, merge, size, OtherOrder).numpy().tobytes()


def test_that_other_order_does_change_the_plain_back_ends_bits():
    plain = [direction(TorchKernel(CPU), (70, 130), 64, Merge.ALL, 1.0, mode) for mode in (nullcontext, OtherOrder)]
    assert not torch.equal(*plain)


def test_the_trial_tells_back_ends_apart_and_repeats():
    sums = [trial(kind(), CPU) for kind in KERNELS.values() for _ in range(2)]
    assert sums[0] == sums[1] != sums[2] == sums[3]


@pytest.mark.gpu
def test_a_gpu_gives_the_bits_of_a_cpu():
    cuda = torch.device("cuda")
    assert trial(ExactKernel(cuda, TorchKernel(cuda)), cuda) == trial(ExactKernel(CPU, TorchKernel(CPU)), CPU)
