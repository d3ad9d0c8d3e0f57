"""Whole steps of a 13M Llama on two nodes, over those with no link."""

import json
from pathlib import Path

import network
import torch
from ranks import llama
from team import Team

from hf_detonation.cli.planning import costs
from hf_detonation.cli.planning.shapes import sizes_of
from hf_detonation.cli.planning.timing import measure_work
from hf_detonation.compression.kernels.cpu import CpuKernel

from . import report
from .contenders import NO_LINK, OURS, PEERS, settings_of, train
from .turns import take_turns

WARM_UP = 3


def add_flags(add):
    add("--shards", type=int, nargs="+", default=[1], help="processes per node")
    add("--mbit", type=int, nargs="+", default=[1000, 100, 10])
    add("--delay_ms", type=int, nargs="+", default=[0, 50], help="in each direction")
    add("--only", nargs="+", choices=[*OURS, *PEERS], default=[*list(OURS)[:3], *PEERS])
    add("--width", type=int, default=512)
    add("--layers", type=int, default=4)
    add("--tokens", type=int, default=512, help="per step and node")
    add("--steps", type=int, default=4, help="per turn; fewer on a slow link, and a whole round of local steps")
    add("--precision", type=float, default=0.02, help="the half-width of an interval at which a cell ends, as a share")
    add("--seconds", type=float, default=120, help="after which a cell ends anyway, if it has had three turns")
    add("--output", type=Path, default=Path("runs/link"), help="results there are kept, and not measured again")


def measure(net, team, alone, name, links, arguments):
    settings, most = settings_of(name), arguments.steps
    every, delay = settings["sync_every"], settings["delay"]
    team.take(WARM_UP)
    free = team.take(1)
    for mbit, delay_ms in links:
        net.shape(mbit, delay_ms)
        expected = free.seconds[0] + 8 * free.bytes_sent / (1e6 * mbit)
        steps = every if every > 1 else max(1, min(most, int(2 * most * free.seconds[0] / expected)))
        # After a pause TCP needs a step to find the rate, unless the step is long enough to hide that.
        skip = delay or int(every == 1 and steps > 1)
        figures = take_turns(team, alone, steps, skip, most, arguments.precision, arguments.seconds)
        yield {"mbit": mbit, "delay_ms": delay_ms} | figures


def run(arguments):
    net, sizes = network.Network(2), (arguments.width, arguments.layers, arguments.tokens)
    with torch.device("meta"):
        model = sizes_of(llama(*sizes[:2]))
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
                work = name in OURS and measure_work(OURS[name], 2, CpuKernel(), torch.device("cpu"))
                with Team(net, 2, shards, train, name, *sizes) as team:
                    for row in measure(net, team, alone, name, links, arguments):
                        if work:
                            link = 1e6 * row["mbit"], 2 * row["delay_ms"] / 1000
                            cluster = costs.Cluster(2, shards, row["no_link_seconds"], *link)
                            row["plan"] = costs.cost_of(model, OURS[name], cluster, work)._asdict()
                        rows.append({"name": name, "shards": shards} | row)
                        with path.open("a") as file:
                            print(json.dumps(rows[-1]), file=file)
                        print(report.line(rows[-1]), flush=True)
    tables = report.tables(rows)
    path.with_suffix(".md").write_text(tables)
    report.plot(rows, path.with_suffix(".png"))
    print(f"\n{tables}\nWrote {path.with_suffix('.md')} and {path.with_suffix('.png')}.")
