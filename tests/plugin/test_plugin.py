"""A plain loop on a stock Accelerator."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from processes import assert_all_refuse, rank, run
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights, whole

from hf_detonation import DetonationPlugin, FlexDeMo
from hf_detonation.distributed.parameters import own_replica


def decay_groups(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    rest = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]


def train_in_a_loop(settings, steps=12, micro_batches=1, rows_per_process=2, **plugin_args):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(**plugin_args), gradient_accumulation_steps=micro_batches)
    model = language_model(seed=rank())
    optimizer = FlexDeMo(decay_groups(model), lr=3e-3, **settings)
    size = rows_per_process // micro_batches
    loader = DataLoader(rows(steps * rows_per_process * accelerator.num_processes), batch_size=size)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    held_out = {name: tensor.to(accelerator.device) for name, tensor in batch(16, 2000).items()}
    with torch.no_grad():
        before = model(**held_out).loss.item()
    for inputs in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**inputs).loss)
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return weights(model), before - model(**held_out).loss.item()


def train_with(plugin_args):
    return train_in_a_loop({}, **plugin_args)


@pytest.mark.parametrize(("replicas", "shard_size"), [(1, 1), (2, 2), (3, 1), (1, 3), (3, 2)])
def test_a_loop_trains_one_model(replicas, shard_size):
    everyone, gains = zip(*run(train_with, {}, nodes=replicas, per_node=shard_size), strict=True)
    assert_trained(weights(language_model()), everyone)
    assert min(gains) > 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("plugin_args", [{}, {"mixed_precision_policy": "bf16"}, {"cpu_offload": True}])
@pytest.mark.parametrize("side", [1, 2])
def test_a_loop_trains_one_model_on_cuda(plugin_args, side):
    everyone, gains = zip(*run(train_with, plugin_args, nodes=side, per_node=side, cuda=True), strict=True)
    assert_trained(weights(language_model()), everyone)
    assert min(gains) > 0.5


@pytest.mark.quick
@pytest.mark.parametrize(("replicas", "shard_size", "micro_batches"), [(3, 2, 1), (2, 1, 2)])
def test_dense_is_adamw_on_the_whole_batch(replicas, shard_size, micro_batches):
    # AdamW divides by the gradient's size. An eps of 1e-4 keeps the 1e-9 by which the order of summation changes
    # a gradient from becoming more than 3e-8 per step; the weights move by 1e-2.
    settings = {"method": "dense", "eps": 1e-4}
    results = run(train_in_a_loop, settings, 5, micro_batches, nodes=replicas, per_node=shard_size)
    model = language_model()
    optimizer, size = torch.optim.AdamW(decay_groups(model), lr=3e-3, eps=1e-4), 2 * replicas * shard_size
    for step in range(5):
        model(**batch(size, step * size)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_trained(weights(language_model()), [everyone for everyone, _ in results])
    torch.testing.assert_close(results[0][0], weights(model), atol=2e-6, rtol=0)


def test_memory_savers_change_no_bit():
    savers = [{}, {"activation_checkpointing": True, "cpu_offload": True, "reshard_after_forward": False}]
    assert_identical([run(train_with, plugin_args, nodes=1, per_node=2)[0][0] for plugin_args in savers])


def prepare_model(seed_by_rank):
    plugin = DetonationPlugin()
    model = language_model()
    torch.manual_seed(rank() if seed_by_rank else 0)
    nn.init.normal_(model.lm_head.weight)
    model.register_buffer("statistic", torch.randn(5))
    model = Accelerator(fsdp_plugin=plugin).prepare(model)
    blocks = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    return weights(model) | {"statistic": model.statistic}, plugin._topology.link.bytes_sent, blocks


def test_replicas_start_equal_and_only_what_differs_crosses_the_link():
    _, sent_if_equal, _ = zip(*run(prepare_model, False, nodes=2, per_node=2), strict=True)
    everyone, sent, blocks = zip(*run(prepare_model, True, nodes=2, per_node=2), strict=True)
    assert_identical(everyone)
    assert max(sent_if_equal) == 8 * (len(everyone[0]) + len(list(language_model().buffers())))  # the checksums
    assert sum(sent) - sum(sent_if_equal) == everyone[0]["lm_head.weight"].nbytes + 2 * everyone[0]["statistic"].nbytes
    assert blocks[0] == ["", "model.layers.0", "model.layers.1"]


class Branches(nn.Module):
    """A scalar, shards that are empty, a layer that only rank 1 uses, and one that nobody does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.always, self.sometimes, self.never = nn.Linear(6, 1), nn.Linear(6, 1), nn.Linear(6, 1)

    def forward(self, process):
        x = torch.randn(5, 6, generator=torch.Generator().manual_seed(process))
        return (self.scale * self.always(x) + (self.sometimes(x) if process == 1 else 0) - 1).square().mean()


def train_branches(poisoned_rank):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin())
    model = Branches()
    model, optimizer = accelerator.prepare(
        model, FlexDeMo(model, lr=0.1, method="demo", replicator="full", update="sgd")
    )
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    for _ in range(3):
        accelerator.backward(model(rank()))
        if rank() == poisoned_rank:
            model.always.weight.grad.to_local()[0, 0] = float("nan")
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), optimizer.optimizer.metrics()["dropped_gradients"]


@pytest.mark.parametrize(("poisoned_rank", "contributors"), [(None, range(6)), (3, range(3))])
def test_unused_scalar_and_poisoned_gradients_give_the_right_mean(poisoned_rank, contributors):
    everyone, dropped = zip(*run(train_branches, poisoned_rank, nodes=2, per_node=3), strict=True)
    model = Branches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        (sum(map(model, contributors)) / 6).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_identical(everyone)
    torch.testing.assert_close(everyone[0], weights(model))
    assert torch.equal(everyone[0]["never.weight"], Branches().never.weight)
    assert set(dropped) == {0 if poisoned_rank is None else 3}


