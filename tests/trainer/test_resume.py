"""A run that new processes resume ends with the bits of one that was never stopped."""

import shutil

import pytest
from processes import run
from resuming import OnEvents, disk, model_with_dropout, new_trainer, train
from training import assert_identical, assert_trained, rows, use_kernel, weights

# At step 5, rounds of three or four steps are under way, and every delayed exchange is pending.
METHODS = {
    "adaptive_demo": {},
    "adaptive_demo, looking two steps ahead": {"delay": 2},
    "adaptive_demo in stages, delayed": {"merge_in_stages": True, "delay": 1},
    "dense, delayed": {"method": "dense", "delay": 1},
    "demo at 1 bit with muon, delayed": {"method": "demo", "update": "muon", "value_bits": 1, "delay": 2},
    "topk with sgd": {"method": "demo", "replicator": "topk", "update": "sgd"},
    "random with sign_adamw, delayed": {"method": "demo", "replicator": "random", "update": "sign_adamw", "delay": 3},
    "striding, slicing and none": {
        "method": "demo",
        "replicator": "striding",
        "overrides": {"mlp": {"replicator": "slicing"}, "wpe": {"replicator": "none"}},
    },
    "diloco with muon": {"method": "diloco", "sync_every": 3, "update": "muon"},
    "streaming_diloco": {"method": "streaming_diloco", "sync_every": 4, "delay": 2},
    "muon_demo, looking ahead": {"method": "muon_demo", "sync_every": 4, "fragments": 4, "delay": 2},
    "sparseloco, delayed": {"method": "sparseloco", "sync_every": 4, "delay": 2},
}


def train_methods(root, resuming, kernel, names, changes):
    use_kernel(kernel)
    results = {}
    for name in names:
        output = disk(root / name)
        resume = str(output / "checkpoint-5") if resuming else None
        results[name] = train(output, resume, METHODS[name], model=model_with_dropout(seed=resuming), **changes)
    return results


def assert_same_end(straight, resumed, first_step=6):
    assert_trained(weights(model_with_dropout()), [each.weights for each in (*straight, *resumed)])
    for before, after in zip(straight, resumed, strict=True):
        assert after.steps == before.steps[first_step - 1 :] and after.steps and "resum" not in after.said
        assert after.metrics["bytes_sent"] == before.metrics["bytes_sent"]
        assert after.metrics["train_loss"] == pytest.approx(before.metrics["train_loss"], rel=1e-12)
        assert [entry.get("loss") for entry in after.history] == [entry.get("loss") for entry in before.history]


@pytest.fixture(scope="module")
def by_method(tmp_path_factory):
    root = tmp_path_factory.mktemp("methods")
    return [run(train_methods, root, resuming, "cpu", list(METHODS), {}, nodes=2, per_node=2) for resuming in (0, 1)]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_exactly(by_method, method):
    assert_same_end(*([each[method] for each in results] for results in by_method))


@pytest.mark.quick
@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_torch_back_end_resumes_exactly(tmp_path, cuda):
    names, changes = (
        ["random with sign_adamw, delayed", "sparseloco, delayed"],
        {"fp16": cuda, "full_determinism": cuda},
    )
    both = [run(train_methods, tmp_path, resuming, "torch", names, changes, nodes=3, cuda=cuda) for resuming in (0, 1)]
    for name in names:
        assert_same_end(*([each[name] for each in results] for results in both))


def read_shards(shards):
    for shard in shards:
        yield from rows(15 - 4 * shard, start=100 * shard)


EACH_EPOCH = {"eval_strategy": "epoch", "max_steps": 16}
# On two processes an epoch has seven steps; a stream's has three.
DATA = {
    "the first step": (1, {"save_steps": 1, "max_steps": 3}),
    "the last step of an epoch": (7, {"save_steps": 7, **EACH_EPOCH}),
    "the end of an epoch": (7, {"save_strategy": "epoch", **EACH_EPOCH}),
    "a number of epochs": (9, {"save_steps": 9, "max_steps": -1, "num_train_epochs": 1.7}),
    "grouped by length": (8, {"save_steps": 8, "train_sampling_strategy": "group_by_length"}),
    "no seedable sampler": (8, {"save_steps": 8, "accelerator_config": {"use_seedable_sampler": False}}),
    "workers": (8, {"save_steps": 8, "dataloader_num_workers": 2}),
    "persistent workers": (5, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "collator": None}),
    "a stream": (5, {}),
    "the end of a stream": (6, {"save_steps": 6}),
    "a plateau": (5, {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 1}),
}


def train_data_cases(root, resuming):
    results = {}
    for name, (step, changes) in DATA.items():
        import datasets

        stream = datasets.IterableDataset.from_generator(read_shards, gen_kwargs={"shards": [0, 1]})
        data = stream.shuffle(0, buffer_size=4, max_buffer_input_shards=1) if "stream" in name else None
        kwargs = {"lr_scheduler_kwargs": {"patience": 2, "threshold": 0.9}} if "plateau" in name else {}
        resume = str(root / name / f"checkpoint-{step}") if resuming else None
        results[name] = train(root / name, resume, data=data, **changes, **kwargs)
    return results


