"""Faults at random moments, each followed by a restart: `make benchmark-soak`. Needs Linux and iproute2.

No process may hang. Every other run has `full_determinism`, and must end with the weights of an undisturbed one, bit
for bit. In the rest the survivors save their last step, and the replicas must end identical. The seed fixes the faults,
their victims and their steps; the moment within a step also depends on the machine.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import cycle
from pathlib import Path

from soak_nodes import SAVE_STEPS, SHARDS, STEPS, TIMEOUT_SECONDS, Hang, Nodes

METHODS = [
    "--method adaptive_demo",
    "--method adaptive_demo --delay 1",
    "--method adaptive_demo --merge_in_stages true",
    "--method adaptive_demo --merge_in_stages true --delay 1",
    "--method muon_demo --sync_every 3",
    "--method demo",
    "--method demo --update muon --value_bits 2 --delay 1",
    "--method dense",
    "--method demo --replicator random --update sign_adamw --delay 2",
    "--method streaming_diloco --sync_every 4",
    "--method sparseloco --sync_every 5",
]
FAULTS_PER_RUN = 5
STEP_SECONDS, SAVE_SECONDS, START_SECONDS = 0.1, 0.05, 1.5  # rough, to spread the moments
HANG_SECONDS = 10 * TIMEOUT_SECONDS


class Faults:
    """Each method strikes a started run, waits for all to end, and says whether the fault fired."""

    NAMES = (
        *("kill", "kill_amid_a_save", "kill_at_start_up", "sigterm", "ctrl_c", "cut_link"),
        *("damaged_file", "full_disk", "slow_callback", "foreign_checkpoint"),
    )

    def __init__(self, nodes, chance):
        self.nodes, self.chance, self.damaged = nodes, chance, set()
        self.seconds_to_end, self.planted = 0, Counter()

    def strike(self, name, step):
        self.victim = self.chance.randrange(len(self.nodes.workers))
        self.disk = self.nodes.disks[self.victim // SHARDS]
        self.moment, self.place = self.chance.random(), self.chance.random()
        self.damage = self.chance.choice(["flip", "cut", "remove"])
        if name != "kill_at_start_up":
            self.nodes.wait_until(lambda: self.nodes.step.value >= step)
            time.sleep(self.moment * STEP_SECONDS)
        return getattr(self, name)()

    def kill(self, number=signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(self.nodes.workers[self.victim].pid, number)
        return self._stopped()

    def kill_amid_a_save(self):
        earlier = self._saves_under_way()
        self.nodes.wait_until(lambda: self._saves_under_way() - earlier)
        time.sleep(self.place * SAVE_SECONDS)
        return self.kill() and bool(self._saves_under_way() - earlier)

    def kill_at_start_up(self):
        time.sleep(self.moment * START_SECONDS)
        return self.kill()

    def sigterm(self, number=signal.SIGTERM):
        return self.kill(number) and all(worker.exitcode == 143 for worker in self.nodes.workers)

    def ctrl_c(self):
        """Or a terminal that hangs up."""
        return self.sigterm(self.chance.choice([signal.SIGINT, signal.SIGHUP]))

    def slow_callback(self):
        """The others must wait for it. A kill then ends this start."""
        (order := self.nodes.root / f"stall{self.victim}").touch()
        step = self.nodes.step.value
        went_on = self.nodes.wait_until(lambda: not order.exists() and self.nodes.step.value > step + SAVE_STEPS)
        assert went_on or self.nodes.wait(HANG_SECONDS), "a slow callback has ended the run"
        self.kill()
        order.unlink(missing_ok=True)
        return went_on

    def foreign_checkpoint(self):
        """An earlier experiment's, where the run has yet to save. Without one of its own, it would resume that."""
        self.kill()
        if not (whole := self._whole_checkpoints()):
            return False
        step = int(whole[-1][1].rpartition("-")[2]) // SAVE_STEPS * SAVE_STEPS + 3 * SAVE_STEPS
        if (place := self.disk / f"run/checkpoint-{step}").exists():
            return False
        shutil.copytree(self.nodes.root / "foreign", place)
        self.planted[self.disk] += 1
        return True

    def check_planted(self):
        foreign = (self.nodes.root / "foreign/manifest.json").read_bytes()
        for disk, count in self.planted.items():
            assert [path.read_bytes() for path in disk.rglob("manifest.json")].count(foreign) == count, "one is lost"
        self.planted.clear()

    def cut_link(self):
        self.nodes.set_link(cut=True)
        fired = self._stopped()
        self.nodes.set_link(cut=False)
        return fired

    def damaged_file(self):
        """In the newest whole checkpoint, if there is another: without one, no resume can be exact."""
        self.kill()
        whole = self._whole_checkpoints()
        if len(whole) < 2:
            return False
        manifest, name = whole[-1]
        self.damaged.add(manifest)
        paths = sorted(path for path in (self.disk / "run" / name).iterdir() if path.is_file())
        path = paths[int(self.moment * len(paths))]
        data = bytearray(path.read_bytes())
        data[place := int(self.place * len(data))] ^= 16
        path.unlink()
        if self.damage != "remove":
            path.write_bytes(data if self.damage == "flip" else data[:place])
        return True

    def full_disk(self):
        """Leaves room for a part of a checkpoint. With `full_determinism` all stop; otherwise a kill follows."""
        log, said = self.nodes.root / f"log{self.victim}", "could not write"
        before = log.read_text().count(said)
        with (self.disk / "ballast").open("wb") as ballast:
            while shutil.disk_usage(self.disk).free > (room := int(self.place * 500_000)) + 4096:
                with suppress(OSError):
                    os.posix_fallocate(
                        ballast.fileno(), 0, ballast.seek(0, 2) + shutil.disk_usage(self.disk).free - room
                    )
        goes_on = self.nodes.wait_until(lambda: log.read_text().count(said) > before or time.sleep(0.05))
        fired = self.kill() if goes_on else self._stopped()
        (self.disk / "ballast").unlink()
        return fired

    def _stopped(self):
        began = time.monotonic()
        succeeded = self.nodes.wait(HANG_SECONDS)
        self.seconds_to_end = time.monotonic() - began
        return not succeeded

    def _saves_under_way(self):
        with suppress(FileNotFoundError):
            return set(self.disk.glob("run/*/.unfinished-*"))
        return set()

    def _whole_checkpoints(self):
        first, second = (
            {(path.read_bytes(), path.parent.name) for path in disk.glob("run/*/manifest.json")}
            for disk in self.nodes.disks
        )
        foreign = (self.nodes.root / "foreign/manifest.json").read_bytes()
        whole = [pair for pair in first & second if pair[0] not in (*self.damaged, foreign)]
        return sorted(whole, key=lambda pair: int(pair[1].rpartition("-")[2]))


