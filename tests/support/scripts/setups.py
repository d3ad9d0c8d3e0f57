"""Actions that change the model, the data or the Trainer's arguments. They apply in this order."""

import datasets
import peft
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import EarlyStoppingCallback, default_data_collator

from .run import GLOBAL_BATCH, WEIGHTS
from .script import action

BOTH = (False, True)
PLACES = ("inner", "head")


def _append(run, place, name, module):
    """Pass a layer's output through a new module of that layer."""
    layer, run.newest = getattr(run, place), module
    layer.add_module(name, module)
    layer.register_forward_hook(lambda layer, args, output: getattr(layer, name)(output))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(1.1))

    def forward(self, values):
        return values * self.factor


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.turns = nn.Parameter(torch.randn(5, dtype=torch.cfloat) / 4)

    def forward(self, values):
        return values + (values.float().unsqueeze(-1) * self.turns).sin().imag.mean(-1)


class Drift(nn.Module):
    """Its buffer changes in every training pass, by a rule that does not depend on the rows."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("shift", torch.zeros(3))

    def forward(self, values):
        if self.training and self.in_place:
            self.shift.mul_(0.9).add_(0.0101)
        elif self.training:
            self.shift = 0.9 * self.shift + 0.0101
        return values * (1 + self.shift.sum())


@action(place=PLACES)
def scalar_weight(run, place):
    _append(run, place, "scale", Scale())


@action(place=PLACES)
def complex_weight(run, place):
    _append(run, place, "rotation", Rotation())


@action(place=PLACES, in_place=BOTH)
def changing_buffer(run, place, in_place):
    _append(run, place, "drift", Drift(in_place))


@action()
def tied_weights(run):
    """Two blocks, or a block and the rest, share a vector. Checkpoints need the model to declare that."""
    vectors = {name: each for name, each in run.model.named_parameters() if each.shape == (14,) and each.all()}
    source, *_, target = vectors
    owner, _, name = target.rpartition(".")
    setattr(run.model.get_submodule(owner), name, vectors[source])
    run.model._tied_weights_keys = (run.model._tied_weights_keys or {}) | {target: source}


@action(reentrant=BOTH)
def gradient_checkpointing(run, reentrant):
    if run.model.supports_gradient_checkpointing:
        options = {"use_reentrant": reentrant}
        run.arguments |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


@action(rank=(1, 3), dora=BOTH)
def lora(run, rank, dora):
    """The stock Trainer's checkpoints then hold the adapter alone, so a script that loads one changes nothing else."""
    reloads = run.script.actions.keys() & {"resume", "best_model"}
    if reloads and "changing_buffer" in run.script.actions:
        return
    config = peft.LoraConfig(r=rank, target_modules=[run.kind.inner], use_dora=dora, init_lora_weights=False)
    run.model = peft.get_peft_model(run.model, config)
    run.inner = run.model.base_model.model.get_submodule(run.kind.inner)
    run.newest = run.inner.lora_A
    if reloads:
        run.names = dict.fromkeys(WEIGHTS, f"base_model.model.{run.kind.inner}.lora_A.default.weight")


@action(weight=WEIGHTS, when=("always", "from step 2", "until step 2", "every other step"), frequency=2)
def freeze(run, weight, when):
    if when == "always":
        run.weight(weight).requires_grad_(False)
    elif run.weight(weight).requires_grad:
        steps = {"from step 2": range(2, 99), "until step 2": range(2), "every other step": range(1, 99, 2)}[when]
        run.at("on_step_begin", lambda: run.weight(weight).requires_grad_(run.step not in steps))


@action(count=(5, 13, 25, 31, 34), drop_last=(False, False, True), frequency=2)
def uneven_rows(run, count, drop_last):
    run.options["train_dataset"] = run.rows(count, seed=1)
    if drop_last and count > GLOBAL_BATCH:  # it holds for evaluation too, whose batches grow with the processes
        run.arguments |= {"dataloader_drop_last": True, "per_device_eval_batch_size": 1}
        run.options["eval_dataset"] = run.rows(GLOBAL_BATCH, seed=2)


