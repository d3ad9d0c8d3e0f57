"""The time that each contender needs to reach AdamW's final loss, on a shaped link.

The task is the quality benchmark's pretraining, and each has the learning rate that was best for it there. One that
falls short starts again with a longer schedule, and only its last run counts. The clock stops for evaluation.
"""

import math
import time
from pathlib import Path

import network
import torch
import torch.distributed as dist
from quality.runs import Runs
from quality.tasks import TASKS
from quality.training import WARM_UP, batch_of, batches_of, evaluate, groups_of
from team import Team
from transformers import get_linear_schedule_with_warmup

from hf_detonation import FlexDeMo

from .contenders import DENSE_16, DILOCO, OURS, as_peer

TASK, POINTS = TASKS["pretraining"], 72
RATES = {
    DENSE_16: 1e-3,
    "adaptive_demo": 1e-3,
    "muon_demo": 8e-3,
    "PowerSGD, rank 4": 1e-3,
    "detonation, DeMo": 2e-3,
    DILOCO: 1e-3,
}


def add_flags(add):
    add("--mbit", type=int, default=100)
    add("--delay_ms", type=int, default=0, help="in each direction")
    add("--only", nargs="+", choices=list(RATES)[1:], default=list(RATES)[1:])
    add("--lengths", type=float, nargs="+", default=[1, 1.5, 2], help="of the schedules, over AdamW's")
    add("--dense", type=float, nargs=2, metavar=("SECONDS", "LOSS"), help="from an earlier race, to go on with it")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("runs/quality"), help="the data is kept there")


def train(pause, name, data_path, steps, seed, target, most_seconds):
    """The first process leaves the seconds and the loss with which it ended in a file."""
    dist.init_process_group("gloo")
    data, rank = torch.load(data_path, mmap=True), dist.get_rank()
    torch.manual_seed(seed)
    model = wrapped = TASK.model().train()
    batches = batches_of(data["train"], steps, TASK.batch)
    if name in OURS:
        groups = groups_of(model, TASK, rest={"update": "adamw"} if name == "muon_demo" else None)
        optimizer = FlexDeMo(groups, RATES[name], **OURS[name])
        step = lambda: optimizer.step()  # noqa: E731  # the scheduler replaces that method
    else:
        wrapped, optimizer, step = as_peer(name, model, groups_of(model, TASK), RATES[name])
    scheduler, seconds = get_linear_schedule_with_warmup(optimizer, round(WARM_UP * steps), steps), 0.0
    pause()
    for number in range(1, steps + 1):
        began = time.perf_counter()
        wrapped(**batch_of(data["train"], batches.popleft())).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step()
        if name in OURS and number == steps:
            optimizer.finish()
        scheduler.step()
        model.zero_grad()
        seconds += (time.perf_counter() - began) * (number > 1)  # the first step connects
        if number == steps or (number % (steps // POINTS) == 0 and 2 * number >= steps and target > -math.inf):
            loss, over = evaluate(model, data["test"])[0], torch.tensor(float(seconds > most_seconds))
            dist.all_reduce(over)
            if loss <= target or over:
                break
    if rank == 0:
        torch.save((seconds, number, loss), data_path.with_name("race.pt"))
    pause()


def run(arguments):
    net, data_path = network.Network(2), Runs(arguments.output).data_of("pretraining")
    net.shape(arguments.mbit, arguments.delay_ms)

    def timed(name, length, target, most_seconds):
        steps = round(length * TASK.steps / POINTS) * POINTS
        with Team(net, 2, 1, train, name, data_path, steps, arguments.seed, target, most_seconds) as team:
            team.take(1)
        return *torch.load(data_path.with_name("race.pt")), steps

    (dense, target), steps = arguments.dense or timed(DENSE_16, 1, -math.inf, math.inf)[::2], TASK.steps
    print(f"At {arguments.mbit} Mbit/s, AdamW ends with a test loss of {target:.3f}\n")
    print(f"| | Seconds | Over dense AdamW | Steps | Of a schedule of | Loss |\n{'|---' * 6}|")
    print(f"| {DENSE_16} | {dense:.1f} | 1 | {steps} | {steps} | {target:.3f} |", flush=True)
    for name in arguments.only:
        for length in arguments.lengths:
            seconds, steps, loss, schedule = timed(name, length, target, dense)
            if loss <= target or seconds > dense:
                break
        short = "" if loss <= target else "over "
        print(
            f"| {name} | {short}{seconds:.1f} | {short}{seconds / dense:.2f} | {steps} | {schedule} | {loss:.3f} |",
            flush=True,
        )
