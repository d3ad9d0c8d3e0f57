"""Messages between pairs must behave as the collectives that they stand for."""

import copy
import gc
import time

import torch
import torch.distributed as dist
from processes import assert_all_refuse, attempt, rank, run
from torch import nn

from hf_detonation import FlexDeMo
from hf_detonation.distributed import launcher
from hf_detonation.distributed.channel import Channel
from hf_detonation.distributed.waiting import OTHER_NODES


def roll_back_amid_an_exchange():
    dist.init_process_group("gloo")
    weight = nn.Parameter(torch.ones(512, 512))
    optimizer = FlexDeMo(
        [weight], lr=0.01, method="demo", replicator="full", value_bits=16, delay=1, timeout_seconds=20
    )

    def train(lag):
        for step in range(2):
            weight.grad = torch.randn(512, 512, generator=torch.Generator().manual_seed(2 * step + rank()))
            time.sleep(lag * step * rank())
            optimizer.step()

    train(0)
    state, saved = copy.deepcopy(optimizer.state_dict()), weight.detach().clone()
    ends = []
    for is_interrupted in (True, False):
        if is_interrupted:
            train(0.5)
        optimizer.load_state_dict(copy.deepcopy(state))
        weight.data.copy_(saved)
        gc.collect()
        train(0)
        optimizer.finish()
        ends.append(weight.detach().clone())
    return saved, ends


def test_an_exchange_that_is_given_up_does_not_block_the_next():
    (saved, ends), (_, others) = run(roll_back_amid_an_exchange, nodes=2)
    assert all(torch.equal(ends[0], each) for each in ends + others) and not torch.equal(saved, ends[0])


def wait_under_changed_timeouts():
    dist.init_process_group("gloo")
    results = []
    for lane, timeouts in enumerate([(2, 60), (60, 1)]):
        group = [launcher.own_group([[0, 1]], seconds, "gloo", str(lane)) for seconds in timeouts][-1]
        time.sleep(3 * rank())
        payload = torch.full((1 << 16,), rank(), dtype=torch.uint8)
        results.append(attempt(lambda: Channel(group, OTHER_NODES).start_exchange_of(payload).wait()))  # noqa: B023
        dist.barrier()
    return results


def test_a_later_timeout_holds():
    patient, impatient = run(wait_under_changed_timeouts, nodes=2)[0]
    assert patient[:, 0].tolist() == [0, 1]
    assert_all_refuse([impatient], "No answer from", kind="RuntimeError")
