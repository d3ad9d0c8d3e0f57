"""The recipes' arguments, and text packed into blocks."""

import gzip
import json

import datasets
import pytest
from training import ENGLISH
from transformers import ByT5Tokenizer, TrainingArguments

from hf_detonation import DetonationConfig
from hf_detonation.data import TextArguments, load_blocks, parse_arguments

TEXT = "Déjà vu, NA and 007.\n\n" + ENGLISH[:3000]
TOKENIZER = ByT5Tokenizer()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def blocks_of(path, content, **changes):
    path.write_bytes(content)
    train, held_out = load_blocks(TextArguments(**({"train_file": str(path), "block_size": 16} | changes)), TOKENIZER)
    return list(train["input_ids"]), list(held_out["input_ids"])


def test_text_is_packed_in_order_and_its_end_is_held_out(tmp_path):
    train, held_out = blocks_of(tmp_path / "a.txt", TEXT.encode())
    first, last = (TOKENIZER.decode([token for block in blocks for token in block]) for blocks in (train, held_out))
    assert {len(block) for block in train + held_out} == {16}
    assert TEXT.startswith(first) and last.removesuffix("</s>") in TEXT[len(first) :]
    assert len(first + last) > len(TEXT) - 2 * 16 and 0.02 < len(last) / len(TEXT) < 0.1


def test_held_out_text_that_fills_no_block_is_padded(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 40 + "\nend")
    _, held_out = load_blocks(TextArguments(train_file=str(tmp_path / "a.txt"), block_size=16), TOKENIZER)
    assert list(held_out["labels"]) == [TOKENIZER("end").input_ids + [-100] * 12]
    assert len(held_out[0]["input_ids"]) == 16