def finish(nodes, flags, check=lambda: None):
    nodes.start(flags)
    if not nodes.wait(300):
        sys.exit(f"An undisturbed start failed. See the logs in {nodes.root}.")
    check()
    if not (nodes.root / "foreign").exists():
        shutil.copytree(nodes.disks[0] / f"run/checkpoint-{STEPS}", nodes.root / "foreign")
    for disk in nodes.disks:
        shutil.rmtree(disk / "run")
    return nodes.checksums()


def are_trained(ends):
    return all(own == ends[0] and own[0] != own[1] for own in ends)


def soak(nodes, seed, wanted):
    chance, expected = random.Random(seed), {flags: finish(nodes, flags) for flags in METHODS}
    assert all(map(are_trained, expected.values()))
    faults, fired, slowest, restarts = Faults(nodes, chance), Counter(), defaultdict(float), 0
    for runs, (method, exact) in enumerate(zip(cycle(METHODS), cycle([True, False])), 1):
        flags = f"{method} --full_determinism {exact}"
        for step in sorted(chance.sample(range(1, STEPS - SAVE_STEPS), FAULTS_PER_RUN)):
            nodes.start(flags)
            name = chance.choice(Faults.NAMES)
            fired[name] += faults.strike(name, step)
            slowest[name], restarts = max(slowest[name], faults.seconds_to_end), restarts + 1
        ends = finish(nodes, flags, faults.check_planted)
        if ends != expected[method] if exact else not are_trained(ends):
            sys.exit(f"Run {runs} ({flags}) ended with other weights. See the logs in {nodes.root}.")
        print(f"Run {runs} ({flags}) has the right weights; {fired.total()} faults have fired.", flush=True)
        if fired.total() >= wanted:
            break
    print(f"\n{fired.total()} faults fired in {restarts} restarts of {runs} runs. All ended right, and none hung.")
    said = "".join((nodes.root / f"log{rank}").read_text() for rank in range(0, len(nodes.workers), SHARDS))
    for outcome in ("This replica has saved", "its shard is missing", "a part of the weights", "could not be saved:"):
        print(f'Replicas that said "{outcome}": {said.count(outcome)}')
    print()
    print(f"| Fault | Fired | Longest until all had ended, s (the timeout is {TIMEOUT_SECONDS}) |\n|---|---|---|")
    for name in Faults.NAMES:
        print(f"| {name.replace('_', ' ').capitalize()} | {fired[name]} | {slowest[name]:.1f} |")


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--unshared", action="store_true", help="set by the soak, once it has its own namespaces")
    arguments = parser.parse_args()
    if not arguments.unshared:
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", "--mount", sys.executable, *sys.argv, "--unshared"]
        )
    nodes = Nodes(Path(tempfile.mkdtemp(prefix="soak-")))
    try:
        soak(nodes, arguments.seed, arguments.faults)
    except Hang as hang:
        sys.exit(f"A hang: {hang}. See the logs in {nodes.root}.")
    finally:
        for worker in nodes.workers:
            worker.kill()


if __name__ == "__main__":
    main()
