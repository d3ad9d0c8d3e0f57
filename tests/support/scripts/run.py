"""Runs a script in this process, on the stock Trainer or on ours, and keeps all that the script could see."""

import faulthandler
import io
import os
import signal
import warnings
import zlib
from collections import Counter, defaultdict
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from typing import NamedTuple

import datasets
import torch
import transformers
from training import arguments, wholes
from transformers import Trainer, TrainerCallback

from hf_detonation import DetonationConfig, DetonationTrainer

from .models import MODELS, rows
from .script import ACTIONS

GLOBAL_BATCH = 12  # every layout's processes divide it
# `on_prediction_step` is left out, since more processes need fewer of those steps.
EVENTS = (
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
    *("on_optimizer_step", "on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end", "on_train_end"),
)
MOMENTS = (*EVENTS, "before_train", "after_train", "before_forward", "inside_layer", "in_loss")
WEIGHTS = ("embedding", "inner", "vector", "head", "newest")


class Outcome(NamedTuple):
    """Of one call of `train`, on one process."""

    first: dict[str, torch.Tensor]
    last: dict[str, torch.Tensor]
    """The weights and the buffers."""
    logs: list[dict]
    notes: dict[str, torch.Tensor]
    rows: Counter
    """How often each row, known by its step and a checksum, has given a gradient."""
    coarse: bool


