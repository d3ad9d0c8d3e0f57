"""Whether scripts give the stock Trainer's result on every layout: `make benchmark-layouts`."""

import json
import os
import sys
import time
from argparse import ArgumentParser
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from scripts import ACTIONS, Checker, Script, draw_scripts
from scripts.checker import Unfit


def parse():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="scripts to compare")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--having", nargs="+", default=[], choices=ACTIONS, help="only scripts with one of these")
    parser.add_argument("--without", nargs="+", default=[], choices=ACTIONS, help="take these out of each script")
    parser.add_argument("--replay", help="run these scripts instead: JSON, or a file with a script on each line")
    parser.add_argument("--minimise-seconds", type=float, default=20, help="for each failure")
    parser.add_argument("--all-minimise-seconds", type=float, default=300, help="for all failures together")
    return parser.parse_args()


def chosen_scripts(options):
    if options.replay:
        text = options.replay if options.replay.startswith("{") else Path(options.replay).read_text()
        return [Script(**json.loads(line)) for line in text.splitlines() if line.strip()]
    return [
        script._replace(actions={name: each for name, each in script.actions.items() if name not in options.without})
        for script in draw_scripts(options.count * 5 // 4 + 5, options.seed)  # some will be unfit
        if not options.having or script.actions.keys() & options.having
    ]


def print_features(scripts):
    counts = Counter(feature for script in scripts for feature in script.features())
    print("\n| Feature | Scripts | Its rarest option |\n|---|---|---|")
    for name in sorted(each for each in counts if each.startswith(("model ", "layout "))):
        print(f"| {name} | {counts[name]} | |")
    for name, action in ACTIONS.items():
        options = [f"{option}={value}" for option, values in action.options.items() for value in values]
        rarest = min(options, key=lambda option: counts[f"{name} {option}"], default=None)
        print(f"| {name} | {counts[name]} | {f'{rarest}: ' + str(counts[f'{name} {rarest}']) if rarest else ''} |")


def main():
    options, began = parse(), time.monotonic()
    with suppress(AttributeError, OSError):  # as in the tests: gloo's threads would otherwise spin on a lock
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    compared, causes, unfit, failed = [], defaultdict(list), 0, 0
    spare_seconds = options.all_minimise_seconds
    with Checker() as checker:
        for number, script in enumerate(chosen_scripts(options), 1):
            if len(compared) == options.count:
                break
            try:
                faults = checker.faults(script)
                compared.append(script)
            except Unfit as error:
                faults, unfit = [], unfit + 1
                reason = str(error) if options.replay else str(error).strip().splitlines()[-1][:200]
                print(f"\nScript {number} is unfit for the stock Trainer: {reason}\n{script}", flush=True)
            failed += bool(faults)
            for fault in {each.kind: each for each in reversed(faults)}.values():
                start = time.monotonic()
                fault = checker.minimise(fault, min(options.minimise_seconds, spare_seconds))
                spare_seconds -= time.monotonic() - start
                causes[fault.kind, *sorted(fault.script.actions)].append(fault.script)
                shown = fault if options.replay else fault._replace(detail=fault.detail.strip().splitlines()[-1][:300])
                print(f"\nScript {number} fails. {shown}", flush=True)
            if number % 50 == 0:
                print(f"\n{number} scripts in {time.monotonic() - began:.0f} s, and {failed} failed.", flush=True)
    if not options.replay:
        print_features(compared)
    for (kind, *actions), failures in sorted(causes.items(), key=lambda cause: -len(cause[1])):
        print(f"\n{len(failures)} x {kind}, with {' and '.join(actions) or 'no action'}. For example:\n{failures[0]}")
    print(
        f"\nOf {len(compared)} scripts, {len(compared) - failed} agree with the stock Trainer, and {failed} do not. "
        f"{unfit} more were unfit for it. That took {time.monotonic() - began:.0f} s."
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
