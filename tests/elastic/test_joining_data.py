"""Where each process takes whole batches, the rows are dealt anew at each change of members, and none repeats."""

import json
import os
import signal
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import cluster
import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from cluster import Cluster
from cluster_scripts import STEP_SECONDS, Journal, assert_one_model, play, small_model
from datasets.distributed import split_dataset_by_node
from open_runs import run_open, seat
from processes import run
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from training import ENGLISH, arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, DetonationTrainerMixin, FlexDeMo
from hf_detonation.elastic import open_run

ROWS, FILES, BATCH = 60_000, 8, 2
TEXTS = [each["input_ids"][:8] for each in rows(60)]


def row(number):
    return {"input_ids": TEXTS[number % 60], "labels": TEXTS[number % 60], "row": number}


def read(files):
    for start, stop in files:
        yield from map(row, range(start, stop))


def stream(total=ROWS, files=FILES):
    """Its files are of unequal sizes."""
    cuts = pairwise([*starts_of(total, files), total])
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"files": list(cuts)})


class TorchStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return map(row, range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS))


class Table:
    def __len__(self):
        return ROWS

    def __getitem__(self, number):
        return row(number)


def record(step, batch):
    with open(f"rows-{os.getpid()}", "a") as file:
        file.write(json.dumps([step, batch.pop("row").tolist()]) + "\n")


def recorded(folder):
    """Each step of each process, with its rows."""
    return [json.loads(line) for path in Path(folder).glob("rows-*") for line in path.read_text().splitlines()]


class Recording(DetonationTrainer):
    def training_step(self, model, inputs, *args):
        record(self.state.global_step + 1, inputs)
        time.sleep(STEP_SECONDS)
        return super().training_step(model, inputs, *args)


class ByTorchRank(Recording):
    def training_step(self, *args):
        if not seat().late and self.accelerator.num_processes == 2:  # or the epoch might end before a node has joined
            time.sleep(0.3)
        return super().training_step(*args)

    def get_train_dataloader(self):
        own = split_dataset_by_node(self.train_dataset, dist.get_rank(), dist.get_world_size())
        return DataLoader(own, BATCH)


class InOrder(Recording):
    def _get_train_sampler(self, dataset):
        return torch.utils.data.SequentialSampler(dataset)


def train(data, kind=Recording, settings=(), changes=(), resume=None):
    options = {"max_steps": 10**4, "use_cpu": True, "remove_unused_columns": False, "logging_steps": 50}
    options |= {"accelerator_config": {"dispatch_batches": False}}
    model, config = small_model(), DetonationConfig(**dict(settings))
    callbacks = [] if resume else [Journal()]
    trainer = kind(model, arguments(**options | dict(changes)), None, data(), callbacks=callbacks, detonation=config)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)
    return {"weights": weights(model), "state": trainer.state, "lr": trainer.lr_scheduler.get_last_lr()[0]}


def loop(data, prepared=True, settings=(), workers=0):
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), small_model()
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=3e-3, **dict(settings)))
    if prepared:
        loader = accelerator.prepare(DataLoader(data(), BATCH, num_workers=workers))
    else:
        loader = DataLoader(own := data(), BATCH, sampler=DistributedSampler(own, shuffle=False))
    for number, batch in enumerate(loader):
        before = optimizer.steps()
        # A late loop runs a batch before it joins, and its gradient is thrown away.
        if number or not seat().late:
            record(before + 1, batch)
        batch.pop("row", None)
        accelerator.backward(model(**batch).loss)
        optimizer.step(), optimizer.zero_grad()
        with optimizer.shared_weights():
            cluster.note(optimizer.steps(), weights(model).values())
        time.sleep(STEP_SECONDS)
        if optimizer.steps() >= cluster.last_step():
            break
    optimizer.finish()
    return {"weights": weights(model)}


def come_and_go(script, *args):
    with Cluster(script, *args) as cluster:
        (a,) = cluster.found(1)
        cluster.go_on(a)
        b, c = cluster.start("b", 2), cluster.start("c")
        cluster.go_on(a, b, c)
        c.signal(signal.SIGSTOP)
        cluster.go_on(a, b)
        c.signal(signal.SIGCONT)
        cluster.go_on(a, b, c)
        a.kill()
        cluster.go_on(b, c)
        results = cluster.finish(b, c)
        cluster.check_journals()
        lost = [each["rows"] for each in cluster.status()["events"] if each["event"] == "was lost"]
        return results, [each for node in (a, b) for each in recorded(node.folder)], recorded(c.folder), lost


def passed_over(taken, starts, end):
    """The rows that are missing below the highest that was taken of their file."""
    missing = 0
    for start, stop in zip(starts, [*starts[1:], end], strict=True):
        own = [each for each in taken if start <= each < stop]
        missing += max(own, default=start - 1) + 1 - start - len(own)
    return missing


