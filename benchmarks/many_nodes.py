"""How the exchange grows with the nodes, measured and as `plan` models it: `make benchmark-many_nodes`.

1. Real processes, each in its own namespace. They only step the optimizer, on a link so slow that it, and not the
   cores that they share, sets the time.
2. One process merges real payloads of up to 256 replicas.
3. The model, for clusters that do not fit here.
"""

import math
import statistics
import time
from argparse import ArgumentParser

import network
import torch
import torch.distributed as dist
from ranks import llama
from team import Team

from hf_detonation import FlexDeMo
from hf_detonation.cli import costs
from hf_detonation.compression import wire
from hf_detonation.compression.kernels.contract import Shard
from hf_detonation.compression.kernels.cpu import CpuKernel
from hf_detonation.compression.update_rules import RULES, Rates
from hf_detonation.config.settings import resolve
from hf_detonation.replicators import build_replicator

CPU, SHAPE, MBIT = torch.device("cpu"), (1024, 1024), 5
EXCHANGES = {"demo": {"method": "demo"}, "random": {"replicator": "random"}}


def step_optimizer(pause, settings):
    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.zeros(SHAPE))
    weight.grad = torch.randn(SHAPE, generator=torch.Generator().manual_seed(dist.get_rank()))
    optimizer = FlexDeMo([weight], lr=1e-3, **settings)
    while True:
        pause()
        optimizer.step()


def on_real_processes(sizes):
    print(f"{math.prod(SHAPE) / 1e6:.1f}M parameters at {MBIT} Mbit/s\n")
    print("| Replicator | Nodes | MB per step and node | Model | Step, s | Model | With 50 ms of delay, s | Model |")
    print("|---" * 8 + "|")
    for nodes in sizes:
        net = network.Network(nodes, burst_bytes=3100)
        for name, settings in EXCHANGES.items():
            net.shape(MBIT, 50)  # first, since TCP sizes its window by the shortest round trip that it has seen
            cells, work = [], costs.measure_work(settings, nodes, CpuKernel(), CPU)
            with Team(net, nodes, 1, step_optimizer, settings) as team:
                team.take(1)
                for delay_ms in (50, 0):
                    net.shape(MBIT, delay_ms)
                    own = team.take(3, skip=3)
                    cluster = costs.Cluster(nodes, 1, 0.0, 1e6 * MBIT, 2 * delay_ms / 1000)
                    model = costs.cost_of([SHAPE], settings, cluster, work)
                    cells[:0] = statistics.median(own.seconds), model.step_seconds
            cells[:0] = own.bytes_sent / 3e6, model.bytes_per_step / 1e6
            print(f"| `{name}` | {nodes} |", " | ".join(f"{cell:.3f}" for cell in cells), "|", flush=True)
        net.close()


def merging():
    print("\n| Replicas | Checking and merging, ns per parameter | Per further replica | Encoding too | Model |")
    print("|---" * 5 + "|")
    kernel, replicator, entries = CpuKernel(), build_replicator(resolve({})), math.prod(SHAPE)
    (bucket,) = replicator.plan({0: SHAPE}, kernel.piece_entries)
    shard = Shard(torch.zeros(SHAPE), None, torch.zeros(entries), (), RULES["sign"], Rates(1e-3, 1.0))
    payloads, encoding = torch.stack([wire.new_payload(bucket.payload_bytes, CPU) for _ in range(256)]), []
    for payload in payloads:
        shard.gradient = torch.randn(SHAPE)
        shard.momentum.zero_()
        began = time.perf_counter()
        replicator.encode(kernel, bucket, {0: shard}, payload, 0)
        wire.close(payload, 0, 0, summed=False)
        encoding.append(time.perf_counter() - began)
    last = None
    for replicas in (2, 8, 32, 64, 256):
        seconds = []
        for _ in range(9):
            began = time.perf_counter()
            wire.read_gathered(payloads[:replicas])
            replicator.apply(kernel, bucket, {0: shard}, payloads[:replicas], 0, replicas)
            seconds.append(time.perf_counter() - began)
        own = 1e9 * statistics.median(seconds) / entries
        further = f"{(own - last[1]) / (replicas - last[0]):.2f}" if last else ""
        model = 1e9 * costs.measure_work({}, replicas, kernel, CPU).exchange
        whole, last = own + 1e9 * statistics.median(encoding) / entries, (replicas, own)
        print(f"| {replicas} | {own:.1f} | {further} | {whole:.1f} | {model:.1f} |", flush=True)


def modelled():
    sizes, methods = (2, 8, 64, 256), EXCHANGES | {name: {"method": name} for name in ("sparseloco", "diloco")}
    print("\nThe 13M Llama, with a step of 1 s, at 100 Mbit/s and a round trip of 20 ms: modelled seconds per step\n")
    print("| |", " | ".join(f"{nodes} nodes" for nodes in sizes), "|\n" + "|---" * (len(sizes) + 1) + "|")
    with torch.device("meta"):
        shapes = [tuple(parameter.shape) for parameter in llama(512, 4).parameters()]
    for name, settings in methods.items():
        works = {nodes: costs.measure_work(settings, nodes, CpuKernel(), CPU) for nodes in sizes}
        found = [costs.cost_of(shapes, settings, costs.Cluster(n, 1, 1.0, 1e8, 0.02), works[n]) for n in sizes]
        print(f"| `{name}` |", " | ".join(f"{cost.step_seconds:.2f}" for cost in found), "|", flush=True)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[4, 8, 16, 32], help="of real processes")
    arguments = parser.parse_args()
    network.isolate()
    torch.set_num_threads(1)
    on_real_processes(arguments.nodes)
    merging()
    modelled()


if __name__ == "__main__":
    main()
