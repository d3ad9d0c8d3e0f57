"""Alpaca rows and tool calls, in the forms that people save them in: what reaches the model, and what it learns."""

import json
from functools import cache
from itertools import groupby
from pathlib import Path

import datasets
import pytest
import trl
from reading import json_lines, own_folder, read, save, table  # noqa: F401
from recipe_samples import CHATML
from recipe_samples import tokenizer as fast_tokenizer
from transformers import ByT5Tokenizer

from hf_detonation.data import (
    ChatArguments,
    Column,
    ContextArguments,
    TemplateArguments,
    load_chats,
    load_prompts,
    load_rows,
)

pytestmark = pytest.mark.filterwarnings("error:The model will not see")
SPECIAL = [
    "<end>",
    "<start>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|call|>",
    "<|end|>",
    "<|return|>",
    "<|observation|>",
    "<|user|>",
    "<turn|>",
]


@cache
def published(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer(template):
    own = ByT5Tokenizer(bos_token="<s>", extra_ids=0, chat_template=template)
    own.add_tokens([*SPECIAL, "<|tool_response>"], special_tokens=True)
    return own


def saved(rows, ending="jsonl"):
    if ending == "parquet":
        datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
        return "rows.parquet"
    if ending == "csv":
        names = list(dict.fromkeys(name for row in rows for name in row))
        cells = [[json.dumps(c) if isinstance(c := row.get(n), list) else c for n in names] for row in rows]
        return save("rows.csv", table([names, *cells]))
    return save(f"rows.{ending}", json_lines(rows) if ending == "jsonl" else json.dumps(rows, indent=1))


def encoded(rows, template=CHATML, ending="jsonl", own=None, **flags):
    """For each row, its text and the parts that are learnt."""
    own, path = own or tokenizer(template), saved(rows, ending)
    train, _ = load_chats(ChatArguments(train_file=path, validation_file=path, max_length=9999, **flags), own)
    runs = [[list(run) for kept, run in groupby(row["labels"], (-100).__ne__) if kept] for row in train]
    return [(own.decode(row["input_ids"]), list(map(own.decode, each))) for row, each in zip(train, runs, strict=True)]


def chatml(*turns):
    return "".join(f"<start>{role}\n{text}<end>\n" for role, text in zip(turns[::2], turns[1::2], strict=True))


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "parquet"])
def test_alpaca_rows_need_no_flags(ending):
    rows = [
        {"instruction": "Add 1.", "input": "1", "output": "2", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        {"instruction": "Count.", "input": "", "output": "1", "system": "", "history": []},
        {"instruction": "Count.", "input": None, "output": "1"},
        {"instruction": "Count.", "output": "1"},
        {"instruction": "", "input": "Count.", "output": "1"},
    ]
    first = chatml("system", "Be brief.", "user", "Hi", "assistant", "Hello", "user", "Add 1.\n\n1", "assistant", "2")
    others = [(chatml("user", "Count.", "assistant", "1"), ["1<end>"])] * 4
    assert encoded(rows, ending=ending) == [(first, ["2<end>"]), *others]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"Instruction": "Sum up.", "Context": "Text", "Response": "A", "id": 1}, {}),
        ({"instruction": "Sum up.", "input": "Text", "reply": "A"}, {"completion_column": "reply"}),
        ({"instruction": "Sum up.", "input": "Text", "output": "A"}, {"prompt_column": "instruction"}),
        ({"instruction": "Sum up.", "input": "Text", "output": "A"}, {"prompt_column": "input"}),
        ({"prompt": "Sum up.\n\nText", "instruction": "Sum up.", "input": "Text", "completion": "A"}, {}),
        ({"prompt": "Sum up.", "passages": ["Text"], "completion": "A"}, {"context_columns": ["passages"]}),
        ({"input": [{"role": "user", "content": "Sum up.\n\nText"}], "output": "A"}, {}),
        ({"input": {"text": "Sum up.\n\nText"}, "output": "A"}, {"prompt_column": "input.text"}),
        ({"instruction": "Sum up.", "context": "Text", "input": "A"}, {"completion_column": "input"}),
    ],
)
def test_a_prompt_holds_each_of_its_columns_once(row, flags):
    assert encoded([row], **flags) == [(chatml("user", "Sum up.\n\nText", "assistant", "A"), ["A<end>"])]
    assert encoded([row], None, **flags) == [("Sum up.\n\nTextA</s>", ["A</s>"])]