def prepare_in_another_order():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin())
    model = language_model()
    stale = FlexDeMo(model, lr=1e-3)
    model = accelerator.prepare(model)
    with pytest.raises(ValueError, match=r"before it was sharded.*prepare\(model, optimizer\)"):
        stale.step()
    with torch.no_grad():
        model(**batch(1))
    optimizer = FlexDeMo(model.parameters(), lr=1e-3)
    accelerator.backward(model(**batch(2, 2 * rank())).loss)
    optimizer.step()
    for resume in (accelerator.save_state, accelerator.load_state):
        with pytest.raises(
            ValueError, match=r"Pass both through accelerator.prepare|No node has a finished checkpoint"
        ):
            resume("state")
    return weights(model), whole(optimizer.state[model.lm_head.weight]["momentum"])


def test_the_optimizer_may_come_after_prepare_and_keeps_one_buffer_per_shard():
    everyone, momenta = zip(*run(prepare_in_another_order, nodes=2, per_node=2), strict=True)
    assert_trained(weights(language_model()), everyone)
    assert [momentum.shape for momentum in momenta] == [
        (128 * 68,),
        (3 * 68,),
    ] * 2  # the second band begins in the first shard
    assert not torch.equal(momenta[0], momenta[2])


def chosen_shard_size(environment, shard_size):
    os.environ.update(environment)
    plugin = DetonationPlugin(shard_size=shard_size)
    model = Accelerator(fsdp_plugin=plugin).prepare(language_model())
    return plugin.shard_size, own_replica(list(model.parameters()))


LAUNCHED = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "1"}
FSDP1 = {"FSDP_VERSION": "1", "FSDP_RESHARD_AFTER_FORWARD": "full_shard", "FSDP_BACKWARD_PREFETCH": "BACKWARD_PRE"}


@pytest.mark.parametrize(
    ("environment", "shard_size", "expected"),
    [(FSDP1, None, [0, 1, 2, 3]), (LAUNCHED, None, [3]), (LAUNCHED, 2, [2, 3])],
)
def test_shard_size_comes_from_the_argument_the_launch_config_or_the_machine(environment, shard_size, expected):
    assert run(chosen_shard_size, environment, shard_size, per_node=4)[3] == (len(expected), expected)


def start_with(mistake):
    if mistake == "earlier accelerator":
        Accelerator()
    if mistake == "tensor parallel":
        os.environ["PARALLELISM_CONFIG_TP_SIZE"] = "2"
    sizes = {"no divisor": 3, "across machines": 4, "sizes differ": 1 + rank() // 2}
    plugin = DetonationPlugin(shard_size=sizes.get(mistake))
    if mistake == "late arguments":
        arguments()
    parallelism = ParallelismConfig(dp_shard_size=4) if mistake == "other mesh" else None
    accelerator = Accelerator(fsdp_plugin=plugin, parallelism_config=parallelism)
    model = language_model(intermediate_size=97 + rank() // 2 * (mistake == "models differ"))
    if mistake == "meta":
        model.to("meta")
    if mistake == "adamw":
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    elif mistake == "adamw unprepared":
        torch.optim.AdamW(accelerator.prepare(model).parameters()).step()
    else:
        accelerator.prepare(model, FlexDeMo(model, lr=1e-3))[1].step()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("no divisor", ["shard_size=3 does not divide the 4 processes; choose 1 or 2."]),
        ("across machines", ["span machines", "choose 1 or 2"]),
        ("sizes differ", ["differ in shard_size: rank 0 has 1, rank 2 has 2"]),
        ("models differ", ["differ in the model's model.layers.0.mlp.gate_proj.weight", "(98, 68)"]),
        ("earlier accelerator", ["An Accelerator exists already", "first Accelerator"]),
        ("late arguments", ["ignored its DetonationPlugin", "Build them first"]),
        ("adamw", ["independent models", "Use FlexDeMo"]),
        ("adamw unprepared", ["independent models", "Use FlexDeMo"]),
        ("tensor parallel", ["tp_size=2", "Set it to 1"]),
        ("other mesh", ["dp_shard_size=4", "Leave parallelism_config out"]),
        ("meta", ["meta device on rank 0"]),
    ],
)
def test_every_rank_refuses_a_wrong_launch(mistake, words):
    assert_all_refuse(run(start_with, mistake, nodes=2, per_node=2, may_fail=True), *words)


def test_machines_of_unequal_size_are_refused():
    assert_all_refuse(run(start_with, None, per_node=[1, 3], may_fail=True), "run 1 or 3 processes", "the same number")


def start_unranked(environment):
    os.environ.update(environment)
    DetonationPlugin()


def test_tasks_without_ranks_are_refused():
    results = run(start_unranked, {"SLURM_STEP_NUM_TASKS": "2"}, may_fail=True)
    assert_all_refuse(results, "independent model", "distributed_type: FSDP")


def train_in_a_group_of_the_users(path):
    process = int(os.environ["RANK"])
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    dist.init_process_group("gloo", store=dist.FileStore(path), rank=process, world_size=2)
    return train_in_a_loop({}, shard_size=1)[0]


def test_a_process_group_that_exists_is_used(tmp_path):
    everyone = run(train_in_a_group_of_the_users, str(tmp_path / "store"), nodes=2)
    assert_trained(weights(language_model()), [*everyone, run(train_with, {}, nodes=2)[0][0]])
