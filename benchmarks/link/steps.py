"""Whole training steps on a rate-limited link, against no link and against the peers: `make benchmark-link`.

A run with no link sleeps beside each contender, and takes a few steps between any two of its measurements. Each ratio
is over those neighbours, so a machine that speeds up or slows down does not bend it.
"""

import json
import statistics
from argparse import ArgumentParser
from pathlib import Path

import network
import torch
from ranks import llama
from team import Team

from hf_detonation.cli import costs
from hf_detonation.compression.kernels.cpu import CpuKernel
from hf_detonation.config.settings import resolve

from . import report
from .contenders import NO_LINK, OURS, PEERS, train

WARM_UP = 3


def parse():
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shards", type=int, nargs="+", default=[1, 2], help="processes per node")
    add("--mbit", type=int, nargs="+", default=[1000, 100, 10])
    add("--delay_ms", type=int, nargs="+", default=[0, 50], help="in each direction")
    add("--only", nargs="+", choices=[*OURS, *PEERS], default=[*list(OURS)[:3], *PEERS])
    add("--width", type=int, default=512)
    add("--layers", type=int, default=4)
    add("--tokens", type=int, default=512, help="per step and node")
    add("--steps", type=int, default=4, help="per measurement; fewer on a slow link, and a whole round of local steps")
    add("--output", type=Path, default=Path("runs/link"), help="results there are kept, and not measured again")
    return parser.parse_args()


def measure(net, team, alone, name, links, most_steps):
    settings = resolve(OURS.get(name, {}))
    every, skip = settings["sync_every"], settings["delay"]
    team.take(WARM_UP)
    free, before = team.take(1), alone.take(2).seconds
    for mbit, delay_ms in links:
        net.shape(mbit, delay_ms)
        expected = free.seconds[0] + 8 * free.bytes_sent / (1e6 * mbit)
        steps = every if every > 1 else max(1, min(most_steps, int(2 * most_steps * free.seconds[0] / expected)))
        # TCP needs a step to find a new rate, unless the step is long enough to hide that.
        own = team.take(steps, skip=skip or int(every == 1 and steps > 1))
        after = alone.take(max(2, most_steps // 2))
        seconds = statistics.mean(own.seconds) if every > 1 else statistics.median(own.seconds)
        figures = {"seconds": seconds, "no_link_seconds": statistics.median(before + after.seconds)}
        figures |= {"bytes": own.bytes_sent / steps, "memory": own.memory_bytes, "no_link_memory": after.memory_bytes}
        before = after.seconds
        yield {"mbit": mbit, "delay_ms": delay_ms} | figures


def main():
    arguments = parse()
    network.isolate()
    torch.set_num_threads(1)
    net, sizes = network.Network(2), (arguments.width, arguments.layers, arguments.tokens)
    with torch.device("meta"):
        shapes = [tuple(parameter.shape) for parameter in llama(*sizes[:2]).parameters()]
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / "{}x{}-{}.jsonl".format(*sizes)
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    for shards in arguments.shards:
        with Team(net, 2, shards, train, NO_LINK, *sizes) as alone:
            alone.take(WARM_UP)
            for name in arguments.only:
                done = {
                    (row["mbit"], row["delay_ms"]) for row in rows if (row["name"], row["shards"]) == (name, shards)
                }
                # The longest delay first: for a while, TCP sizes its window by the shortest round trip it has seen.
                delays = sorted(arguments.delay_ms, reverse=True)
                links = [(mbit, ms) for ms in delays for mbit in arguments.mbit if (mbit, ms) not in done]
                if not links:
                    continue
                net.shape(None, links[0][1])
                planned = name in OURS and resolve(OURS[name])["update"] != "muon"  # the model does not know Muon
                work = planned and costs.measure_work(OURS[name], 2, CpuKernel(), torch.device("cpu"))
                with Team(net, 2, shards, train, name, *sizes) as team:
                    for row in measure(net, team, alone, name, links, arguments.steps):
                        if work:
                            link = 1e6 * row["mbit"], 2 * row["delay_ms"] / 1000
                            cluster = costs.Cluster(2, shards, row["no_link_seconds"], *link)
                            row["plan"] = costs.cost_of(shapes, OURS[name], cluster, work)._asdict()
                        rows.append({"name": name, "shards": shards} | row)
                        with path.open("a") as file:
                            print(json.dumps(rows[-1]), file=file)
                        print(report.line(rows[-1]), flush=True)
    tables = report.tables(rows)
    path.with_suffix(".md").write_text(tables)
    report.plot(rows, path.with_suffix(".png"))
    print(f"\n{tables}\nWrote {path.with_suffix('.md')} and {path.with_suffix('.png')}.")


if __name__ == "__main__":
    main()
