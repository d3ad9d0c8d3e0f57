"""The kernel contract, over every back end."""

import os
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
import torch.distributed as dist
from back_ends import KERNELS, compress
from processes import rank, run, succeed
from triton_cases import faded_momentum_is_cleared, the_adaptive_step_follows_the_equations

from hf_detonation import FlexDeMo
from hf_detonation.compression.buckets import SPAN_ENTRIES, plan_spans
from hf_detonation.compression.kernels import cpu
from hf_detonation.compression.kernels.contract import Merge, Sampling, Shard
from hf_detonation.compression.kernels.positions import RANDOM, SLICING, STRIDING
from hf_detonation.compression.update_rules import RULES, Rates, Rule


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]()


def round_trip(kernel, gradient):
    bucket, shard, payload = compress(kernel, gradient.shape, gradient=gradient)
    kernel.apply_blocks(bucket, {0: shard}, payload[None], True, Merge.SENDERS)
    return payload, shard.momentum, shard.weight


@pytest.mark.quick
def test_selection_is_exact_and_ties_go_to_the_lowest_position(kernel):
    random = np.random.default_rng(0)
    for _ in range(400):
        chunk = int(random.choice([3, 8, 20, 64, 64, 64, 128, 256]))
        topk = int(min(chunk**2, random.choice([1, 5, 32, 128, 1000, 70000])))
        shape = (chunk, chunk) if random.random() < 0.6 else tuple(random.integers(1, chunk + 1, 2).tolist())
        values = [
            random.normal(size=shape),
            random.integers(-2, 3, shape),  # many ties
            random.normal(size=shape) * (random.random(shape) < 0.004),  # mostly zeros
            random.normal(size=shape) * 10.0 ** random.integers(-40, 10, shape),  # down to subnormals
            random.normal(size=shape) * (np.arange(shape[1]) == 0),  # one column
            np.zeros(shape),
        ][random.integers(6)].astype(np.float32)
        bucket, shard, payload = compress(kernel, shape, momentum=torch.from_numpy(values), chunk=chunk, topk=topk)
        keep = bucket.parts[0].block.keep
        sent, positions = reference.parse_record(payload.numpy().tobytes(), keep, 32, values.size)
        expected = np.sort(np.argsort(-np.abs(values), axis=None, kind="stable")[:keep])
        np.testing.assert_array_equal(positions, expected)
        np.testing.assert_array_equal(sent, values.flat[expected])
        values.flat[expected] = 0
        np.testing.assert_array_equal(shard.momentum.numpy(), values.ravel())


@pytest.mark.parametrize("height", [64, 16])
@pytest.mark.parametrize("topk", [1, 120, 2048])
def test_a_blocks_record_does_not_depend_on_its_neighbour(height, topk):
    """The CPU kernel starts each search from the last block's threshold."""
    kernel, random = KERNELS["cpu"](), torch.Generator().manual_seed(0)
    sizes = [1, 1, 1.05, 0.9, 2, 1e6, 1, 0, 0, 1, 1e-30, 1]
    blocks = [size * torch.randn(height, 64, generator=random) for size in sizes]
    blocks += [blocks[0], blocks[0], torch.ones(height, 64), torch.ones(height, 64)]  # the last are nearly all ties
    bucket, shard, payload = compress(kernel, (height, 64 * len(blocks)), gradient=torch.cat(blocks, 1), topk=topk)
    nbytes = bucket.parts[0].block.record.nbytes
    for number, block in enumerate(blocks):
        _, alone, record = compress(kernel, block.shape, gradient=block, topk=topk)
        assert torch.equal(payload[number * nbytes :][:nbytes], record[:nbytes])
        assert torch.equal(shard.momentum.view(len(blocks), -1)[number], alone.momentum)


@pytest.mark.parametrize("case", [the_adaptive_step_follows_the_equations, faded_momentum_is_cleared])
def test_a_case_of_the_triton_kernels(kernel, case):
    case(kernel)


