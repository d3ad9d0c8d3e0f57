"""Scripts that have once differed from the stock Trainer, cut down to what they need."""

import pytest
from scripts import Script

FEW_ROWS = {"uneven_rows": {"count": 13, "drop_last": False}}
ACCUMULATION = {"accumulation": {"steps": 2, "sync_each_batch": True}}
FOUND = {
    "a last batch that leaves a process no row": Script(
        "llama", ["2x1"], FEW_ROWS | ACCUMULATION | {"count_tokens": {}, "resume": {"step": 1}}
    ),
    "a short last batch under means, sums and a penalty": Script(
        "tagger",
        ["2x1"],
        {
            "uneven_rows": {"count": 31, "drop_last": False},
            "ignored_labels": {"whole_rows": False},
            "term_over_count": {"written_for_ddp": False},
            "weight_penalty": {"how": "squares", "weight": "inner"},
        },
    ),
    "a write to a gradient between micro-batches that would not be averaged": Script(
        "llama",
        ["1x2"],
        {
            "accumulation": {"steps": 3, "sync_each_batch": False},
            "write_gradient": {"how": "slice.zero_", "weight": "inner", "moment": "on_substep_end"},
        },
    ),
    "a hook that `on_train_begin` gives to a weight that was frozen at the save": Script(
        "patchtst",
        ["1x2"],
        {
            "resume": {"step": 1},
            "gradient_hook": {"how": "scale", "weight": "embedding", "moment": "on_train_begin"},
            "freeze": {"weight": "embedding", "when": "until step 2"},
        },
    ),
    "a gradient that is set to zero, after a pass that gave the weight none": Script(
        "regression",
        ["1x2"],
        {
            "assign_gradient": {"how": "zeros_like", "weight": "inner"},
            "weight_decay": {},
            "second_backward": {"create_graph": False},
        },
    ),
    "a stream's last rows under `drop_last` and a subclass's loss": Script(
        "t5",
        ["1x2"],
        {
            "uneven_rows": {"count": 25, "drop_last": True},
            "term_over_count": {"written_for_ddp": False},
            "stream": {"files": 3, "first": "take", "second": "map"},
        },
    ),
    "the evaluation loss of a subclass with a short last batch": Script(
        "regression",
        ["2x1"],
        {"second_forward": {"with_gradient": False}, "evaluation": {"when": "end", "rows": 7, "metrics": "plain"}},
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_it_agrees_with_the_stock_trainer(checker, name):
    assert not (faults := checker.faults(FOUND[name])), "\n".join(map(str, faults))
