"""`fetch`, `logs` and `stop` beside an unchanged script, by the real commands."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from cluster import wait_until
from launches import Launches
from open_runs import coordinating
from training import batch, language_model, weights
from transformers import AutoModelForCausalLM

from hf_detonation.cli import main

SCRIPT = """
import os, sys, time
from training import arguments, language_model, rows
from transformers import Trainer, TrainerCallback

class Orders(TrainerCallback):
    def on_step_end(self, args, state, control, **unused):
        time.sleep(0.05)
        if os.path.exists(f"{sys.argv[1]}.fails"):
            os.remove(f"{sys.argv[1]}.fails")
            raise KeyError("a bad \\x1b[2J row")
        control.should_training_stop |= os.path.exists("last") and state.global_step >= int(open("last").read())

saving = {"save_strategy": "steps", "save_steps": 20, "eval_strategy": "steps", "eval_steps": 20, "save_total_limit": 2}
args = arguments(output_dir=sys.argv[1], max_steps=10**5, use_cpu=True, metric_for_best_model="loss", **saving)
trainer = Trainer(language_model(), args, train_dataset=rows(400), eval_dataset=rows(4, 900), callbacks=[Orders()])
trainer.train()
trainer.save_model()
"""


def loss_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(**batch(16, 1000)).loss.item()


def test_a_run_is_fetched_stopped_and_goes_on_from_the_folder_with_none_of_its_nodes(tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    untrained, kept = language_model()(**batch(16, 1000)).loss.item(), tmp_path / "kept"
    with coordinating(silent_seconds=15) as client, Launches(client, tmp_path) as launches, ExitStack() as stack:

        def command(name, *words):
            main([name, str(client.address), *map(str, words)])
            return capsys.readouterr().out

        def follow(folder):
            words = [sys.executable, "-m", "hf_detonation.cli", "fetch", str(client.address), folder, "--follow"]
            process = stack.enter_context(subprocess.Popen(words, stdout=-1, stderr=-2, text=True))
            stack.callback(process.kill)
            return process

        def wait_for_step(step):
            wait_until(lambda: client.call("status")["step"] > step, f"step {step}", 120)

        nodes, follower = [launches.start(name, "--start-nodes", "2") for name in "ab"], follow(kept)
        wait_for_step(45)
        assert "is in" in command("fetch", tmp_path / "now") and loss_of(tmp_path / "now") < 0.8 * untrained

        (tmp_path / "b.fails").touch()
        wait_until(lambda: "KeyError: 'a bad" in command("status"), "the error")
        assert r"KeyError: 'a bad \x1b[2J row'" in (said := command("logs", "--name", "b")) and "\x1b" not in said
        wait_until(lambda: "has joined" in launches.log("b"), "its return", 120)
        assert re.search(r"adaptive_demo, 2 x 1 .*\n.*has joined after", launches.log("b"))

        step = int(re.search(r"stopped at step (\d+)", command("stop"))[1])
        saved = [
            json.loads((tmp_path / name / f"checkpoint-{step}/manifest.json").read_text())
            for name in ("a", "b", "kept")
        ]
        assert [node.wait(60) for node in nodes] == [143, 143]
        assert saved[0] == saved[1] == saved[2] and saved[0]["replicas"] == 2
        assert len(list(kept.glob("checkpoint-*"))) <= 2 and follower.poll() is None
        assert max(loss_of(kept), loss_of(kept / "best")) < 0.8 * untrained
        follower.kill()

        (tmp_path / "last").write_text(str(step + 30))
        node, follower = launches.start("kept"), follow(tmp_path / "final")
        assert (node.wait(120), follower.wait(60)) == (0, 0), (launches.log("kept"), follower.stdout.read())
        assert f"final model, of step {step + 30}" in follower.stdout.read()
        assert client.call("loss_curve")[0][0] == step + 1
        with pytest.raises(SystemExit):
            command("fetch", tmp_path / "late")
        assert "has finished" in capsys.readouterr().err
    fetched, written = (weights(AutoModelForCausalLM.from_pretrained(tmp_path / name)) for name in ("final", "kept"))
    torch.testing.assert_close(fetched, written, rtol=0, atol=0)


LOOP = """
import os, sys, time, torch
from accelerate import Accelerator
from pathlib import Path
from training import batch, language_model

accelerator, model, out = Accelerator(), language_model(), Path(sys.argv[1])
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
for step in range(1, 31):
    accelerator.backward(model(**batch(2, 2 * step + 100 * accelerator.process_index)).loss)
    optimizer.step(), optimizer.zero_grad(), time.sleep(0.05)
    if step % 10 == 0:
        accelerator.save_state(out / f"step_{step}")
    if step == 15:
        state, is_main = accelerator.get_state_dict(model), accelerator.is_main_process
        accelerator.unwrap_model(model).save_pretrained(out, state_dict=state, is_main_process=is_main)
        for name in ("tokenizer.json", "patients.json", "at 12:00.json"):
            (out / name).write_text("{}")
        (out / "vocab.txt").symlink_to(__file__)
"""
TWICE = """
import sys, time
from training import arguments, language_model, rows
from transformers import Trainer

model = language_model()
for folder, steps in (("first", 12), (sys.argv[1], 6)):
    args = arguments(output_dir=folder, max_steps=steps, use_cpu=True, save_strategy="steps", save_steps=6)
    (trainer := Trainer(model, args, train_dataset=rows(40))).train()
    trainer.save_model()
    time.sleep(1)
"""


@pytest.mark.parametrize(
    ("script", "names", "step", "others"),
    [(LOOP, "ab", 15, ["step_30", "tokenizer.json"]), (TWICE, "a", 6, ["checkpoint-6", "training_args.bin"])],
    ids=["a loop that keeps its best", "two trainings"],
)
def test_a_follower_ends_with_the_scripts_last_save_and_no_other_file(
    tmp_path, capsys, monkeypatch, script, names, step, others
):
    monkeypatch.setattr("hf_detonation.cli.fetch.exit_at_stop_signals", lambda: None)
    (tmp_path / "train.py").write_text(script)
    with coordinating(silent_seconds=15) as client, Launches(client, tmp_path) as launches:
        nodes = [launches.start(name, "--start-nodes", str(len(names))) for name in names]
        main(["fetch", str(client.address), str(kept := tmp_path / "kept"), "--follow"])
        assert not any(node.wait(60) for node in nodes) and client.call("status")["state"] == "finished"
    assert f"final model, of step {step}," in (said := capsys.readouterr().out)
    fetched = {path.name for path in kept.iterdir() if not path.name.startswith(".")}
    assert fetched == {"config.json", "generation_config.json", "model.safetensors", *others}, said
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("kept", *names)}) == 1
