"""A write in a pass counts once, also while one process of the node reads or writes alone and the others run ahead."""

import itertools

import pytest
import torch
from accelerate import Accelerator
from processes import rank, run
from torch import nn
from training import whole

from hf_detonation import DetonationPlugin, FlexDeMo

IDS = torch.randint(37, (2, 6, 3), generator=torch.Generator().manual_seed(0))
# None but `max_norm` gives the same weight if it is made twice.
WRITES = ("block", "block, twice", "block, backwards", "root and block", "scalar", "max_norm")
LONE_WORK = ("read between passes", "read in a pass", "write in a pass")


class Layer(nn.Linear):
    def forward(self, hidden, work):
        work(self)
        return super().forward(hidden).tanh()


class Model(nn.Module):
    _no_split_modules = ("Layer",)

    def __init__(self, write):
        super().__init__()
        torch.manual_seed(0)
        self.write, self.scale = write, nn.Parameter(torch.ones(()))
        self.table = nn.Embedding(37, 6, max_norm=1.0 if write == "max_norm" else None)
        self.layers = nn.ModuleList(Layer(6, 6) for _ in range(3))

    def in_order(self):
        return list(self.layers)[:: -1 if "backwards" in self.write else 1]

    def forward(self, ids, early):
        def late(layer):
            if "block" in self.write:
                layer.weight.data.mul_(0.9)

        if "root" in self.write:
            self.table.weight.data.mul_(0.9)
        if self.write == "scalar":
            self.scale.data.mul_(0.9)
        hidden, (first, middle, last) = self.table(ids), self.in_order()
        for _ in range(2 if "twice" in self.write else 1):
            hidden = last(middle(first(hidden, early), id), late)
        return self.scale * (hidden @ self.table.weight.T).square().mean()


def prepared(model, place):
    """With its optimizer and its batches. Without a `place`, they are torch's own."""
    if place is None:
        return model, torch.optim.SGD(model.parameters(), lr=0.1), IDS
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30))
    optimizer = FlexDeMo(model, lr=0.1, method="dense", update="sgd")
    return *accelerator.prepare(model, optimizer), IDS[:, place[0] :: place[1]]


def train(write, work, is_lone, place=None):
    (model, optimizer, ids), read = prepared(Model(write), place), []
    last = model.in_order()[-1].weight

    def early(layer):
        if is_lone and work == "read in a pass":
            read.append(last.detach().norm().item())
        if is_lone and work == "write in a pass":
            layer.bias.data.mul_(1.0)  # the others have used it by then, so it keeps its values

    for batch in ids:
        if is_lone and work == "read between passes":
            read += [each.detach().norm().item() for each in (last, model.table.weight)]
        with torch.no_grad():  # the processes meet before a pass with gradients
            model(batch, early)
        model(batch, early).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(weight) for name, weight in model.named_parameters()}, read


def cases(processes):
    return list(itertools.product(WRITES, LONE_WORK, (0, processes - 1)))


def train_all(processes):
    return [train(write, work, rank() == lone, (rank(), processes)) for write, work, lone in cases(processes)]


@pytest.mark.parametrize("processes", [2, 3])
def test_the_weights_and_what_is_read_are_those_of_one_process(processes):
    results = run(train_all, processes, per_node=processes)
    for case, *found in zip(cases(processes), *results, strict=True):
        write, work, lone = case
        weights, read = train(write, work, True)
        for own, _ in found:  # fp32 sums in another order
            torch.testing.assert_close(own, weights, atol=1e-5, rtol=0, msg=lambda text, c=case: f"{c} {text}")
        assert found[lone][1] == pytest.approx(read, rel=1e-5), case


class Routed(Model):
    """Only some processes run the middle layer, which writes. All then have a penalty on its weight."""

    def forward(self, ids, is_routed, penalty):
        first, expert, last = self.layers
        hidden = first(self.table(ids), id)
        if is_routed:
            hidden = hidden + 0 * expert(hidden, lambda layer: layer.weight.data.mul_(0.9))
        return last(hidden, id).square().mean() + PENALTIES[penalty](expert.weight)


PENALTIES = {"combined": lambda weight: weight.norm(), "by rows": lambda weight: weight.square().sum()}


def train_routed(is_routed, place=None):
    found = []
    for penalty in PENALTIES:
        model, optimizer, ids = prepared(Routed("none"), place)
        for batch in ids:
            model(batch, is_routed, penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append({name: whole(weight) for name, weight in model.named_parameters()})
    return found


def train_routed_to_each():
    return [train_routed(rank() == routed, (rank(), 2)) for routed in (0, 1)]


def test_all_read_what_one_process_has_written_earlier_in_the_pass():
    for found in run(train_routed_to_each, per_node=2):
        torch.testing.assert_close(found, [train_routed(True)] * 2, atol=1e-5, rtol=0)