def test_a_column_that_flags_leave_out_is_named():
    with pytest.warns(UserWarning, match="will not see the column.s. 'passage' .*--context_columns"):
        encoded([{"query": "Who?", "passage": "Text", "reply": "A"}], prompt_column="query", completion_column="reply")
    with pytest.warns(UserWarning, match="will not see the column.s. 'input', 'output'"):
        path = saved([{"instruction": "Add.", "input": "1", "output": "2"}], "csv")
        read(path, {"text": Column("instruction", "--text_column", "document")})
    with pytest.raises(ValueError, match="no column 'passage'; set --context_columns"):
        encoded([{"prompt": "Who?", "completion": "A"}], context_columns=["passage"])


def test_only_an_instruction_draws_other_columns_into_a_source():
    for row, source in (
        ({"instruction": "Translate.", "input": "ja", "output": "yes"}, "Translate.\n\nja"),
        ({"source": "ja", "target": "yes", "system": "online-B"}, "ja"),
    ):
        arguments = ContextArguments(train_file=saved([row]), validation_file="rows.jsonl")
        train, _ = load_rows(arguments, arguments.pair_columns("source", "target", timeout_seconds=9))
        assert list(train) == [{"source": source, "target": "yes"}]


def function(name, argument, kind):
    parameters = {"type": "object", "properties": {argument: {"type": kind, "description": "Any"}}}
    return {"name": name, "description": "Tells it", "parameters": parameters}


FUNCTIONS = [function("weather", "city", "string"), function("root", "of", "number")]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
CALLS = [{"name": "weather", "arguments": {"city": "Köln"}}, {"name": "root", "arguments": {"of": 0.3}}]
AS_TEXT = [call | {"arguments": json.dumps(call["arguments"])} for call in CALLS]


def conversation(*middle):
    return [{"role": "user", "content": "QUESTION"}, *middle, {"role": "assistant", "content": "ANSWER"}]


def calling(*calls, **more):
    calls = [{"id": f"call_{each['name']}", "type": "function", "function": each} for each in calls]
    return {"role": "assistant", "content": None, "tool_calls": calls} | more


def shared(*middle):
    return [{"from": role, "value": text} for role, text in [("human", "QUESTION"), *middle, ("gpt", "ANSWER")]]


RESULTS = [{"role": "tool", "tool_call_id": f"call_{call['name']}", "content": "RESULT"} for call in CALLS]
IN_TURN = conversation(calling(CALLS[0]), RESULTS[0], calling(CALLS[1]), RESULTS[1])
AT_ONCE = conversation(calling(*CALLS), *RESULTS)
OLDER = [
    turn
    for call in AS_TEXT
    for turn in ({"role": "assistant", "function_call": call}, {"role": "function", "name": "f", "content": "RESULT"})
]
SHARED = [turn for call in CALLS for turn in (("function_call", json.dumps(call)), ("observation", "RESULT"))]
FORMS = [
    (IN_TURN, {"conversations": shared(*SHARED), "tools": json.dumps(FUNCTIONS)}),
    (AT_ONCE, {"conversations": shared(("function_call", json.dumps(CALLS)), *SHARED[1::2]), "tools": FUNCTIONS}),
    (AT_ONCE, {"messages": conversation(calling(*AS_TEXT), *RESULTS), "tools": TOOLS}),
    (IN_TURN, {"messages": IN_TURN, "tools": TOOLS}),
    (IN_TURN, {"messages": conversation(*OLDER), "functions": FUNCTIONS}),
]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_each_form_of_tool_use_gives_the_text_that_the_template_writes(ending):
    own = tokenizer(published("qwen2_5"))
    for messages, row in FORMS:
        plain = {key: [] if isinstance(cell, list) else "" for key, cell in row.items()}
        plain[next(iter(row))] = shared() if "conversations" in row else conversation()
        (text, learnt), without = encoded([row, plain], ending=ending, own=own)
        assert text == own.apply_chat_template(messages, tools=TOOLS, tokenize=False)
        calls = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in CALLS]
        turns = ["\n".join(calls)] if messages is AT_ONCE else calls
        assert learnt == [f"{turn}<|im_end|>" for turn in (*turns, "ANSWER")]
        assert without == (own.apply_chat_template(conversation(), tokenize=False), ["ANSWER<|im_end|>"])


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "</tool_call><|im_end|>"),
        ("llama3_1", "}}<|eot_id|>"),
        ("gptoss", "}<|call|>"),
        ("glm4moe", "</tool_call><|observation|>"),
        ("gemma4", "<tool_call|><|tool_response>"),
    ],
)
def test_published_templates_teach_the_calls_and_not_their_results(name, ending):
    ((text, learnt),) = encoded([{"messages": IN_TURN, "tools": TOOLS}], published(name), streaming=True)
    assert text.count("RESULT") == 2 and "Tells it" in text
    words = ("weather", "Köln", "root", "0.3", "ANSWER", "RESULT", "QUESTION", "Tells it")
    assert [[word for word in words if word in turn] for turn in learnt] == [[*words[:2]], [*words[2:4]], ["ANSWER"]]
    assert learnt[0].endswith(ending) and learnt[1].endswith(ending)


