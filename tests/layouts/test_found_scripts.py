"""Scripts that have once differed from the stock Trainer, cut down to what they need."""

import pytest
from scripts import Script

FOUND = {
    "the evaluation loss of a subclass with a short last batch": Script(
        "regression",
        ["2x1"],
        {"second_forward": {"with_gradient": False}, "evaluation": {"when": "end", "rows": 7, "metrics": "plain"}},
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_it_agrees_with_the_stock_trainer(checker, name):
    assert not (faults := checker.faults(FOUND[name])), "\n".join(map(str, faults))
