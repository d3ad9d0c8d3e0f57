"""Complex weights train as pairs of reals. They and float64 ones keep their type, and stay whole on each process."""

from pathlib import Path

import pytest
import torch
import transformers
from open_runs import node, run_open
from processes import run
from safetensors.torch import load_file
from torch import nn
from training import arguments, assert_identical, assert_trained, weights

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.cli.exporting import export


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.lift = nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3)
        for name, shape in {"gain": (), "shift": (4,), "mix": (70, 4), "modes": (3, 3, 2, 2)}.items():
            self.register_parameter(name, nn.Parameter(0.3 * torch.randn(shape, dtype=torch.cfloat)))
        self.fine = nn.Parameter(0.1 * torch.randn(70, 3, dtype=torch.cfloat).cdouble())
        self.frozen = nn.Parameter(torch.randn(4, dtype=torch.cfloat), requires_grad=False)
        self.register_buffer("phase", torch.randn(4, dtype=torch.cfloat))
        self.head = nn.Linear(3, 1).double()

    def forward(self, tokens, labels):
        spectrum = torch.fft.fft2(self.lift(self.table(tokens)).float().mT.unflatten(2, (2, 2)))
        modes = torch.einsum("bixy,ioxy->boxy", spectrum, self.modes).sum(1).flatten(1)
        mixed = (self.gain * modes * self.phase + self.shift.conj() * self.frozen) @ self.mix.mH / 10
        return {"loss": (self.head((mixed.cdouble() @ self.fine).abs())[:, 0] - labels).square().mean().float()}


def train(settings, folder="out", resume=None, size=2, **changes):
    """`settings` of `None` ask for a stock Trainer, whose AdamW takes no sparse gradient."""
    tokens = torch.randint(5, (48, 4), generator=torch.Generator().manual_seed(0))
    data, model = [{"tokens": row, "labels": row.sum().item() / 8} for row in tokens], Spectral()
    options = {"max_steps": 4, "logging_steps": 1, "use_cpu": True, "adam_epsilon": 1e-4, "weight_decay": 0.1}
    args = arguments(output_dir=folder, per_device_train_batch_size=size, **options | changes)
    for parameter in (model.shift, model.mix) if settings is None or args.max_grad_norm else ():
        parameter.register_hook(torch.resolve_conj)  # torch can neither clip nor step with a lazy conjugate
    if settings is None:
        model.table.sparse, args.optim = False, "adamw_torch"
        trainer = transformers.Trainer(model, args, train_dataset=data)
    else:
        trainer = DetonationTrainer(model, args, train_dataset=data, detonation=DetonationConfig(**settings))
    assert not trainer.train(resume).metrics.get("drift_repairs")
    return trainer


def dense(size, max_grad_norm, ours=True):
    return weights(train({"method": "dense"} if ours else None, size=size, max_grad_norm=max_grad_norm).model)


METHODS = [
    {"delay": 1},
    {"method": "muon_demo"},
    {"method": "diloco", "sync_every": 2, "delay": 1},
    {"method": "demo", "replicator": "random", "rate": 0.5},
]


def train_and_resume(root, shard_size):
    results = []
    for number, settings in enumerate(METHODS):
        folder, settings = f"{root}/{number}-{node()}", settings | {"shard_size": shard_size}
        options = {"bf16": number == 0, "save_strategy": "steps", "save_steps": 3}
        whole, resumed = (
            train(settings, folder, **options),
            train(settings, folder, f"{folder}/checkpoint-3", **options),
        )
        results += [[weights(whole.model), weights(resumed.model)]]
    resumed.save_model(f"{root}/model")
    return results, dense(2, 0)


def train_openly():
    return [weights(train(settings, f"out-{number}").model) for number, settings in enumerate(METHODS[::3])], dense(
        2, 0
    )


@pytest.fixture(scope="module")
def expected():
    return run(train_stock)[0]


def train_stock():
    return {"clipped": dense(8, 0.1, ours=False), 4: dense(8, 0, ours=False), 3: dense(6, 0, ours=False)}


def assert_as_adamw(found, expected):
    assert_trained(weights(Spectral()), found)
    torch.testing.assert_close(found[0], expected, atol=2e-6, rtol=0)  # which compares the types too


def test_a_sharded_node_clips_and_steps_as_adamw_in_one_process(expected):
    assert_as_adamw(run(dense, 4, 0.1, per_node=2), expected["clipped"])


def test_every_method_trains_resumes_saves_and_exports(tmp_path, expected):
    results, of_dense = zip(*run(train_and_resume, tmp_path, 2, nodes=2, per_node=2), strict=True)
    assert_as_adamw(of_dense, expected[4])
    for pairs in zip(*results, strict=True):
        assert_trained(weights(Spectral()), [each for pair in pairs for each in pair])
    export(tmp_path / "3-0", tmp_path / "exported")
    state = Spectral().state_dict() | results[0][-1][0]
    for folder in ("model", "exported"):
        saved = load_file(Path(tmp_path, folder, "model.safetensors"))
        assert_identical([state, {name: each.to(state[name].dtype) for name, each in saved.items()}])


def test_unequal_nodes_of_an_open_run_train_them(expected):
    results, of_dense = zip(*run_open(train_openly, sizes=[2, 1]), strict=True)
    assert_as_adamw(of_dense, expected[3])
    for everyone in zip(*results, strict=True):
        assert_trained(weights(Spectral()), everyone)