def starts_of(total, files):
    return [int(total * (number + number % 2 / 3) // files) for number in range(files)]


def split_stream():
    return split_dataset_by_node(stream(), dist.get_rank(), dist.get_world_size())


WAYS = {
    "a Trainer on files": (train, split_stream),
    "a loop on a stream with workers": (loop, TorchStream, True, {}, 2),
    "a loop whose loader was never prepared": (loop, Table, False, {"method": "diloco", "sync_every": 7}),
}


@pytest.mark.parametrize("way", WAYS)
def test_no_row_repeats_and_only_a_lost_step_is_passed_over(way):
    results, steps, of_paused, lost = play(come_and_go, *WAYS[way])
    assert_one_model(results)
    # A node that wakes up may begin a step before it learns that it is out. That step reaches nobody.
    begun = {step for step, _ in of_paused}
    taken = [row for _, own in steps + [each for each in of_paused if each[0] + 1 in begun] for row in own]
    assert len(taken) == len(set(taken))
    assert len(lost) == 2 and all(BATCH <= each <= BATCH * (8 if "never prepared" in way else 1) for each in lost)
    # Two workers take turns, so the last step leaves a ragged edge.
    slack = 2 * BATCH + 2 * BATCH * ("workers" in way)
    read = {row for _, own in steps + of_paused for row in own}
    assert passed_over(read, starts_of(ROWS, FILES) if "files" in way else [0], ROWS) <= slack


def join_and_leave(script, *args):
    with Cluster(script, *args) as cluster:
        (a,) = cluster.found(2)
        cluster.go_on(a)
        b = cluster.start("b", 2)
        cluster.go_on(a, b)
        a.signal(signal.SIGTERM)
        return b.results(), [each for node in cluster.nodes for each in recorded(node.folder)]


def table(total=600):
    return datasets.Dataset.from_list(list(map(row, range(total)))).with_format("torch")


def test_an_epoch_that_a_script_divides_by_torch_rank_has_each_row_once_and_ends_with_its_schedule():
    changes = {"max_steps": -1, "num_train_epochs": 1}
    results, steps = play(join_and_leave, train, table, ByTorchRank, {}, changes)
    assert_one_model(results)
    last = max(step for step, _ in steps)
    before = [row for step, own in steps if step < last for row in own]
    assert len(before) == len(set(before)) and {row for _, own in steps for row in own} == set(range(600))
    assert all(own["state"].global_step == own["state"].max_steps == last < 150 for own in results)
    assert all(own["lr"] == 0 for own in results)


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class WithOwnLoader(Recording):
    def get_train_dataloader(self):
        own = range(dist.get_rank(), 48, dist.get_world_size())
        return OwnLoader(self.train_dataset, BATCH, sampler=own)


def loop_over_epochs():
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), small_model()
    optimizer, loader = FlexDeMo(model, lr=3e-3), DataLoader(rows(202), BATCH)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 2 * len(loader))
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    for batch in (batch for _ in range(2) for batch in loader):
        accelerator.backward(model(**batch).loss)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        cluster.note(optimizer.steps(), weights(model).values(), lr=scheduler.get_last_lr()[0])
        time.sleep(0.3 * (len(open_run.current().roster.members) == 1))  # or it might end before a node has joined
    optimizer.finish()
    return {"weights": weights(model), "steps": optimizer.steps()}


def join_a_loop_over_epochs():
    with Cluster(loop_over_epochs) as cluster:
        (a,) = cluster.found(1)
        results = cluster.start("b", 2).results() + a.results()
        cluster.check_journals()
        return results, [own["lr"] for own in a.journal]


def test_a_loops_schedule_of_whole_epochs_ends_with_its_data():
    results, rates = play(join_a_loop_over_epochs)
    assert_one_model(results)
    assert results[0]["steps"] < 150 and rates[-1] < 0.02 * rates[0] and rates[-5] > 0


def divide_in_every_way(root):
    ways = {
        "an own loader": (lambda: table(48), WithOwnLoader),
        "a shard": (lambda: table(48).shard(dist.get_world_size(), dist.get_rank()), Recording),
        "a split stream": (lambda: stream(48, 4), ByTorchRank),
    }
    for way, (data, kind) in ways.items():
        (root / way).mkdir(exist_ok=True)
        os.chdir(root / way)
        result = train(data, kind, {}, {"max_steps": 6}, resume="false")
    return result


def test_data_that_is_divided_by_torch_rank_is_dealt_among_the_nodes(tmp_path):
    assert_one_model(run_open(divide_in_every_way, tmp_path, sizes=[2, 2]))
    taken = [sorted(row for _, own in recorded(folder) for row in own) for folder in tmp_path.iterdir()]
    assert taken == [list(range(48))] * 3


