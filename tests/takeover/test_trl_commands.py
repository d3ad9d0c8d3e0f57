"""TRL's own commands, unedited, train one model on two unequal nodes."""

import pytest
from tools import compare


@pytest.mark.parametrize("tool", ["trl sft", "trl dpo"])
def test_a_command_ends_with_one_model_as_good_as_its_own(tool, tmp_path):
    result = compare(tool, tmp_path)
    assert result.own_loss < 0.9 * result.first_loss and result.loss < 1.02 * result.own_loss
    assert "2 replicas of 1 + 2 processes" in result.output and "Translated: optim=adamw_torch" in result.output
