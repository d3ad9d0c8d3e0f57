"""Which tokens of a conversation are learnt, and what becomes of rows that truncation leaves without any."""

from itertools import groupby
from pathlib import Path

import datasets
import pytest
import trl
from recipe_samples import CHATML, tokenizer, write
from transformers import ByT5Tokenizer

from hf_detonation.data import ChatArguments, load_chats
from hf_detonation.data.chat import ChatEncoder

# The second question holds the first answer, which must not be learnt there.
TURNS = [("user", "Is it?"), ("assistant", "Yes."), ("user", "Yes. And now?"), ("assistant", "No.")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
PLAIN = "{% for m in messages %}{{ m.role + ': ' + m.content + ' STOP\n' }}{% endfor %}"
MARKED = CHATML.replace(
    "{{ '<start>' + m.role + '\n' + m.content + '<end>\n' }}",
    "{{ m.role }}:{% if m.role == 'user' %}{{ m.content }}{% else %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>",
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def learnt(its_tokenizer, row):
    assert all(label in (token, -100) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    return [its_tokenizer.decode(list(run)) for kept, run in groupby(row["labels"], (-100).__ne__) if kept]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["Yes.<end>", "No.<end>"]),
        (PLAIN, [" Yes. STOP\n", " No. STOP\n<end>"]),
        (MARKED, ["Yes.", "No."]),
    ],
    ids=["special tokens", "plain text", "generation markers"],
)
def test_only_the_assistants_turns_are_learnt(template, expected):
    own = tokenizer(chat_template=template)
    found = learnt(own, ChatEncoder(own, 200)({"messages": MESSAGES}))
    assert [text.lstrip() for text in found] == [text.lstrip() for text in expected]


@pytest.mark.parametrize(
    ("name", "closers", "expected"),
    [
        ("llama3", ["<|eot_id|>", "<|start_header_id|>"], ["Yes.<|eot_id|>", "No.<|eot_id|>"]),
        ("gemma3", ["<end_of_turn>", "<start_of_turn>"], ["Yes.<end_of_turn>", "No.<end_of_turn>"]),
        ("phi3", ["<|end|>", "<|user|>"], ["Yes.<|end|>", "No.<|end|>"]),
        ("qwen3", ["<|im_end|>"], ["Yes.<|im_end|>", "<think>\n\n</think>\n\nNo.<|im_end|>"]),
        (
            "gptoss",
            ["<|end|>", "<|return|>"],
            [f"<|channel|>final<|message|>{s}" for s in ("Yes.<|end|>", "No.<|return|>")],
        ),
    ],
)
def test_published_templates_that_write_the_last_turn_in_their_own_way(name, closers, expected):
    """With a tokenizer that has no offsets."""
    own = ByT5Tokenizer(bos_token="<s>", extra_ids=0)
    own.add_tokens(closers, special_tokens=True)
    own.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    row = ChatEncoder(own, 2000)({"messages": MESSAGES})
    assert learnt(own, row) == expected
    assert row["input_ids"] == own.apply_chat_template(MESSAGES)["input_ids"]


def chats(tmp_path, rows, template=CHATML, **changes):
    own, path = tokenizer(chat_template=template), str(write(tmp_path / "rows.jsonl", rows))
    return own, *load_chats(ChatArguments(train_file=path, validation_file=path, **changes), own)


@pytest.mark.parametrize(
    ("row", "template", "text"),
    [
        ({"prompt": "Is it?", "completion": "No."}, CHATML, "<start>user\nIs it?<end>\n<start>assistant\nNo.<end>\n"),
        ({"prompt": "Is it?", "completion": "No."}, None, "Is it?No.<end>"),
        ({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, CHATML, "now?<end>\n<start>assistant\nNo.<end>\n"),
        ({"prompt": MESSAGES[:3], "completion": "No."}, MARKED, "now?<end>assistant:No.<end>"),
    ],
    ids=["texts", "base model", "messages", "mixed"],
)
def test_of_a_prompt_and_a_completion_only_the_completion_is_learnt(tmp_path, row, template, text):
    own, train, _ = chats(tmp_path, [row], template)
    assert learnt(own, train[0]) == ["No.<end>"] and own.decode(train[0]["input_ids"]).endswith(text)


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": MESSAGES}, None, "no chat template.*--chat_template"),
        ({"messages": MESSAGES[:1]}, CHATML, "no turn whose role is 'assistant'"),
        ({"messages": MESSAGES}, "{{ raise_exception('roles must alternate') }}", "refuses.*roles must alternate"),
        ({"messages": MESSAGES}, "{{ messages[0].content }}", "does not write the assistant's text in turn 2"),
        ({"question": "Is it?"}, CHATML, "--messages_column, or --prompt_column"),
    ],
)
def test_what_cannot_be_learnt_is_refused(tmp_path, row, template, message):
    with pytest.raises(ValueError, match=message):
        chats(tmp_path, [row], template)


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_that_truncation_leaves_without_a_label_are_counted_and_dropped(tmp_path, caplog, streaming):
    whole, cut, lost = ("Is it?", "Yes."), ("Is it?", "Yes. " * 50), ("Is it? " * 50, "Yes.")
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in [whole] * 4 + [cut] * 2 + [lost] * 3]
    own, train, held_out = chats(tmp_path, rows, max_length=40, streaming=streaming)
    for kept in (list(train), list(held_out)):
        assert len(kept) == 6 and all(set(row) == {"input_ids", "labels"} for row in kept)
        assert all(len(row["labels"]) <= 40 and learnt(own, row)[0].startswith("Yes.") for row in kept)
    for name in ("training", "held-out"):
        assert f"{name} rows, 5 are cut to max_length=40, and 3 are dropped" in caplog.text
    with pytest.raises(ValueError, match="max_length=40, none of the training rows has a label"):
        chats(tmp_path, rows[-3:], max_length=40, streaming=streaming)