@pytest.mark.parametrize("replicas", [1, 2, 64])
def test_a_merge_by_agreement_has_one_replicas_size_whether_they_agree_or_not(kernel, replicas):
    same, apart = torch.zeros(2, replicas, 64, 64)
    same[:, 0] = apart[range(replicas), range(replicas)] = 3.0
    for momenta in (same, apart):
        bucket, shard, _ = compress(kernel, (64, 64), topk=64)
        payloads = torch.stack([compress(kernel, (64, 64), momentum=own, topk=64)[2] for own in momenta])
        kernel.apply_blocks(bucket, {0: shard}, payloads, True, Merge.AGREEMENT)
        assert shard.weight.norm() == pytest.approx(24, rel=1e-5)


def test_a_zero_does_not_count_as_sent(kernel):
    bucket, shard, payload = compress(kernel, (64, 64), gradient=torch.ones(64, 64))
    silent = compress(kernel, (64, 64))[2]
    kernel.apply_blocks(bucket, {0: shard}, torch.stack([silent, payload, silent]), True, Merge.SENDERS)
    torch.testing.assert_close(shard.weight, -torch.ones(64, 64))


@pytest.mark.quick
def test_back_ends_read_each_others_payloads():
    gradient = torch.randn(700, 450, generator=torch.Generator().manual_seed(0))
    for writer, reader in (("cpu", "torch"), ("torch", "cpu")):
        payload, _, expected = round_trip(KERNELS[writer](), gradient)
        bucket, shard, _ = compress(KERNELS[reader](), gradient.shape)
        KERNELS[reader]().apply_blocks(bucket, {0: shard}, payload[None], True, Merge.SENDERS)
        assert torch.equal(shard.weight, expected)


def test_a_position_outside_its_block_is_refused(kernel):
    bucket, shard, payload = compress(kernel, (64, 64), gradient=torch.randn(64, 64))
    payload[bucket.parts[0].nbytes - 8 : bucket.parts[0].nbytes] = 0  # the marks
    with pytest.raises(RuntimeError, match=r"outside its block|out of bounds"):
        kernel.apply_blocks(bucket, {0: shard}, payload[None], True, Merge.SENDERS)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), -1e30])
@pytest.mark.parametrize("position", [0, 5_000_000, -1])
def test_one_bad_entry_is_found(kernel, bad, position):
    gradients = [torch.zeros(0), torch.full((3,), -1e9), torch.ones(5_000_003)]
    assert kernel.all_finite(gradients) and kernel.all_finite([])
    gradients[-1][position] = bad
    assert not kernel.all_finite(gradients)


def test_transforms_ignore_autocast_and_reduced_precision(kernel):
    gradient = torch.randn(200, 200)
    expected = round_trip(kernel, gradient)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert all(map(torch.equal, round_trip(kernel, gradient), expected))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("rule", [*RULES.values(), Rule(nesterov=True)], ids=[*RULES, "nesterov"])
def test_replicas_with_other_thread_counts_get_the_same_bits(kernel, rule):
    torch.manual_seed(0)
    gradient, before, results = torch.randn(1500, 1001), torch.get_num_threads(), []
    bucket, compressed, payload = compress(kernel, gradient.shape, gradient=gradient)
    (spans,) = plan_spans({0: gradient.shape})
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            moments = [torch.ones_like(gradient) for _ in rule.moments]
            shard = Shard(gradient.clone(), gradient, None, moments, rule, Rates(0.3, 0.9, 0.8, 0.9, 1e-3))
            kernel.apply_blocks(bucket, {0: shard}, payload[None], True, Merge.SENDERS)
            kernel.descend(spans, {0: shard})
            results.append([shard.weight, *moments])
            again = compress(kernel, gradient.shape, gradient=gradient)[1]
            torch.testing.assert_close(again.momentum, compressed.momentum)
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