@pytest.mark.parametrize(
    ("name", "content", "changes"),
    [
        ("mark.txt", TEXT.encode("utf-8-sig"), {}),
        ("windows.TXT", TEXT.replace("\n", "\r\n").encode(), {}),
        ("my notes [1]", TEXT.encode(), {}),
        ("packed.txt.gz", gzip.compress(TEXT.encode()), {}),
        ("wide.txt", TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_gives_the_same_blocks(tmp_path, name, content, changes):
    assert blocks_of(tmp_path / name, content, **changes) == blocks_of(tmp_path / "clean.txt", TEXT.encode())


def test_documents_end_with_the_end_of_text_token(tmp_path):
    lines = "\n".join(json.dumps({"text": text}) for text in ["abc", None, "", "def"] * 20)
    (tmp_path / "held.txt").write_text("x" * 16)
    train, held_out = blocks_of(tmp_path / "a.jsonl", lines.encode(), validation_file=str(tmp_path / "held.txt"))
    assert [TOKENIZER.decode(block) for block in train] == ["abc</s>def</s>" * 2] * 10
    assert TOKENIZER.decode(held_out[0]) == "x" * 16


def test_a_data_sets_own_validation_split_is_used(tmp_path):
    (tmp_path / "set").mkdir()
    for split, letter in (("train", "a"), ("validation", "b")):
        (tmp_path / "set" / f"{split}.jsonl").write_text(json.dumps({"text": letter * 15}))
    splits = load_blocks(TextArguments(dataset_name=str(tmp_path / "set"), block_size=16), TOKENIZER)
    assert [TOKENIZER.decode(split[0]["labels"]) for split in splits] == ["a" * 15 + "</s>", "b" * 15 + "</s>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", "Déjà vu".encode("latin-1") * 20, "latin.txt cannot be read.*--encoding"),
        ("wide.txt", "no mark".encode("utf-16-le") * 20, "NUL.*--encoding"),
        ("empty.txt", b"", "is empty"),
        ("short.txt", b"few\nwords", "fewer than block_size=16 tokens"),
        ("one.txt", b"x" * 20, "too few to hold some out"),
        ("other.jsonl", b'{"body": "abc"}', "no column 'text'; set --text_column to body"),
        ("boolean.jsonl", b'{"text": true}', "not text"),
        ("broken.jsonl", b'{"text": "a"}\n{"text": ', "broken.jsonl cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        blocks_of(tmp_path / name, content)


def test_a_missing_file_is_refused():
    with pytest.raises(ValueError, match="Every node needs its own copy"):
        load_blocks(TextArguments(train_file="absent.txt"), TOKENIZER)


def parse(tmp_path, content, *flags, encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(content.encode(encoding))
    argv = [*flags, "--config", str(tmp_path / "run.yaml")]
    return parse_arguments(DetonationConfig, TrainingArguments, argv=argv)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_yaml_as_people_type_it(tmp_path, encoding):
    lines = ["topk: 8", "chunk: 32", "update: adamw", "betas: [0.8, 0.9]", "learning_rate: 1e-3", "save_strategy: no"]
    lines += ["run_name: 007", "eps:", "disable_tqdm: yes", "report_to: []", "lr_scheduler_kwargs: {min_lr: 1e-5}"]
    config, args = parse(tmp_path, "\r\n".join(lines), "--topk", "4", encoding=encoding)
    assert config == DetonationConfig(topk=4, chunk=32, update="adamw", betas=[0.8, 0.9])
    assert (args.learning_rate, args.save_strategy, args.run_name, args.disable_tqdm) == (1e-3, "no", "007", True)
    assert (args.report_to, args.lr_scheduler_kwargs) == ([], {"min_lr": 1e-5})


def test_on_and_off_are_booleans_only_where_one_is_wanted(tmp_path):
    _, args = parse(tmp_path, "disable_tqdm: on\nremove_unused_columns: OFF\nrun_name: off")
    assert (args.disable_tqdm, args.remove_unused_columns, args.run_name) == (True, False, "off")
    with pytest.raises(ValueError, match=r"--disable_tqdm.*got onn"):
        parse(tmp_path, "disable_tqdm: onn")


def test_timeout_seconds_beats_the_timeout_that_the_recipes_load_data_with(tmp_path):
    assert parse(tmp_path, "ddp_timeout: 60")[1].ddp_timeout == 60
    assert parse(tmp_path, "timeout_seconds: 7", "--ddp_timeout=60")[1].ddp_timeout == 7


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--method=dense"], {"method": "dense"}),
        (["--method", "sparseloco", "--topk", "4"], {"method": "sparseloco", "topk": 4}),
        (["--method", "demo"], {"method": "demo"}),
        (
            ["--method", "adaptive_demo"],
            {"method": "adaptive_demo", "topk": 8, "subtract": 0.5, "overrides": '{"norm": {"topk": 2}}'},
        ),
        (["--replicator", "random", "--overrides", "{}"], {"replicator": "random", "subtract": 0.5, "overrides": "{}"}),
    ],
)
def test_a_flag_drops_the_yaml_settings_of_the_choice_that_it_replaces(tmp_path, flags, expected):
    lines = "topk: 8\nsubtract: 0.5\noverrides: {norm: {topk: 2}}\nshard_size: 1\nseed: 5\nmax_steps: 9"
    config, args = parse(tmp_path, lines, *flags, "--num_train_epochs", "2")
    assert config == DetonationConfig(shard_size=1, **expected)
    assert (args.seed, args.max_steps) == (5, -1)


def test_a_method_says_what_it_drops_from_a_file_that_names_none(tmp_path):
    with pytest.warns(UserWarning, match="drops momentum_decay from .* write `method: demo` in that file"):
        assert parse(tmp_path, "momentum_decay: 0.9", "--method", "demo")[0].momentum_decay is None
    assert parse(tmp_path, "method: demo\nmomentum_decay: 0.9", "--method", "demo")[0].momentum_decay == 0.9


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("top_k: 8", [], "run.yaml: there is no argument 'top_k'; did you mean 'topk'"),
        ("", ["--lerning_rate", "1"], "did you mean 'learning_rate'"),
        ("topk: 8\ntopk: 4", [], "'topk' is given twice\n.*line 2"),
        ("- topk", [], "name: value"),
        ("topk: [", [], "not valid YAML"),
        ("topk: !!python/object/apply:os.getcwd []", [], "not valid YAML"),
    ],
)
def test_a_wrong_key_is_refused_with_the_cause(tmp_path, content, flags, message):
    with pytest.raises(ValueError, match=message):
        parse(tmp_path, content, *flags)