@pytest.fixture(scope="module")
def by_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared disk")
    return [run(train_data_cases, root, resuming, nodes=2) for resuming in (False, True)]


@pytest.mark.parametrize("case", DATA)
def test_the_data_goes_on_where_it_stood(by_data, case):
    straight, resumed = ([each[case] for each in results] for results in by_data)
    assert_same_end(straight, resumed, DATA[case][0] + 1)
    losses = ([entry["eval_loss"] for entry in each[0].history if "eval_loss" in entry] for each in (straight, resumed))
    assert next(losses) == next(losses)


def train_best(root, resume):
    """The model gets worse after step 4."""
    saved = {}

    def spoil(state, model, **_):
        for parameter in model.parameters() if state.global_step >= 4 else ():
            parameter.grad.neg_().mul_(100)

    events = OnEvents(
        pre_optimizer_step=spoil, save=lambda state, model, **_: saved.update({state.global_step: weights(model)})
    )
    schedule = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
    return saved, train(disk(root), resume, callbacks=[events], load_best_model_at_end=True, **schedule)


def test_each_node_rotates_and_keeps_the_best_also_over_a_restart_on_an_empty_disk(tmp_path):
    results = run(train_best, tmp_path, None, nodes=2, per_node=2)
    for node in range(2):
        assert sorted(path.name for path in disk(tmp_path, node).iterdir()) == ["checkpoint-10", "checkpoint-4"]
        names = sorted(path.name.rsplit("-", 1)[0] for path in disk(tmp_path, node).glob("checkpoint-4/replica*"))
        assert names == [f"replica-{node}-shard-{shard}" for shard in (0, 0, 1, 1)]
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    disk(tmp_path, 0).rename(tmp_path / "lost")
    again = [result for _, result in run(train_best, tmp_path, True, nodes=2, per_node=2)]
    assert not any(result.steps for result in again)
    for name in ("train_loss", "saving_over_dense"):
        assert again[2].metrics[name] == pytest.approx(results[2][1].metrics[name])
    assert_trained(results[0][0][10], [results[0][0][4], *(r.weights for _, r in results), *(r.weights for r in again)])


def train_adapter(root, resume, base_seed=0):
    import peft

    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"])
    return train(disk(root), resume, model=peft.get_peft_model(model_with_dropout(base_seed).bfloat16(), config))


def test_an_adapter_resumes_exactly_without_its_base_and_on_no_other(tmp_path):
    straight = run(train_adapter, tmp_path, None, nodes=2, per_node=2)
    base_bytes = sum(parameter.nbytes for parameter in model_with_dropout().bfloat16().parameters())
    assert sum(path.stat().st_size for path in tmp_path.glob("node0/*-5/*.safetensors")) < base_bytes / 2
    for node in range(2):
        (disk(tmp_path, node) / "checkpoint-10").rename(tmp_path / f"gone{node}")
    for refusal in run(train_adapter, tmp_path, True, 1, nodes=2, per_node=2, may_fail=True):
        assert "trained on other values" in refusal.message and "same base" in refusal.message
    resumed = run(train_adapter, tmp_path, True, nodes=2, per_node=2)
    assert resumed[0].steps[0] == 6
    assert_identical([each.weights for each in straight + resumed])


def train_with_an_unsaved_best(root):
    """Step 6 is the best, and of the saved ones step 4."""
    scores, saved = iter([3, 2, 1, 4, 5, 6]), {}

    def keep_a_copy(state, model, **_):
        saved[state.global_step] = weights(model)
        if state.global_step == 4:
            shutil.copytree(disk(root) / "checkpoint-4", disk(root) / "checkpoint-mine")

    (disk(root) / "data").mkdir(parents=True)
    for folder in (disk(root), disk(root) / "data"):
        (folder / "manifest.json").write_text('{"format_version": 1, "rows": 53}')
    schedule = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4, "save_total_limit": 1, "max_steps": 12}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
    trainer = new_trainer(disk(root), callbacks=[OnEvents(save=keep_a_copy)], **schedule, **best)
    trainer.compute_metrics = lambda _: {"score": next(scores)}
    trainer.train(True)
    return saved[4], weights(trainer.model)


def test_rotation_keeps_the_best_saved_step_and_what_the_user_put_there(tmp_path):
    results = run(train_with_an_unsaved_best, tmp_path, nodes=2)
    assert_trained(weights(model_with_dropout()), [each for pair in results for each in pair])
    kept = {"checkpoint-4", "checkpoint-12", "checkpoint-mine", "data", "manifest.json"}
    assert {path.name for path in disk(tmp_path, 1).iterdir()} == kept