def short_stream():
    return stream(150, 5)


def save_on_other_nodes(folder, data, kind):
    with Cluster(train, data, kind, {}, {"max_steps": 11, "save_strategy": "steps", "output_dir": folder}) as cluster:
        nodes = cluster.found(1, 2)
        assert_one_model([each for node in nodes for each in node.results()])
        return [each for node in nodes for each in recorded(node.folder)]


def go_on_under_a_launcher(folder, data, kind):
    os.chdir(folder)
    changes = {"max_steps": 32, "output_dir": folder, "per_device_train_batch_size": 3}
    return train(data, kind, {}, changes, resume=True)


def short_table():
    return table(150)


@pytest.mark.parametrize(("data", "kind"), [(short_stream, Recording), (short_table, InOrder)])
def test_a_checkpoint_goes_on_with_other_processes_and_batches_and_ends_its_epoch_with_every_row(tmp_path, data, kind):
    first = play(save_on_other_nodes, str(tmp_path), data, kind)
    assert_one_model(run(go_on_under_a_launcher, str(tmp_path), data, kind, nodes=2))
    steps = first + recorded(tmp_path)  # 11 steps of 6 rows, and 14 more, make the epoch
    assert Counter(row for step, own in steps if step <= 25 for row in own) == Counter(range(150))
    assert len({row for step, own in steps if step > 25 for row in own}) == 7 * 6


def loop_with_checkpoints(folder, data, resumes):
    os.chdir(folder)
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), small_model()
    loader = DataLoader(own := data(), 4, shuffle=isinstance(own, datasets.Dataset))
    model, optimizer, loader = accelerator.prepare(model, FlexDeMo(model, lr=3e-3), loader)
    if resumes:
        accelerator.load_state("saved")
    first = optimizer.steps()
    for batch in accelerator.skip_first_batches(loader, first):
        record(optimizer.steps() + 1, batch)
        accelerator.backward(model(**batch).loss)
        optimizer.step(), optimizer.zero_grad()
        if resumes < 2 and optimizer.steps() == first + 3:
            accelerator.save_state("saved")
            break
    return {"weights": weights(model)}


@pytest.mark.parametrize("data", [short_stream, short_table])
def test_a_loop_goes_from_a_launcher_to_an_open_run_and_back_and_its_last_batches_are_smaller(tmp_path, data):
    run(loop_with_checkpoints, tmp_path, data, 0, nodes=2)
    run_open(loop_with_checkpoints, tmp_path, data, 1, sizes=[1, 2])
    assert_one_model(run(loop_with_checkpoints, tmp_path, data, 2, nodes=3))
    assert Counter(row for _, own in recorded(tmp_path) for row in own) == Counter(range(150))


def low_tokens(completion_ids, prompts, trainer_state, **unused):
    with open(f"rows-{os.getpid()}", "a") as file:
        file.write(json.dumps([trainer_state.global_step, prompts]) + "\n")
    return [-sum(ids) / len(ids) / 384 for ids in completion_ids]


def policy():
    return language_model(vocab_size=384, hidden_size=16, intermediate_size=23, num_hidden_layers=1)


def with_grpo():
    import trl

    options = {"num_generations": 2, "max_completion_length": 3, "num_iterations": 2, "per_device_train_batch_size": 4}
    options |= {"max_steps": 10**4, "use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    trainer = type("Ours", (DetonationTrainerMixin, trl.GRPOTrainer), {})(
        policy(),
        low_tokens,
        trl.GRPOConfig("out", learning_rate=3e-3, save_strategy="no", gradient_checkpointing=False, **options),
        datasets.Dataset.from_dict({"prompt": [f"{at} {word}" for at, word in enumerate(ENGLISH.split()[:4000])]}),
        processing_class=transformers.ByT5Tokenizer(),
        callbacks=[Journal()],
        detonation=DetonationConfig(),
    )
    trainer.train()
    return weights(trainer.model), [each["reward"] for each in trainer.state.log_history if "reward" in each]


def replace_under_grpo():
    with Cluster(with_grpo) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b, steps=12)
        c = cluster.start("c", 2)
        cluster.go_on(a, b, c)
        a.kill()
        cluster.go_on(b, c)
        results = cluster.finish(b, c)
        cluster.check_journals()
        return results, [prompt for node in cluster.nodes for _, own in recorded(node.folder) for prompt in own]


def test_grpo_goes_on_with_other_nodes_and_completes_each_prompt_in_one_group():
    results, prompts = play(replace_under_grpo)
    everyone, rewards = zip(*results, strict=True)
    assert_trained(weights(policy()), everyone)
    assert rewards[0] == rewards[-1] and len(rewards[0]) > 2
    assert set(Counter(prompts).values()) == {2}
