"""A callback that asks only one process to log, evaluate, save or stop; and the loss that is logged."""

import pytest
import torch
from processes import rank, run
from training import arguments, assert_trained, language_model, rows, weights
from transformers import TrainerCallback

from hf_detonation import DetonationConfig, DetonationTrainer

# The event and step at which a flag gets a value, on which ranks, other arguments, and the steps at which all act.
CASES = {
    "save": ("step_end", 2, "should_save", True, [1], {}, {"save": [4]}),
    "evaluate": ("step_begin", 0, "should_evaluate", True, [0], {}, {"evaluate": [3]}),
    "log": ("step_end", 1, "should_log", True, [2], {}, {"log": [3]}),
    "stop": ("step_end", 1, "should_training_stop", True, [2], {}, {"train_end": [3]}),
    "stop amid a step": (
        *("substep_end", 0, "should_training_stop", True, [1]),
        *({"gradient_accumulation_steps": 2}, {"train_end": [3]}),
    ),
    "end the epoch": ("step_end", 1, "should_epoch_stop", True, [0], {}, {"epoch_end": [3], "train_end": [3]}),
    "stop after an evaluation": (
        *("evaluate", 2, "should_training_stop", True, [0]),
        *({"eval_strategy": "steps", "eval_steps": 2}, {"evaluate": [2, 4], "train_end": [4]}),
    ),
    "save after a log": ("log", 2, "should_save", True, [0], {"logging_steps": 2}, {"save": [4], "log": [2, 4]}),
    "save at the last step": ("step_end", 5, "should_save", True, [1], {}, {"save": [5]}),
    "skip a log": ("step_end", 2, "should_log", False, [1], {"logging_steps": 2}, {"log": [2, 4]}),
    "all save": ("step_end", 2, "should_save", True, [0, 1, 2], {}, {"save": [2]}),
    "all skip a log": ("step_end", 2, "should_log", False, [0, 1, 2], {"logging_steps": 2}, {"log": [4]}),
    "all stop": (
        *("evaluate", 2, "should_training_stop", True, [0, 1, 2]),
        *({"eval_strategy": "steps", "eval_steps": 2}, {"evaluate": [2], "train_end": [2]}),
    ),
}
WATCHED = ("save", "evaluate", "log", "epoch_end", "train_end")
SMALL = {"num_hidden_layers": 1, "hidden_size": 16}


def follow(event, step, flag, value, ranks, changes):
    callback, seen = TrainerCallback(), {name: [] for name in WATCHED}

    def handler(name):
        def handle(args, state, control, logs=None, **_):
            if name != "log" or "loss" in logs:
                seen.get(name, []).append(state.global_step)
                if (name, state.global_step) == (event, step) and rank() in ranks:
                    setattr(control, flag, value)

        return handle

    for name in {event, *WATCHED}:
        setattr(callback, f"on_{name}", handler(name))
    model, args = language_model(**SMALL), arguments(**{"max_steps": 5, "logging_steps": 100} | changes)
    DetonationTrainer(model, args, train_dataset=rows(64), eval_dataset=rows(6), callbacks=[callback]).train()
    return seen, weights(model)


def follow_each():
    return {name: follow(*case[:-1]) for name, case in CASES.items()}


def test_all_act_within_two_steps_on_a_flag_of_one_and_at_once_on_a_flag_of_all():
    everyone = run(follow_each, nodes=3)
    for name, (*_, acted) in CASES.items():
        expected = {"save": [], "evaluate": [], "log": [], "train_end": [5]} | acted
        assert [{key: own[name][0][key] for key in expected} for own in everyone] == [expected] * 3, name
        assert_trained(weights(language_model(**SMALL)), [own[name][1] for own in everyone])


def log_losses(method, kept):
    """The second replica keeps only `kept` labels of each row. Nothing is learnt, so both methods see one model."""

    def collate(features):
        inputs = torch.utils.data.default_collate(features)
        inputs["labels"][:, 1 + kept if rank() else 32 :] = -100
        return inputs

    args = arguments(max_steps=3, logging_steps=2, learning_rate=0.0, save_strategy="steps", save_steps=1)
    config = DetonationConfig(method=method)
    trainer = DetonationTrainer(language_model(**SMALL), args, collate, rows(12), detonation=config)
    return trainer.train().training_loss, trainer.state.log_history[0]["loss"]


def log_with_each():
    return [[log_losses(method, kept) for method in ("dense", "diloco")] for kept in (0, 2)]


def test_under_local_steps_the_logged_loss_counts_each_replica_by_its_labels():
    for own in run(log_with_each, nodes=2):
        for dense, diloco in own:
            assert diloco == pytest.approx(dense, rel=1e-5) and min(diloco) > 4.7  # log(131) is 4.88
