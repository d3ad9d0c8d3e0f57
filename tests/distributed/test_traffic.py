"""What really crosses between two nodes, by the interface's own counters. Each process runs this file."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from namespaces import ADDRESSES, INTERFACE, two_nodes
from processes import launch, rank, succeed
from training import arguments, language_model, rows
from transformers import TrainerCallback

from hf_detonation import DetonationConfig, DetonationTrainer

METHODS = ("demo", "dense")


def interface_bytes_sent():
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if f"{INTERFACE}:" in line)
    return int(line.partition(":")[2].split()[8])


class Counter(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        dist.barrier()
        self.bytes_sent = -interface_bytes_sent()

    def on_train_end(self, *args, **kwargs):
        dist.barrier()
        self.bytes_sent += interface_bytes_sent()


def measure(method, folder):
    saving = {"save_strategy": "steps", "save_steps": 5, "save_on_each_node": True}
    args = arguments(output_dir=f"{folder}/node{rank() // 2}", max_steps=10, gradient_accumulation_steps=2, **saving)
    model = language_model(hidden_size=384, intermediate_size=1024, num_hidden_layers=3, seed=rank())
    counter, data = Counter(), rows(400, length=4)  # what is sent does not depend on the length
    trainer = DetonationTrainer(
        model, args, train_dataset=data, callbacks=[counter], detonation=DetonationConfig(method=method)
    )
    return trainer.train().metrics["bytes_sent"], counter.bytes_sent


@pytest.mark.skipif(not shutil.which("ip") and not os.environ.get("CI"), reason="needs Linux and iproute2")
def test_the_interface_counts_what_we_count(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "CUDA_VISIBLE_DEVICES": ""}
    command = launch("several_machines.yaml", "--num_processes", 4, "--main_process_ip", ADDRESSES[0])
    with two_nodes() as nodes:
        succeed(
            *([*node, *command, "--machine_rank", index, __file__, tmp_path] for index, node in enumerate(nodes)),
            env=environment,
        )
    for process in (0, 2):
        for method, (ours, interface) in json.loads((tmp_path / f"{process}.json").read_text()).items():
            print(f"node {process // 2}, {method}: ours {ours}, interface {interface}, ratio {interface / ours:.4f}")
            assert ours <= interface <= 1.1 * ours


if __name__ == "__main__":
    measured = {method: measure(method, sys.argv[1]) for method in METHODS}
    Path(sys.argv[1], f"{rank()}.json").write_text(json.dumps(measured))
    dist.destroy_process_group()
