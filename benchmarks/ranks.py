"""Starts the ranks of a benchmark in about a second, and builds its model and data."""

import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "hf_detonation.trainer",
        "hf_detonation.data",
        "hf_detonation.compression.kernels.cpu",
        *(f"transformers.models.{family}.modeling_{family}" for family in ("llama", "bert", "vit", "t5")),
        "peft",
    ]
)
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TRANSFORMERS_VERBOSITY="error")


def become(rank, replicas, shards, port, address="127.0.0.1", interface="lo"):
    """Take the environment that torchrun gives."""
    places = {"RANK": rank, "WORLD_SIZE": replicas * shards, "LOCAL_RANK": rank % shards, "LOCAL_WORLD_SIZE": shards}
    places |= {"MASTER_ADDR": address, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": interface}
    os.environ.update({name: str(value) for name, value in places.items()})
    torch.set_num_threads(1)


def calm_gloo():
    """gloo's polling threads spin on a lock. With more processes than cores they would starve its holder."""

    def keep_calming():
        while True:
            for task in Path("/proc/self/task").glob("*"):
                with suppress(OSError):
                    if (task / "comm").read_text().startswith("gloo_tcp_loop"):
                        os.setpriority(os.PRIO_PROCESS, int(task.name), 10)
            time.sleep(1)

    if int(os.environ["WORLD_SIZE"]) > len(os.sched_getaffinity(0)):
        threading.Thread(target=keep_calming, daemon=True).start()


def on_ranks(replicas, shards, function, *args):
    """What `function(*args)` returns in each of some new processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ProcessPoolExecutor(replicas * shards, CONTEXT) as pool:
        futures = [
            pool.submit(_call, (rank, replicas, shards, port), function, args) for rank in range(replicas * shards)
        ]
        if failed := [each for each in wait(futures, return_when=FIRST_EXCEPTION).done if each.exception()]:
            for process in multiprocessing.active_children():  # or they would wait for the one that has failed
                process.kill()
            failed[0].result()
        return [future.result() for future in futures]


def _call(place, function, args):
    become(*place)
    return function(*args)


def llama(width, layers, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 64}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes, **changes))


def english(length):
    """Python's manual, a token per byte."""
    tokens = torch.tensor(list(" ".join(topics.values()).encode("ascii", "ignore")))
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]