class Run:
    """What the actions change before the Trainer is built. An action must not ask which Trainer that is."""

    def __init__(self, script):
        torch.manual_seed(0)
        self.script = script
        self.kind, self.processes = MODELS[script.model], int(os.environ.get("WORLD_SIZE", 1))
        self.model = self.kind.build()
        self.inner, self.head = map(self.model.get_submodule, (self.kind.inner, self.kind.head))
        self.newest = self.inner
        """The module that an action has added last."""
        self.rows = partial(rows, script.model)
        self.arguments = {
            "max_steps": 4,
            "learning_rate": 0.05,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0.0,
            "logging_steps": 1,
            "per_device_train_batch_size": GLOBAL_BATCH // self.processes,
            "per_device_eval_batch_size": 3,
            "label_names": [self.kind.labels],
        }
        self.options = {"train_dataset": self.rows(3 * GLOBAL_BATCH, seed=1), "eval_dataset": self.rows(7, seed=2)}
        """For the Trainer's constructor."""
        self.callbacks = []
        self.terms = []
        """Each is called with the inputs, the outputs and the count of labels, and is added to the training loss."""
        self.ddp_terms = []
        """Those of them that the script multiplies by the number of processes, to undo the mean over those."""
        self.resume_from = None
        self.trainer = None
        self.names = {}
        self.counts_rows = True
        """Whether a backward pass is one that trains."""
        self._calls, self._notes, self._rows = defaultdict(list), {}, Counter()

    @property
    def step(self):
        return self.trainer.state.global_step

    @property
    def has_token_labels(self):
        return self.kind.labels == "labels" and self.rows(1, seed=0)[0]["labels"].ndim == 1

    def name(self, weight):
        """The name in the model of one of `WEIGHTS`."""
        if not self.names:
            names = {id(each): name for name, each in self.model.named_parameters()}
            chosen = {
                "embedding": next(each for each in self.model.parameters() if each.ndim > 1),
                "inner": self.inner.weight,
                "vector": [each for each in self.model.parameters() if each.ndim == 1 and len(each) > 5][-2],
                "head": self.head.weight,
                "newest": [*self.newest.parameters(), self.inner.weight][0],
            }
            self.names = {role: names[id(each)] for role, each in chosen.items()}
        return self.names[weight]

    def weight(self, weight):
        return self.model.get_parameter(self.name(weight))

    def at(self, moment, function):
        """Have `function()` called at one of `MOMENTS`, and see to it that the moment comes."""
        self._calls[moment].append(function)
        if moment == "on_substep_end":
            self.arguments.setdefault("gradient_accumulation_steps", 2)
        elif moment == "on_evaluate":
            self.arguments = {"eval_strategy": "steps", "eval_steps": 3} | self.arguments
        elif moment == "on_save":
            self.arguments = {"save_strategy": "steps", "save_steps": 3} | self.arguments
        elif moment == "in_loss":
            self.terms.append(lambda *_: self._reach(moment) or 0)

    def note(self, name, value):
        """Keep a value that the script has read, to be compared with the stock Trainer's."""
        name = f"{name} at step {self.step}"
        plain = value.tolist() if hasattr(value, "tolist") else value
        self._notes[f"{name}, #{sum(each.startswith(name) for each in self._notes)}"] = torch.tensor(plain).double()

    def train(self, stock, resume_from=None):
        first = self._state()
        self._watch()
        # The stock Trainer gets plain SGD, which is what `full` with `sgd` promises.
        own = {"optim": "sgd"} if stock else {}
        method = {} if stock else {"detonation": DetonationConfig(method="dense", update="sgd")}
        callback = TrainerCallback()
        for event in self._calls.keys() & EVENTS:
            setattr(callback, event, partial(self._reach, event))
        kind, args = Trainer if stock else DetonationTrainer, arguments(use_cpu=True, **self.arguments, **own)
        self.trainer = self._with_terms(kind)(
            self.model, args, callbacks=[callback, *self.callbacks], **self.options, **method
        )
        if stock and not (self.kind.counts_labels or self._has_own_loss):
            # It adds up the mean losses of such a model's micro-batches, where its manual promises their mean.
            self.trainer.loss_is_scaled_for_ga = False
        self._reach("before_train")
        self.trainer.train(resume_from_checkpoint=resume_from)
        self._reach("after_train")
        self.trainer.accelerator.wait_for_everyone()  # here the others lend their shards to a process that reads alone
        return Outcome(first, self._state(), self.trainer.state.log_history, self._notes, self._rows, args.bf16)

    @property
    def _has_own_loss(self):
        return self.terms or "compute_loss_func" in self.options or "label_smoothing_factor" in self.arguments

    def _with_terms(self, kind):
        """A subclass only where the script needs one, since our Trainer treats a loss of the user's differently."""

        run = self

        class OwnLoss(kind):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, dict(inputs), True, num_items_in_batch)
                for term in run.terms if model.training else ():
                    loss = loss + self.factor(term) * term(inputs, outputs, num_items_in_batch)
                return (loss, outputs) if return_outputs else loss

            def factor(self, term):
                return 1

        class WrittenForDdp(OwnLoss):
            def factor(self, term):
                return self.accelerator.num_processes if term in run.ddp_terms else 1

        return WrittenForDdp if self.ddp_terms else OwnLoss if self.terms else kind

    def _reach(self, moment, *args, **kwargs):
        for function in self._calls[moment]:
            function()

    def _watch(self):
        batch = []

        def before_forward(model, args, inputs):
            if model.training:
                (main,) = (inputs[name] for name in ("input_ids", "pixel_values", "past_values") if name in inputs)
                batch[:] = [zlib.crc32(row[row != 0].double().numpy().tobytes()) for row in main.detach()]
                self._reach("before_forward")

        def count_rows(checksums, gradient):
            used = (gradient.flatten(1).any(1) & self.counts_rows).tolist()
            self._rows.update((self.step, row) for row, is_used in zip(checksums, used, strict=True) if is_used)

        def after_head(head, args, output):
            if output.requires_grad:
                output.register_hook(partial(count_rows, list(batch)))

        self.model.register_forward_pre_hook(before_forward, with_kwargs=True)
        self.inner.register_forward_pre_hook(lambda inner, _: self._reach("inside_layer") if inner.training else None)
        self.head.register_forward_hook(after_head)

    def _state(self):
        named = dict((*self.model.named_parameters(), *self.model.named_buffers()))
        copies = (torch.view_as_real(each) if each.is_complex() else each for each in wholes(named.values()))
        return dict(zip(named, copies, strict=True))


def compose(script):
    run = Run(script)
    for name in (name for name in ACTIONS if name in script.actions):
        ACTIONS[name].apply(run, **script.actions[name])
    return run


def perform(script, stock):
    """The outcome of the script's training, and that of its resumed training if it has one."""
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)  # shows where it hangs, and ends it
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    quiet = io.StringIO()
    with warnings.catch_warnings(action="ignore"), redirect_stdout(quiet), redirect_stderr(quiet):
        run = compose(script)
        outcomes = [run.train(stock)]
        if run.resume_from:
            outcomes.append(compose(script).train(stock, run.resume_from))
    return outcomes
