"""What the link benchmark compares. Ours go through the Trainer; the peers get a bare loop, which costs them less."""

import contextlib
import io
import itertools
import os
import tempfile
from datetime import timedelta

import network
import torch
import torch.distributed as dist
from ranks import english, llama
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.config.settings import resolve

NO_LINK, DENSE_16, DILOCO = "No link", "Dense AdamW, 16-bit", "torchft, DiLoCo"
PEERS = ["Dense AdamW, fp32", DENSE_16, "PowerSGD, rank 4", "detonation, DeMo", "detonation, Random", DILOCO]
OURS = {
    "adaptive_demo": {},
    "adaptive_demo, delay=1": {"delay": 1},
    "muon_demo": {"method": "muon_demo"},
    "demo": {"method": "demo"},
    "demo, delay=1": {"method": "demo", "delay": 1},
    "sparseloco": {"method": "sparseloco"},
    "sparseloco, muon": {"method": "sparseloco", "update": "muon"},
    "streaming_diloco": {"method": "streaming_diloco"},
    "diloco": {"method": "diloco"},
    "dense": {"method": "dense"},
}
LENGTH, LR = 128, 1e-3


def settings_of(name):
    """torchft's DiLoCo gets the round and the outer step that we found best for our own."""
    return resolve(OURS.get("diloco" if name == DILOCO else name, {}))


def train(pause, name, width, layers, tokens):
    """Without end. `tokens` is per step and node."""
    rows = tokens // LENGTH // int(os.environ["LOCAL_WORLD_SIZE"])
    model = llama(width, layers, use_cache=False)
    (_in_trainer if name in OURS else _in_loop)(pause, name, model, english(LENGTH), rows)


def _in_trainer(pause, name, model, data, rows):
    class Pausing(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            pause()

        on_step_end = on_train_begin

    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = TrainingArguments(
        tempfile.gettempdir(), max_steps=10**6, per_device_train_batch_size=rows, learning_rate=LR, **quiet
    )
    config = DetonationConfig(**OURS[name])
    trainer = DetonationTrainer(model, args, train_dataset=data, callbacks=[Pausing()], detonation=config)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def _in_loop(pause, name, model, data, rows):
    dist.init_process_group("gloo")
    model, _, step = as_peer(name, model, model.parameters(), LR)
    own = data[dist.get_rank() :: dist.get_world_size()]
    for batch in itertools.cycle(torch.utils.data.DataLoader(own, rows, drop_last=True)):
        pause()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step()
        model.zero_grad()


def as_peer(name, model, groups, lr):
    """The model to call, the optimizer, and its step. `groups` are AdamW's, and hold for an unsharded model."""
    shards = int(os.environ["LOCAL_WORLD_SIZE"])
    mesh = init_device_mesh("cpu", (dist.get_world_size() // shards, shards), mesh_dim_names=("link", "node"))
    if name.startswith("detonation"):
        return _detonation(name, model, mesh, lr)
    wrapped = _for_adamw(name, model, mesh)
    optimizer = torch.optim.AdamW(groups if shards == 1 else model.parameters(), lr, fused=True)
    if name == DILOCO:
        _under_torchft(model, optimizer)
    return wrapped, optimizer, lambda: optimizer.step()


def _under_torchft(model, optimizer):
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    if int(os.environ["LOCAL_WORLD_SIZE"]) > 1:
        raise ValueError(f"{DILOCO} is only set up for --shards 1.")
    rank, settings, port = dist.get_rank(), settings_of(DILOCO), int(os.environ["MASTER_PORT"]) + 5000
    own, first = network.address_of(rank), f"{network.address_of(0)}:{port}"
    model.lighthouse = None if rank else LighthouseServer(bind=first, min_replicas=dist.get_world_size())
    model.store = dist.TCPStore(own, 0, is_master=True, wait_for_workers=False)
    dist.barrier()
    patience = timedelta(seconds=600)
    places = {"store_addr": own, "store_port": model.store.port, "hostname": own, "lighthouse_addr": f"http://{first}"}
    # Both replicas start from the same weights, so that none has to be sent.
    options = {"use_async_quorum": False, "init_sync": False, "timeout": patience, "quorum_timeout": patience}
    group = ProcessGroupGloo(timeout=patience)
    manager = Manager(group, None, None, 2, rank=0, world_size=1, replica_id=str(rank), **places, **options)
    outer = torch.optim.SGD(model.parameters(), settings["outer_lr"], settings["outer_momentum"], nesterov=True)
    buckets = {"use_bucketization": True, "bucket_cap_mb": 64, "pin_memory": False}
    DiLoCo(manager, [model], optimizer, outer, settings["sync_every"], **buckets).__enter__()


def _shard(model, mesh, **options):
    for block in (*model.model.layers, model) if mesh.size() > 1 else ():
        fully_shard(block, mesh=mesh, **options)


def _for_adamw(name, model, mesh):
    """With one process per node, DDP, which sends during the backward pass. With more, hybrid sharding."""
    # DDP would also send the rotary tables before each step, which costs the peers a round trip for nothing.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, dict(model.named_buffers()))
    if name in (NO_LINK, DILOCO):
        _shard(model, mesh["node"])
    elif mesh["node"].size() > 1 and "PowerSGD" not in name:  # which exists for DDP alone
        _shard(model, mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if name == DENSE_16 else None))
    elif "PowerSGD" in name:
        # Its hook starts collectives from callbacks, and on gloo several buckets would mix up their order.
        model = DistributedDataParallel(model, bucket_cap_mb=10**4)
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        model = DistributedDataParallel(model)
        if name == DENSE_16:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


def _detonation(name, model, mesh, lr):
    """Its own sharding needs FSDP1 and so a GPU. Here it gets the shards of FSDP2."""
    from detonation import DeMoReplicator, DeToSGD, RandomReplicator

    def local(tensor):
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()

    _shard(model, mesh["node"])
    pairs = [(parameter, torch.nn.Parameter(local(parameter))) for parameter in model.parameters()]
    groups = {"sharding_parallel_group": dist.new_subgroups(1)[0], "replication_parallel_group": mesh.get_group("link")}
    demo = DeMoReplicator(compression_topk=32, compression_chunk=64)
    with contextlib.redirect_stdout(io.StringIO()):
        replicator = demo if "DeMo" in name else RandomReplicator(compression_rate=1 / 32)
        optimizer = DeToSGD([own for _, own in pairs], lr=lr, replicator=replicator, **groups)

    def step():
        for parameter, own in pairs:
            own.data, own.grad = local(parameter), local(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step
