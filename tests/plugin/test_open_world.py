"""A script sees an open run as it sees a launcher's: all processes, numbered through, with batches of their own."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.utils import broadcast, broadcast_object_list, gather_object
from open_runs import node, run_open
from processes import assert_all_refuse, attempt, run
from torch.utils.data import DataLoader, DistributedSampler
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationCallback, DetonationConfig, DetonationPlugin, FlexDeMo
from hf_detonation.elastic.figures import FIGURES
from hf_detonation.plugin.data_samples import compare_rows

SGD = {"method": "demo", "replicator": "full", "update": "sgd"}


def model():
    return language_model(num_hidden_layers=1)


def plain_loop(root):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin())
    rank, own = accelerator.process_index, language_model(seed=accelerator.process_index, num_hidden_layers=1)
    optimizer = FlexDeMo(own, lr=0.1, **SGD)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 9 * accelerator.num_processes)
    loaders = DataLoader(rows(24), 2, shuffle=True), DataLoader(rows(7, 2000), 2)
    own, optimizer, schedule, loader, held_out = accelerator.prepare(own, optimizer, schedule, *loaders)
    for _ in range(2):
        for batch in loader:
            accelerator.backward(own(**batch).loss)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    accelerator.save_state(Path(root, f"node{node()}"))
    accelerator.load_state(Path(root, f"node{node()}"))
    own.save_pretrained(Path(root, f"node{node()}", "final"))
    accelerator.wait_for_everyone()
    seen = {
        "rank": (rank, accelerator.num_processes, accelerator.is_main_process),
        "rows": torch.cat([accelerator.gather_for_metrics(batch["input_ids"]) for batch in held_out]).tolist(),
        "sampled": [
            list(DistributedSampler(range(9), *given)) for given in ((), (dist.get_world_size(), dist.get_rank()))
        ],
        "mean": accelerator.reduce(torch.tensor(rank + 1.0), "mean").item(),
        "padded": accelerator.pad_across_processes(torch.ones(rank + 1)).tolist(),
        "broadcast": broadcast(torch.tensor([rank]), 1).item(),
        "objects": repr(gather_object([{"rank": rank, "array": np.arange(rank), "pair": (1.5, "é")}])),
        "object": broadcast_object_list([torch.full((2,), rank)], 2)[0].tolist(),
    }
    return weights(own), seen, dict(FIGURES.latest), attempt(gather_object, [Path()])


def read(files):
    for start in files:
        yield from rows(8, start)


def by_every_way(root):
    def stock(data, **options):
        args = arguments(use_cpu=True, max_steps=4, learning_rate=0.1, max_grad_norm=0, per_device_train_batch_size=2)
        trainer = transformers.Trainer(
            own := model(), args, train_dataset=data, **{k: v(own) for k, v in options.items()}
        )
        trainer.train()
        return weights(own), [log["loss"] for log in trainer.state.log_history if "loss" in log]

    stream = datasets.IterableDataset.from_generator(read, gen_kwargs={"files": [0, 8, 16]})
    callbacks = lambda _: [DetonationCallback(DetonationConfig(**SGD))]  # noqa: E731
    return {
        "a plain loop": plain_loop(root),
        "a callback": stock(rows(24), callbacks=callbacks),
        "an optimizer": stock(rows(24), optimizers=lambda own: (FlexDeMo(own, lr=0.1, **SGD), None)),
        "a stream": stock(stream, callbacks=callbacks),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("open")
    launched = run(by_every_way, tmp_path_factory.mktemp("launched"), nodes=3)
    return root, run_open(by_every_way, root, sizes=[1, 2]), launched


@pytest.mark.parametrize("way", ["a plain loop", "a callback", "an optimizer", "a stream"])
def test_one_and_two_processes_train_as_three_under_a_launcher(runs, way):
    _, results, launched = runs
    assert_trained(weights(model()), [own[way][0] for own in results])
    torch.testing.assert_close(results[0][way][0], launched[0][way][0], atol=5e-6, rtol=0)  # sums in another order
    for own, theirs in zip(results, launched, strict=True):
        assert own[way][1] == (theirs[way][1] if way == "a plain loop" else pytest.approx(theirs[way][1], rel=1e-5))


def test_a_plain_loop_reports_its_figures_saves_on_every_node_and_sends_no_pickle(runs):
    root, results, _ = runs
    trained, _, figures, refusals = zip(*(own["a plain loop"] for own in results), strict=True)
    assert [(own["step"], own["max_steps"], own["share"]) for own in figures[:2]] == [(8, 9, 1 / 3), (8, 9, 2 / 3)]
    assert all(own["loss"] > 1 and own["tokens_per_second"] > 0 and own["bytes_sent"] > 0 for own in figures)
    finals = [weights(type(model()).from_pretrained(root / f"node{each}/final")) for each in range(2)]
    assert_trained(weights(model()), [*finals, *trained])
    assert_all_refuse(refusals, "no pickles")


def compare_data():
    class Keyed:
        def __len__(self):
            return 4

        def __getitem__(self, key):
            return key[0]

    topology, own = DetonationPlugin()._topology, Path(f"picture{node()}").resolve()
    own.touch()
    flips = iter(range(1000))
    changing = type("Changing", (list,), {"__getitem__": lambda _, i: {"id": i, "flipped": node() * next(flips)}})
    for alike in (Keyed(), changing(range(9)), [{"path": str(own), "pixels": torch.rand(2)}]):
        compare_rows(topology.world, alike, "rows")
    texts = [{"messages": [{"role": "user", "content": f"Node {node()}"}]}]
    spoken = topology.link.gather_json("x" * (3 + 5 * topology.replica.index))
    return attempt(compare_rows, topology.world, texts, "rows"), spoken


def test_other_texts_are_noticed_but_not_paths_fractions_or_augmentation():
    refusals, spoken = zip(*run_open(compare_data, sizes=[2, 1]), strict=True)
    assert_all_refuse(refusals, "in column messages")
    assert spoken == (["xxx", "xxx"],) * 3
