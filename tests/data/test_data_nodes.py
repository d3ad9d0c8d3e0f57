"""Nodes that share no disk get the same classes and held-out rows, and their own rows of a stream, or all stop."""

import os
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
from PIL import Image
from processes import assert_all_refuse, attempt, rank, run
from reading import DOCUMENT, IMAGES, TEXT, json_lines, load, save, table, values
from training import arguments, assert_trained, language_model, weights
from transformers import default_data_collator

from hf_detonation import DetonationTrainer
from hf_detonation.data import first_pass

ROWS = [("text", "label"), *((f"row {index}", "abc"[index // 40]) for index in range(120))]


def enter_own_disk():
    """Processes of one node share their files and their cache. Returns the node's number."""
    node = rank() // int(os.environ["LOCAL_WORLD_SIZE"])
    Path(f"node{node}").mkdir(exist_ok=True)
    os.chdir(f"node{node}")
    datasets.config.HF_DATASETS_CACHE = Path(".cache").absolute()
    datasets.disable_progress_bars()
    dist.init_process_group("gloo")
    return node


def write(files):
    if os.environ["LOCAL_RANK"] == "0":
        for name, content in files.items():
            if name.endswith(".png"):
                Image.new("L", (2, 2), content).save(save(name, ""))
            else:
                save(name, content)
    dist.barrier()


def _load_on_nodes():
    odd = enter_own_disk() == 1
    images = [(f"{name}/{index}.png", index) for name in ("cat", "dog", "eel") for index in range(3)]
    write({f"images/{name}": shade for name, shade in (images[::-1] if odd else images)})
    write({f"lacking/{name}": shade for name, shade in images if not (odd and "dog" in name)})
    write({"same.csv": "Title\n" + table(ROWS, delimiter=";", lineterminator="\r\n") if odd else table(ROWS)})
    write({"edited.csv": table(ROWS).replace("row 7,", "row seven," if odd else "row 7,")})
    write({"shorter.csv": table(ROWS[: 110 if odd else None]), "broken.csv": table(ROWS) + '"' * odd})
    write({"few.csv": table(ROWS[:4])} | ({} if odd else {"missing.csv": table(ROWS)}))
    refused = {name: attempt(load, f"./{name}.csv") for name in ("edited", "shorter", "broken", "missing")}
    refused["lacking"] = attempt(load, "lacking", IMAGES)
    refused["flag"] = attempt(load, "same.csv", validation_fraction=0.1 + 0.1 * odd)
    refused["few"] = attempt(load, "few.csv", TEXT, streaming=True)
    pictures = [[(image.getpixel((0, 0)), label) for image, label in values(each)] for each in load("images", IMAGES)]
    train, held_out = load("same.csv")
    return refused, (pictures, values(train), list(held_out), values(load("same.csv", streaming=True)[1]))


def test_nodes_get_the_same_rows_or_all_stop_with_the_cause():
    refused, loaded = zip(*run(_load_on_nodes, nodes=2, per_node=2), strict=True)
    assert all(each == loaded[0] for each in loaded)
    pictures, train, held_out, streamed = loaded[0]
    assert (len(pictures[0]), len(pictures[1]), len(train)) == (8, 1, 114)
    assert [row["label"] for row in held_out] == [0, 0, 1, 1, 2, 2]
    assert sorted(train + streamed) == sorted(ROWS[1:])
    causes = {
        "edited": "differ in the checksum of the training rows",
        "shorter": "rank 0 has 120, rank 2 has 109",
        "broken": "broken.csv, line 122",
        "missing": "no file or folder ./missing.csv",
        "lacking": "rank 2 lacks 'dog'",
        "flag": "differ in validation_fraction",
        "few": "fewer than the 4 processes",
    }
    for name, cause in causes.items():
        assert_all_refuse([each[name] for each in refused], cause)


def _train_on_streams():
    enter_own_disk()
    first_pass.STREAM_CHARACTERS = 240
    texts = [f"{index:03}" for index in range(120)]
    write({"one.jsonl": json_lines({"text": text} for text in texts), "plain.txt": "\n".join(texts[:50]) + "\n"})
    write({f"many/{start}.jsonl": json_lines({"text": text} for text in texts[start::6]) for start in range(6)})
    seen = []

    def tokenise(row):
        seen.append(row["text"])
        tokens = list(row["text"][:3].encode())
        return {"input_ids": tokens, "labels": tokens}

    def trainer_for(name, columns=TEXT):
        stream, held_out = load(name, columns, streaming=True)
        stream = stream.map(tokenise, remove_columns=stream.column_names)
        args = arguments(use_cpu=True, max_steps=3)
        trainer = DetonationTrainer(language_model(), args, default_data_collator, stream)
        return trainer, " ".join(held_out["text"]).split()

    epochs = {}
    for name, columns in (("one.jsonl", TEXT), ("many", TEXT), ("plain.txt", DOCUMENT)):
        trainer, held_out = trainer_for(name, columns)
        loader = trainer.get_train_dataloader()
        for epoch in range(2):
            seen.clear()
            loader.set_epoch(epoch)
            rows = torch.cat([batch["input_ids"] for batch in loader])
            assert [bytes(row.tolist()).decode() for row in rows] == [text[:3] for text in seen]
            epochs[name, epoch] = " ".join(seen).split(), held_out
    before = weights(trainer.model)
    trainer.train()
    return epochs, before, weights(trainer.model)


def test_each_process_reads_and_tokenises_its_own_rows_of_a_stream():
    epochs, before, after = zip(*run(_train_on_streams, nodes=3), strict=True)
    for (name, epoch), (_, held_out) in epochs[0].items():
        own = [each[name, epoch][0] for each in epochs]
        assert held_out and all(each[name, epoch][1] == held_out for each in epochs)
        everything = [text for rows in own for text in rows] + held_out
        assert sorted(everything) == [f"{index:03}" for index in range(50 if name == "plain.txt" else 120)]
        assert max(map(len, own)) - min(map(len, own)) <= 4
    assert epochs[0]["one.jsonl", 0] != epochs[0]["one.jsonl", 1]
    assert all(len({int(text) % 6 for text in each["many", 0][0]}) == 2 for each in epochs)  # two files each
    assert_trained(before[0], after)
