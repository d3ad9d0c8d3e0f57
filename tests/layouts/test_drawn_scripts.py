"""A few scripts that Hypothesis composes, always the same ones. `make benchmark-layouts` runs a thousand."""

from contextlib import suppress

from processes import run
from scripts import Script, draw_scripts
from scripts.checker import Unfit
from scripts.comparison import differences
from scripts.run import perform

COUNT, SEED = 10, 0


def test_each_script_gives_the_stock_trainers_result_on_its_layouts(checker):
    compared, faults = 0, []
    for script in draw_scripts(COUNT, SEED):
        with suppress(Unfit):
            faults += checker.faults(script)
            compared += 1
    assert not faults, "\n\n".join(map(str, [checker.minimise(faults[0], seconds=30), *faults[1:]]))
    assert compared >= COUNT - 2


def test_a_write_in_a_pass_counts_once_though_one_process_reads_between_micro_batches(checker):
    write = {"how": "lerp_", "weight": "newest", "moment": "inside_layer"}
    read = {"how": "deepcopy", "weight": "head", "moment": "on_substep_end", "main_only": True}
    assert not checker.faults(Script("llama", ["1x2"], {"write_weight": write, "read_weight": read}))


def differences_after(changes):
    """Of a script from itself with each of `changes`, all on the stock Trainer."""
    actions = {"read_weight": {"how": "max", "weight": "head", "moment": "on_step_end", "main_only": False}}
    plain, *others = (perform(Script("llama", [], actions | each), stock=True) for each in ({}, *changes))
    return [{each.kind for each in differences(plain, [other], replicas=1)} for other in others]


def test_the_comparison_notices_a_lost_row_and_a_lost_write():
    lost_row = {"uneven_rows": {"count": 35, "drop_last": False}}
    write = {"write_gradient": {"how": "row*=", "weight": "inner", "moment": "on_pre_optimizer_step"}}
    ((same, after_row, after_write),) = run(differences_after, [{}, lost_row, write])
    assert not same and "weights" in after_write
    assert {"rows", "weights", "read values", "logged loss"} <= after_row
