"""The manual's code runs as it is written, and what the docs name exists."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from processes import ROOT, free_port, succeed
from training import assert_trained, batch, language_model, weights

from hf_detonation import DetonationConfig
from hf_detonation.cli import main

USAGE = (ROOT / "docs/usage.md").read_text()
RECOMMENDED = USAGE.partition("## Choosing a method")[2].partition("\n## ")[0]
PAGES = [
    ROOT / "README.md",
    ROOT / "notebooks/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("benchmarks/**/README.md")),
]
CONFIG = r"DetonationConfig\([^()]*=[^()]*\)"
SCRIPT = """
import sys, torch
from hf_detonation import DetonationConfig
from training import arguments, language_model, rows, weights

results = []
for config in [{configs}]:
    model, args, data = language_model(), arguments(output_dir=sys.argv[1], max_steps=45), rows(128)
    scope = dict(model=model, args=args, data=data, config=config)
    exec({code!r} if config is None else {code!r}.replace("=data)", "=data, detonation=config)"), scope)
    scope["trainer"].train()
    results.append(weights(model))
torch.save(results, f"{{sys.argv[1]}}/{{args.process_index}}.pt")
torch.distributed.destroy_process_group()
"""


def test_the_manuals_two_lines_train_under_its_command_with_each_method_that_it_recommends(tmp_path):
    code, configs = "\n".join(re.findall(r"^\+ (.*)", USAGE, re.MULTILINE)), re.findall(CONFIG, RECOMMENDED)
    script = tmp_path / "your_script.py"
    script.write_text(SCRIPT.format(code=code, configs=", ".join(["None", *dict.fromkeys(configs)])))
    command = re.search(r"^accelerate (launch .*) your_script.py$", USAGE.replace("\\\n", ""), re.MULTILINE)[1]
    command = command.replace("ADDRESS_OF_MACHINE_0", "127.0.0.1").replace("--num_processes 16", "--num_processes 2")
    start = [Path(sys.executable).with_name("accelerate"), *shlex.split(command), "--main_process_port", free_port()]
    changes = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    succeed(*([*start, "--machine_rank", node, script, tmp_path] for node in range(2)), env=os.environ | changes)

    runs = list(zip(*(torch.load(tmp_path / f"{node}.pt") for node in range(2)), strict=True))
    assert len(runs) > 1
    held_out, untrained, model = batch(32, start=128), language_model(), language_model()
    for replicas in runs:
        assert_trained(weights(untrained), replicas)
        model.load_state_dict(replicas[0])
        assert model(**held_out).loss < 0.9 * untrained(**held_out).loss
    assert len({own["lm_head.weight"].sum().item() for own, _ in runs}) == len(runs)


@pytest.mark.quick
def test_the_readmes_commands_parse(monkeypatch):
    parsed, lines = [], re.findall(r"^hf-detonation ([^#\n]*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    for line in lines:
        monkeypatch.setattr(f"hf_detonation.cli.{line.split()[0]}.run", parsed.append)
        main(shlex.split(line))
    assert len(parsed) == 6 and (parsed[1].script, parsed[1].script_flags) == ("trl", ["sft", "--config", "sft.yaml"])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_files_and_settings_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"\b(?:recipes|benchmarks|tests)/[\w/.]+\.\w+", text):
        assert (ROOT / path).exists(), path
    for config in re.findall(CONFIG, text):
        assert isinstance(eval(config), DetonationConfig)