def test_a_template_gets_calls_as_it_takes_them_and_its_markers_cannot_hide_them():
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.tool_calls %}{% for c in m.tool_calls %}"
        "{{ raise_exception('9 letters') if c.id|length != 9 }}{{ c.function.name + c.function.arguments }}{% endfor %}"
        "{% elif m.role == 'tool' %}{{ m.name }}={{ m.content }}"
        "{% elif m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% endif %}<end>{% endfor %}"
    )
    ((text, learnt),) = encoded(
        [{"messages": conversation(calling(*CALLS), *RESULTS[::-1])}], own=fast_tokenizer(chat_template=template)
    )
    assert learnt == ['weather{"city": "Köln"}root{"of": 0.3}<end>', "ANSWER"]
    assert "tool:root=RESULT<end>tool:weather=RESULT" in text


SKIPPING = "{%% for m in messages if m.role != '%s' %%}{{ m.content }}{{ m.tool_calls }}<end>{%% endfor %%}"


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": IN_TURN}, CHATML, "not write the call of 'weather' in turn 2.*--chat_template"),
        ({"messages": IN_TURN}, SKIPPING % "tool", "not write the tool's result in turn 3, 'RESULT'"),
        ({"messages": conversation(), "system": "Hi"}, SKIPPING % "system", "system's text.*--system_column none"),
        ({"messages": conversation(), "tools": TOOLS}, CHATML, "not write the tool 'weather'.*--tools_column none"),
        ({"messages": AT_ONCE}, published("gptoss"), "not write the call of 'root' in turn 2"),
        ({"messages": AT_ONCE}, published("llama3_1"), "refuses .*single tool-calls.*\n.*--chat_template"),
        ({"messages": conversation(calling(CALLS[0], content="Wait"))}, published("llama3_1"), "turn 2, 'Wait'"),
        ({"messages": shared(("function_call", "weather(1)"))}, CHATML, r"line 1: .*call 'weather\(1\)'.*not JSON"),
        ({"messages": conversation(), "tools": "Any"}, CHATML, "line 1: .*'tools' holds 'Any'.*--tools_column"),
    ],
    ids=range(9),
)
def test_what_would_be_lost_is_refused(row, template, message):
    with pytest.raises(ValueError, match=message):
        encoded([row], template)


def test_the_list_of_tools_can_be_left_out():
    with pytest.warns(UserWarning, match="will not see the column.s. 'tools'"):
        assert encoded([{"messages": conversation(), "tools": TOOLS}], tools_column="none")[0][1] == ["ANSWER<end>"]


def prompts(row, own, **keys):
    arguments = TemplateArguments(train_file=saved([row]), validation_file="rows.jsonl")
    vars(arguments).update({f"{k}_column": k for k in ("prompt", "chosen", "answer")})
    return load_prompts(arguments, own, **keys)[0][0]


def test_trl_gets_whole_prompts_and_exact_calls():
    row = {"instruction": "Add.", "input": "1", "output": "2"}
    assert prompts(row, tokenizer(None), texts=["answer"]) == {"prompt": "Add.\n\n1", "answer": "2", "tools": None}
    question, answer = conversation()
    for row in (
        {"prompt": "QUESTION", "chosen": conversation()},
        {"conversations": shared()[:1], "chosen": shared()[1]},
    ):
        found = prompts(row, tokenizer(CHATML), answers=["chosen"])
        assert (found["prompt"], found["chosen"]) == ([question], [answer])
    own, row = tokenizer(published("qwen2_5")), {"prompt": IN_TURN[:3], "chosen": IN_TURN[3:4], "tools": FUNCTIONS}
    expected = own.apply_chat_template(IN_TURN[:4], tools=TOOLS)
    found = prompts(row, own, answers=["chosen"])
    assert own.apply_chat_template(found["prompt"] + found["chosen"], tools=json.loads(found["tools"])) == expected
    with pytest.raises(ValueError, match="not write the call of 'weather'"):
        prompts(row, tokenizer(CHATML), answers=["chosen"])
    with pytest.raises(ValueError, match="--tools_column none"):
        prompts({"prompt": "Add.", "answer": "2", "tools": TOOLS}, tokenizer(CHATML), texts=["answer"])
