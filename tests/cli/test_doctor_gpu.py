"""`hf-detonation doctor --gpu`."""

import os
import re
import sys
import time

import psutil
import pytest
from processes import run_commands, starting_with

from hf_detonation.cli import main
from hf_detonation.cli.doctor_gpu.running import run_together
from hf_detonation.config.memory_choices import MEMORY_CHOICES

TRAININGS = "Trainer, one device", "Trainer, sharded", "Open run, two nodes"
LACKING = "datasets", "evaluate", "matplotlib", "peft", "pyarrow", "trl", "xxhash", "zstandard"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_part_runs(tmp_path, device):
    """With the variables of another run around it, and without the packages that a bare GPU machine may lack."""
    others = {"RANK": "3", "WORLD_SIZE": "8", "HF_DETONATION_CONFIG": "no/such.yaml", "TMPDIR": str(tmp_path)}
    others["PYTHONPATH"] = starting_with(f"import sys; sys.modules.update(dict.fromkeys({LACKING}))", tmp_path)
    command = [sys.executable, "-m", "hf_detonation.cli", "doctor", "--gpu", "--device", device]
    (report,) = run_commands(command, env=os.environ | others, timeout=295)
    assert report.returncode == 0, report.stdout
    rows = re.findall(r"^\| (.*?) +\| (ok|skipped) +\| (.*) \|$", report.stdout, re.MULTILINE)
    details = {part: text for part, result, text in rows if result == "ok"}
    skipped = {part for part, result, _ in rows if result == "skipped"}
    assert skipped <= ({"Trainer, sharded", "Open run, two nodes"} if device == "cuda" else set()), report.stdout

    kind, back_end = ("GPU", "triton back end") if device == "cuda" else ("CPU", "cpu back end")
    checked = {name for part in details if part.startswith(f"{kind} kernels") for name in part[13:].split(", ")}
    assert checked == {"encode", "apply", "accumulate", "send", "receive", "descend", "scan"}
    for part in set(TRAININGS) - skipped:
        before, after = map(float, re.match(r"Loss (\S+) to (\S+) ", details[part]).groups())
        assert after < before - 1.5 and back_end in details[part]
    peaks = {part: re.findall(r"([\d.]+) ([MG])B", text) for part, text in details.items() if part.startswith("Memory")}
    assert {f"Memory: {name}" for name in (*MEMORY_CHOICES, "offload, weight_bits=16")} <= set(peaks)
    for part, sizes in peaks.items():
        true, predicted = (float(number) * {"M": 1, "G": 1000}[unit] for number, unit in sizes)
        assert true == pytest.approx(predicted, rel=0.25), part  # a process also holds Python's objects
    assert "to the bit" in details["Save and resume"]
    assert "times fused AdamW's" in details["Step time"] and back_end in details["Step time"]
    assert not list(tmp_path.glob("hf-detonation-*"))


PART = """
import os, pathlib, subprocess, sys, time
from hf_detonation.cli.doctor_gpu.report import Row
from hf_detonation.cli.doctor_gpu.running import hand_over, show_stack_when_ended

show_stack_when_ended()
fault, folder = sys.argv[1], pathlib.Path(sys.argv[2])
if fault == "hangs":
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    hand_over(Row("its worker", "ok", str(worker.pid)), folder)
    time.sleep(600)
hand_over(Row(f"before it {fault}", "ok", ""), folder)
if fault == "raises":
    import no_such_extra
if fault == "dies":
    os.kill(os.getpid(), 9)
"""


def test_a_part_that_fails_hides_no_other_and_leaves_no_process(tmp_path, capsys):
    commands = {fault: [sys.executable, "-c", PART, fault] for fault in ("hangs", "raises", "dies", "works")}
    rows = {row.part: row for row in run_together(commands, tmp_path, os.environ, time.monotonic() + 5)}
    assert {part for part, row in rows.items() if row.result == "FAILED"} == {"hangs", "raises", "dies"}
    assert {"before it raises", "before it dies", "before it works"} <= set(rows)
    assert "time limit" in rows["hangs"].details and "Killed" in rows["dies"].details
    assert rows["raises"].details == "ModuleNotFoundError: No module named 'no_such_extra'"
    assert 'File "<string>", line 11' in capsys.readouterr().err  # where it hung
    worker = int(rows["its worker"].details)
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "message"), [(["--join", "127.0.0.1:9"], "not allowed with"), (["--num_processes", "2"], "takes no")]
)
def test_the_flags_of_the_other_forms_are_refused(capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["doctor", "--gpu", *flags])
    assert message in capsys.readouterr().err
