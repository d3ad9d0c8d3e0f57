"""The share of a Trainer's step that the guards take: `make benchmark-guards`.

Each guard is timed where it runs. Two runs, with and without guards, would differ by more through noise alone.
"""

import tempfile
import time
from collections import Counter
from functools import wraps

from ranks import english, llama, on_ranks
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from hf_detonation import DetonationTrainer
from hf_detonation.compression import wire
from hf_detonation.compression.kernels.cpu import CpuKernel
from hf_detonation.distributed import shard_link
from hf_detonation.distributed.channel import Channel
from hf_detonation.optimizer.exchange import drift
from hf_detonation.trainer.checkpoints.preemption import Preemption

STEPS, TOKENS = 2 * drift.STEPS_PER_CHECK, 512
GUARDS = {
    "Is the gradient finite": [(CpuKernel, "all_finite")],
    "Payload checksums": [(wire, "close"), (shard_link, "check_seals")],
    "Fingerprint of the weights": [(drift, "fingerprint_of")],
    "Agreeing on NaN and SIGTERM": [(Channel, "anywhere"), (Preemption, "start_poll"), (Preemption, "finish_polls")],
}


class Stopwatch(TrainerCallback):
    """Leaves out the first step, which connects and compiles, and the last, which finishes the run."""

    def __init__(self):
        self.seconds, self.running = Counter(), False
        for guard, functions in GUARDS.items():
            for owner, name in functions:
                setattr(owner, name, self.timed(guard, getattr(owner, name)))

    def timed(self, guard, function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            if not self.running:
                return function(*args, **kwargs)
            self.running, began = False, time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[guard] += time.perf_counter() - began
            self.running = True
            return result

        return wrapper

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step in (1, STEPS + 1):
            self.running = not self.running
            self.seconds["step"] = time.perf_counter() - self.seconds["step"]


def train(shards):
    stopwatch, model = Stopwatch(), llama(width=512, layers=4)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = TrainingArguments(
            folder, max_steps=STEPS + 2, per_device_train_batch_size=TOKENS // 128 // shards, **quiet
        )
        trainer = DetonationTrainer(model, args, train_dataset=english(128), callbacks=[stopwatch])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model.num_parameters(), stopwatch.seconds


def main():
    layouts = {(replicas, shards): on_ranks(replicas, shards, train, shards) for replicas, shards in ((2, 1), (1, 2))}
    print(f"{layouts[2, 1][0][0] / 1e6:.1f}M parameters, {TOKENS} tokens per step and node, {STEPS} steps\n")
    print("| Replicas x shards | Step, ms |", " | ".join(GUARDS), "| All guards |")
    print("|---" * (len(GUARDS) + 3) + "|")
    for (replicas, shards), results in layouts.items():
        seconds = sum((own for _, own in results), Counter())
        shares = [seconds[guard] / seconds["step"] for guard in GUARDS]
        cells = " | ".join(f"{share:.2%}" for share in (*shares, sum(shares)))
        print(f"| {replicas} x {shards} | {1000 * seconds['step'] / len(results) / STEPS:.0f} | {cells} |")


if __name__ == "__main__":
    main()