STEP = """
import numpy, torch
from hf_detonation import FlexDeMo
from hf_detonation.compression.kernels.cpu.compiled import load_steps
from hf_detonation.distributed.agreement import checksum
weight = torch.nn.Parameter(torch.zeros(200, 150))
weight.grad = torch.from_numpy(numpy.random.default_rng(0).random((200, 150), dtype="float32") - 0.5)
FlexDeMo([weight], lr=0.1).step()
FlexDeMo([weight], lr=0.1, method="demo", update="adamw").step()
print(sum(len(step.stats.cache_misses) for step in vars(load_steps()).values()), checksum(weight))
"""


def step_in_new_interpreters(count, **environment):
    """For each, how many steps it compiled, and the checksum of its weights."""
    # With an empty PATH there is no compiler to be found.
    environment = os.environ | {"PATH": "", **environment}
    outputs = succeed(*[[sys.executable, "-W", "error::UserWarning", "-c", STEP]] * count, env=environment)
    return zip(*(output.split()[-2:] for output in outputs), strict=True)


@pytest.fixture(scope="module")
def first_start(tmp_path_factory):
    """Three processes, with an empty cache, on the plainest processor."""
    cache = tmp_path_factory.mktemp("cache")
    return list(step_in_new_interpreters(3, NUMBA_CACHE_DIR=str(cache), NUMBA_CPU_NAME="generic"))


def test_processes_that_start_at_once_compile_each_step_once(first_start):
    compiled, sums = first_start
    assert sum(map(int, compiled)) == len(vars(cpu.compiled.load_steps()))
    assert len(set(sums)) == 1


def test_the_cpu_kernel_gives_the_same_bits_on_the_plainest_processor(first_start, capsys):
    exec(STEP, {})
    assert capsys.readouterr().out.split()[-1] == first_start[1][0]


def step_without_numba_on_rank_1():
    dist.init_process_group("gloo")
    if rank() == 1:
        sys.modules["hf_detonation.compression.kernels.cpu"] = None
    weight = torch.nn.Parameter(torch.zeros(70, 70))
    weight.grad = torch.randn(70, 70, generator=torch.Generator().manual_seed(rank()))
    optimizer = FlexDeMo([weight], lr=0.1)
    with pytest.warns(UserWarning, match="CPU kernel does not work here") if rank() else nullcontext():
        optimizer.step()
    return optimizer.controls.schedule.kernel.name, weight.detach()


def test_a_replica_without_numba_falls_back_alone():
    names, weights = zip(*run(step_without_numba_on_rank_1, nodes=2), strict=True)
    assert names == ("cpu", "torch") and torch.equal(*weights) and weights[0].all()


@pytest.mark.parametrize(
    ("pattern", "rate", "bits"), [(RANDOM, 0.07, 1), (STRIDING, 0.3, 4), (SLICING, 0.3, 16), (SLICING, 1.0, 2)]
)
def test_spans_in_batches_give_the_bits_of_spans_one_by_one(pattern, rate, bits):
    shapes, results = {0: (1100, 1000), 1: (7,), 2: (7,)}, []
    for batch_entries in (1, 3 * SPAN_ENTRIES):
        kernel, chance, sampling = KERNELS["torch"](), torch.Generator().manual_seed(0), Sampling(pattern, 5)
        kernel._batch_entries, shards = batch_entries, {}
        for number, shape in shapes.items():
            weight, gradient, momentum, velocity = torch.randn((4, *shape), generator=chance)
            shards[number] = Shard(
                weight, gradient, momentum.view(-1), [velocity], Rule(nesterov=True), Rates(0.1, 0.9)
            )
        shards[0].marks = shards[0].weight[:, 0] > 0
        (bucket,) = plan_spans(shapes, rate, bits)
        payloads = torch.zeros((2, bucket.payload_bytes), dtype=torch.uint8)
        for payload in payloads:
            kernel.encode_spans(bucket, shards, payload, sampling, 0.9, 0.7)
        kernel.apply_spans(bucket, shards, payloads, sampling, 2)
        kernel.descend(bucket, shards)
        results.append([payloads, *(each for own in shards.values() for each in (own.weight, own.momentum))])
    assert all(map(torch.equal, *results))
