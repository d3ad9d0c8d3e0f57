"""Other people's commands, unedited: on two unequal nodes under `launch`, and by themselves in one process."""

import json
import os
import random
import re
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from open_runs import KEY, coordinating
from processes import ROOT, succeed
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from training import ENGLISH, language_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

ROWS, BATCH, LENGTH = 360, 6, 40
NODES = {"a": 1, "b": 2}
"""The processes of each node."""
_TEMPLATE = "{% for each in messages %}{{ each['content'] }}{% endfor %}"
_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
_TRAINER = (
    "--num_train_epochs 1 --per_device_train_batch_size {batch} --output_dir {output} --report_to none "
    "--logging_steps 10 --use_cpu true --bf16 false --gradient_checkpointing false --lr_scheduler_type linear"
)
_TRL = f"--model_name_or_path model --dataset_name data --dtype float32 {_TRAINER}"
LINES = {
    "trl sft": f"trl sft {_TRL} --learning_rate 3e-3",
    "trl dpo": f"trl dpo {_TRL} --learning_rate 1e-4",
    "swift sft": "swift sft --model model --model_type llama --template default --use_hf true --tuner_type full "
    f"--dataset data/train.jsonl --torch_dtype float32 --dataloader_num_workers 0 {_TRAINER} --learning_rate 3e-3",
    "axolotl train": "axolotl train {output}.yaml",
}
QUIET = dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1")


class Result(NamedTuple):
    loss: float
    own_loss: float
    """That of the tool by itself."""
    first_loss: float
    output: str


def texts(first, count):
    """Each begins with its number."""
    plain = re.sub(r"[^a-z ]", "", " ".join(ENGLISH.lower().split()))
    return [f"#{number:04}:{plain[number * LENGTH :][:LENGTH]}" for number in range(first, first + count)]


def row_of(tool, text):
    prompt, answer = text[:16], text[16:]
    if tool == "trl dpo":
        return {
            "prompt": prompt,
            "chosen": answer,
            "rejected": "".join(random.Random(text).sample(answer, len(answer))),
        }
    if tool == "swift sft":
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}
    return {"text": text}


def letter_tokenizer():
    letters = [*_SPECIAL, *map(chr, range(4, 128))]
    own = Tokenizer(models.WordLevel(dict(zip(letters, range(128), strict=True)), "<unk>"))
    own.pre_tokenizer, own.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=own, chat_template=_TEMPLATE, **special)


def write_inputs(tool, folder, rows=ROWS):
    language_model().save_pretrained(folder / "model")
    letter_tokenizer().save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(json.dumps(row_of(tool, each)) + "\n" for each in texts(0, rows)))


def words_of(tool, folder, output, batch):
    if tool == "axolotl train":
        config = {"base_model": "model", "output_dir": output, "dataset_prepared_path": f"{output}-prepared"}
        config |= {"datasets": [{"path": "data/train.jsonl", "ds_type": "json", "type": "completion"}]}
        config |= {"micro_batch_size": batch, "gradient_accumulation_steps": 1, "num_epochs": 1, "sequence_len": 64}
        config |= {"learning_rate": 3e-3, "lr_scheduler": "linear", "optimizer": "adamw_torch", "warmup_steps": 0}
        config |= {"bf16": False, "fp16": False, "float32": True, "logging_steps": 10, "dataset_num_proc": 1}
        (folder / f"{output}.yaml").write_text(yaml.safe_dump(config))
    return shlex.split(LINES[tool].format(batch=batch, output=output))


def environment_in(folder):
    own = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | KEY | QUIET | own | dict.fromkeys(("XDG_CACHE_HOME", "HF_HOME"), str(folder / "cache"))


@torch.no_grad()
def held_out_loss(tool, model, untrained):
    """The tool's own kind of loss, on rows that it has not seen."""

    def log_probabilities(own, pairs):
        ids = torch.tensor([[*map(ord, prompt + answer)] for prompt, answer in pairs])
        each = own(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        return each[:, max(len(pairs[0][0]) - 1, 0) :]

    rows = [row_of(tool, each) for each in texts(ROWS, 200)]
    if tool == "trl dpo":
        chosen, rejected = ([(row["prompt"], row[kind]) for row in rows] for kind in ("chosen", "rejected"))
        gains = [
            (log_probabilities(model, each) - log_probabilities(untrained, each)).sum(1) for each in (chosen, rejected)
        ]
        return -torch.nn.functional.logsigmoid(0.1 * (gains[0] - gains[1])).mean().item()
    if tool == "swift sft":
        turns = ([each["content"] for each in row["messages"]] for row in rows)
        return -log_probabilities(model, [(f"### Human:\n{a}\n\n### Assistant:\n", b) for a, b in turns]).mean().item()
    return -log_probabilities(model, [("", row["text"]) for row in rows]).mean().item()


def trained_rows(folder):
    """How often each row's number has been learnt from."""
    rows = (json.loads(line) for path in folder.glob("rows-*") for line in path.read_text().splitlines())
    return Counter(int(number) for row in rows for number in re.findall(r"#(\d{4}):", "".join(map(chr, row))))


def compare(tool, folder, python=sys.executable):
    """Asserts equal weights and every row once. `python` is that of an environment which has the tool and us."""
    write_inputs(tool, folder)
    environment = environment_in(folder)
    environment["PATH"] = f"{Path(python).parent}:{environment['PATH']}"
    succeed(words_of(tool, folder, "alone", BATCH), cwd=folder, env=environment)
    spying = {"ROW_SPY": str(folder), "PYTHONPATH": f"{ROOT / 'tests/support/row_spy'}:{ROOT}"}
    with coordinating() as client:
        launch = [python, "-m", "hf_detonation.cli", "launch", "--join", client.address, "--start-nodes", len(NODES)]
        commands = [
            [
                *launch,
                "--name",
                name,
                "--num-processes",
                size,
                *words_of(tool, folder, name, BATCH // sum(NODES.values())),
            ]
            for name, size in NODES.items()
        ]
        output, _ = succeed(*commands, cwd=folder, env=environment | spying)
    alone = max((folder / "alone").rglob("model.safetensors"), key=lambda path: path.stat().st_mtime).parent
    first, second, own, untrained = map(
        AutoModelForCausalLM.from_pretrained, (folder / "a", folder / "b", alone, folder / "model")
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert trained_rows(folder) == dict.fromkeys(range(ROWS), 1 + (tool == "trl dpo")), trained_rows(folder)
    return Result(*(held_out_loss(tool, each, untrained) for each in (first, own, untrained)), output)
