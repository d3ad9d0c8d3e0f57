"""A write to a weight that depends on the batch acts as on one process, or stops the run with the weight's name."""

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from open_runs import node, run_open
from processes import rank, run
from torch import nn
from training import arguments, whole

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, FlexDeMo
from hf_detonation.optimizer.share import Share

STEPS, RAMP = 3, torch.linspace(0, 1, 5)
IDS = torch.randint(37, (STEPS + 1, 4, 3), generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        kind = nn.EmbeddingBag if case == "bag" else nn.Embedding
        self.table = kind(37, 6, max_norm=1.0 if case in ("max_norm", "bag", "tied", "frozen table") else None)
        self.table.requires_grad_(case != "frozen table")
        self.layer, self.scale, self.case, self.passes = nn.Linear(6, 5), nn.Parameter(torch.ones(())), case, 0
        self.layer.bias.requires_grad_(case != "frozen mean")

    def forward(self, ids):
        case, self.passes = self.case, self.passes + 1
        hidden = F.embedding(ids, self.table.weight, max_norm=1.0) if case == "functional" else self.table(ids)
        if case == "frozen mean":
            self.layer.bias.data.copy_(ids.float().mean() / 37 + RAMP)
        if case == "mean" or (case == "first pass" and self.passes == 1):
            self.layer.bias.data.lerp_(hidden.detach().mean((0, 1))[:5], 0.1)
        if case == "late" and self.passes == STEPS:
            with torch.no_grad():
                self.layer.bias[0] = ids.sum()
        if case == "scalar":
            self.scale.data = hidden.detach().std()
        if case == "clamp" or (case == "in some batches" and (ids == IDS[1, 0]).all(1).any()):
            self.table.weight.data[30:].clamp_(-0.5, 0.5)
        head = F.linear(hidden, self.table.weight) if case == "tied" else self.layer(hidden)
        return (self.scale * head).square().mean()


def train(case, place=None):
    model = Model(case)
    if place is None:
        optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.1), IDS
    else:
        accelerator, ids = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30)), IDS[:, place[0] :: place[1]]
        model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=0.1, method="dense", update="sgd"))
    for batch in ids[:STEPS]:
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.to("cpu")
        if case == "between steps":
            model.layer.bias.data.add_(batch.float().mean())
    if case == "max_norm":
        with torch.no_grad():
            model(ids[STEPS])
    if place and case in ("max_norm", "frozen mean"):
        optimizer.finish()
    return {name: whole(weight) for name, weight in model.named_parameters()}


class WritingTrainer(DetonationTrainer):
    def compute_loss(self, model, inputs, **unused):
        loss = model(inputs["ids"])
        model.layer.bias.data += loss.item()
        return loss


def train_with_a_writing_loss(case):
    data = [{"ids": row} for row in IDS.flatten(0, 1)]
    args, config = arguments(max_steps=2, use_cpu=True), DetonationConfig(memory=LOSSES[case])
    WritingTrainer(Model("none"), args, train_dataset=data, detonation=config).train()


def train_all(cases, processes):
    found = {}
    for case in cases:
        try:
            found[case] = train_with_a_writing_loss(case) if case in LOSSES else train(case, (rank(), processes))
        except RuntimeError as error:
            found[case] = str(error)
    return found


LOSSES = {"in the loss": None, "in the loss, offloaded": "offload"}
ALWAYS = ["max_norm", "bag", "frozen table", "clamp"]
NEVER = dict.fromkeys(["mean", "first pass", "late", *LOSSES], "layer.bias") | {"scalar": "scale"}
# By layout, the cases that train as on one process, and those that stop with the name of a weight.
LAYOUTS = {
    (1, 2): ([*ALWAYS, "tied", "functional", "in some batches"], NEVER | {"between steps": "layer.bias"}),
    (2, 1): (ALWAYS, NEVER | {"tied": "table", "functional": "table.weight"}),
    (2, 2): (ALWAYS, {}),
}


@pytest.mark.parametrize(("nodes", "per_node"), LAYOUTS)
def test_a_write_acts_as_on_one_process_or_is_refused(nodes, per_node):
    right, refused = LAYOUTS[nodes, per_node]
    results = run(train_all, [*right, "frozen mean", *refused], nodes * per_node, nodes=nodes, per_node=per_node)
    for found in results:
        for case in right:  # fp32 sums in another order
            assert isinstance(found[case], dict), found[case]
            torch.testing.assert_close(found[case], train(case), atol=1e-6, rtol=0, msg=lambda text, c=case: c + text)
            torch.testing.assert_close(found[case], results[0][case], atol=0, rtol=0)
        for case, name in refused.items():
            assert name in found[case] and "after each step" in found[case], case
        torch.testing.assert_close(
            found["frozen mean"]["layer.bias"], IDS[STEPS - 1, :: nodes * per_node].float().mean() / 37 + RAMP
        )


def train_while_the_first_node_rests():
    model = Model("clamp")
    optimizer = FlexDeMo(model, lr=0.1, method="dense", update="sgd")
    model, optimizer = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30)).prepare(model, optimizer)
    for step, batch in enumerate(IDS[:STEPS]):
        if step:  # as a Trainer that divides the rows tells it
            link = optimizer.optimizer.controls.schedule.link
            shares = dict(zip(link.identities(), (0, 1), strict=True))
            optimizer.optimizer.controls.set_share(Share(link.index, None, shares))
        model.table.weight.data[30:] += 1  # so that each pass has something to clamp
        if node() or not step:
            model(batch[node() :: 2]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not optimizer.optimizer.metrics()["drift_repairs"]
    return model.table.weight.detach()


def train_openly():
    train("clamp", (node(), 2))
    table = train_while_the_first_node_rests()
    with pytest.raises(RuntimeError, match=r"different values to table\.weight"):
        train("max_norm", (node(), 2))
    return table


def test_an_open_run_refuses_max_norm_and_gives_a_node_without_rows_the_writes_of_the_others():
    first, second = run_open(train_openly, sizes=[1, 1])
    assert first.equal(second) and first[30:].max() < 1