@action(whole_rows=BOTH, frequency=2)
def ignored_labels(run, whole_rows):
    """The processes then have unequal numbers of labels. With `whole_rows`, one may have none."""
    for data in (run.options["train_dataset"], run.options["eval_dataset"]) if run.has_token_labels else ():
        for place, row in enumerate(data):
            is_blank = whole_rows and place % 5 < 2 and data is run.options["train_dataset"]
            row["labels"][: None if is_blank else place % 4] = -100


@action()
def padded_batches(run):
    """Rows of unequal length, which the collator pads to the longest of its batch."""
    if not run.has_token_labels:
        return
    for data in (run.options["train_dataset"], run.options["eval_dataset"]):
        data[:] = [
            {name: each[: len(each) - place % 3] for name, each in row.items()} for place, row in enumerate(data)
        ]

    def collate(rows):
        ids, labels = ([torch.as_tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
        ids = pad_sequence(ids, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": pad_sequence(labels, True, -100)}

    run.options["data_collator"] = collate


STREAM_STEPS = {
    "nothing": lambda stream: stream,
    "skip": lambda stream: stream.skip(5),
    "take": lambda stream: stream.take(26),
    "shuffle": lambda stream: stream.shuffle(seed=3, buffer_size=7),
    "filter": lambda stream: stream.filter(lambda row, place: place % 5 != 1, with_indices=True),
    "map": lambda stream: stream.map(lambda batch: batch, batched=True, batch_size=5),
}


@action(files=(1, 3, 4), first=STREAM_STEPS, second=STREAM_STEPS, frequency=2)
def stream(run, files, first, second):
    rows = [{name: each.tolist() for name, each in row.items()} for row in run.options["train_dataset"]]
    rows += [{name: each.tolist() for name, each in row.items()} for row in run.rows(GLOBAL_BATCH, seed=3)]
    source = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=files)
    run.options["train_dataset"] = STREAM_STEPS[second](STREAM_STEPS[first](source))
    run.options.setdefault("data_collator", default_data_collator)


@action()
def arrow_table(run):
    """A `datasets.Dataset`, with a column that Trainer must remove."""
    if isinstance(data := run.options["train_dataset"], list):
        rows = [{name: each.tolist() for name, each in row.items()} | {"source": "web"} for row in data]
        run.options["train_dataset"] = datasets.Dataset.from_list(rows)


@action(order=("sequential", "data_seed"))
def row_order(run, order):
    run.arguments |= {"data_seed": 7} if order == "data_seed" else {"train_sampling_strategy": order}


@action(count=(1, 1.5, 2))
def epochs(run, count):
    if hasattr(run.options["train_dataset"], "__len__"):
        run.arguments |= {"max_steps": -1, "num_train_epochs": count}


@action(steps=(2, 3), sync_each_batch=(True, True, False), frequency=2)
def accumulation(run, steps, sync_each_batch):
    options = {"gradient_accumulation_kwargs": {"sync_each_batch": sync_each_batch}}
    run.arguments |= {"gradient_accumulation_steps": steps, "accelerator_config": options}


@action(one_replica=lambda **options: True, norm=(0.05, 1.0))
def clipping(run, norm):
    run.arguments["max_grad_norm"] = norm


@action(kind=("linear", "cosine", "polynomial", "inverse_sqrt", "reduce_lr_on_plateau"), warmup=(0, 1, 0.4))
def scheduler(run, kind, warmup):
    run.arguments |= {"lr_scheduler_type": kind, "warmup_steps": warmup}
    if kind == "reduce_lr_on_plateau":  # no step gains half, so the rate falls at each evaluation but the first
        options = {"patience": 0, "factor": 0.5, "threshold": 0.5}
        run.arguments |= {"lr_scheduler_kwargs": options, "eval_strategy": "steps", "eval_steps": 1}


@action()
def weight_decay(run):
    run.arguments["weight_decay"] = 0.3


@action(frequency=2)
def bf16(run):
    run.arguments["bf16"] = True


@action(every=(2, 3, "epoch"), first_step=BOTH)
def rarer_logs(run, every, first_step):
    run.arguments |= {"logging_strategy": every} if every == "epoch" else {"logging_steps": every}
    run.arguments["logging_first_step"] = first_step


@action()
def count_tokens(run):
    run.arguments["include_num_input_tokens_seen"] = "non_padding" if "data_collator" in run.options else "all"


@action(flag=("should_training_stop", "should_epoch_stop", "should_evaluate", "should_log"))
def control_flag(run, flag):
    run.at("on_step_end", lambda: run.step == 2 and setattr(run.trainer.control, flag, True))


def _metrics(result):
    """They depend on the order of the rows, and on each being there once."""
    outputs = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    by_row = torch.tensor(outputs).flatten(1).double()
    by_row = (by_row * (by_row != -100)).square().sum(1)
    found = {"rows": len(result.label_ids), "size_by_place": by_row @ torch.arange(1.0, len(by_row) + 1).double()}
    return found | ({} if result.losses is None else {"last_loss": result.losses[-1], "inputs": len(result.inputs)})


METRICS = {
    "none": {},
    "plain": {},
    "with inputs and losses": {"include_for_metrics": ["inputs", "loss"]},
    "kept on the host": {"eval_accumulation_steps": 1},
}


@action(when=("steps", "epoch", "start", "end"), rows=(1, 7, 12), metrics=METRICS, frequency=3)
def evaluation(run, when, rows, metrics):
    if "dataloader_drop_last" not in run.arguments:
        run.options["eval_dataset"] = (run.options["eval_dataset"] * 2)[:rows]
    run.options |= {} if metrics == "none" else {"compute_metrics": _metrics}
    run.arguments |= METRICS[metrics]
    if when == "end":
        run.at("after_train", lambda: run.trainer.evaluate())
    else:
        run.arguments |= {"eval_on_start": True} if when == "start" else {"eval_strategy": when, "eval_steps": 2}


@action(stop_early=BOTH)
def best_model(run, stop_early):
    """The earliest checkpoint has the lowest `time`, so it is the best. Close losses might be ranked either way."""
    run.arguments |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    run.arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "time", "greater_is_better": False}
    others = run.options.get("compute_metrics", lambda result: {})
    run.options["compute_metrics"] = lambda result: others(result) | {"time": run.step}
    run.callbacks += [EarlyStoppingCallback(2)] * stop_early


@action(moment=("before_train", "after_train"))
def predict(run, moment):
    def call():
        result = run.trainer.predict(run.options["eval_dataset"])
        run.note("predictions", result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions)
        run.note("predicted labels", result.label_ids)
        run.note("prediction loss", result.metrics["test_loss"])

    run.at(moment, call)


@action(moment=("on_step_end", "after_train"))
def save_model(run, moment):
    def save():
        run.trainer.save_model("saved")
        if run.trainer.is_world_process_zero():
            name = "adapter_model" if isinstance(run.model, peft.PeftModel) else "model"
            saved = sorted(load_file(f"saved/{name}.safetensors").items())
            run.note("main: the saved model", torch.cat([each.flatten().abs() for _, each in saved]))

    run.at(moment, save)


@action(step=(1, 1, 2, 3), frequency=4)
def resume(run, step):
    """After the run, a new Trainer goes on from the checkpoint of that step.

    This steers clear of where the stock Trainer itself resumes inexactly. It forgets the losses since its last log,
    skips the `on_epoch_end` that follows a checkpoint, and loses its place after a stream's epoch or one cut short.
    """
    run.arguments |= {"save_strategy": "steps", "save_steps": step, "logging_strategy": "steps", "logging_steps": 1}
    is_stream, has_lost_place = not hasattr(run.options["train_dataset"], "__len__"), []

    def on_save():
        if run.step == step < run.trainer.state.max_steps and not has_lost_place:
            run.resume_from = f"out/checkpoint-{step}"

    def on_epoch_end():
        if run.step <= step and (is_stream or run.trainer.state.epoch % 1):
            run.resume_from, has_lost_place[:] = None, [True]
        elif run.step == step:
            run.trainer.control.should_save = True

    run.at("on_save", on_save)
    run.at("on_epoch_end", on_epoch_end)


@action()
def train_again(run):
    run.at("after_train", lambda: run.trainer.train())
