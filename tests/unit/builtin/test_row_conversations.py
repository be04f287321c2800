"""Every layout of a conversation is read into one form, and nothing in it vanishes."""

import json
from datetime import datetime

import pandas
import pyarrow
import pytest
from pyarrow import parquet
from row_helpers import assistant, read_rows, system, user

from rlplug import RlplugError
from rlplug.builtin.tasks.rows import Rows
from rlplug.toolkit import read_messages


def schema(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": f"Looks up {name}.", "parameters": parameters}


def tool(function):
    return {"type": "function", "function": function}


def calling(*functions, **fields):
    return [{"role": "assistant", "content": "", "tool_calls": list(map(tool, functions)), **fields}]


def load(*rows, row_type="completion", **options):
    return Rows(rows=list(rows), row_type=row_type, eval_fraction=0, **options).load().train


def without_labels(messages):
    """The ids of calls and the names of results, which only some layouts have."""
    for message in messages:
        for fields in (message, *message.get("tool_calls", [])):
            for name in ("id", "tool_call_id", "name"):
                fields.pop(name, None)
    return messages


TIDE = schema("tide_height", ["port"], port={"type": "string"}, unit={"type": "string", "enum": ["m", "ft"]})
TRAIN = schema("train_delay", ["number"], number={"type": "integer"})
BREST = {"name": "tide_height", "arguments": {"port": "Brest"}}
BREST_AS_TEXT = {"name": "tide_height", "arguments": '{"port": "Brest"}'}
RESULT = [{"role": "tool", "content": '{"m": 4}'}]
REPLIES = calling(BREST) + RESULT + assistant("4 m.")


def sharegpt(**turns):
    return [{"from": role, "value": text} for role, text in turns.items()]


def typed(role, kind, value):
    return {"role": role, "content": [{"type": kind, "value": value}]}


LAYOUTS = {
    "transformers": {"messages": user("Tide?") + REPLIES, "tools": [tool(TIDE)]},
    "openai": {
        "messages": [
            *user("Tide?"),
            {"role": "assistant", "content": None, "refusal": None, "tool_calls": [{"id": "1", **tool(BREST_AS_TEXT)}]},
            RESULT[0] | {"tool_call_id": "1"},
            {"role": "assistant", "content": "4 m.", "annotations": [], "weight": 1},
        ],
        "tools": [tool(TIDE)],
    },
    "openai-old": {
        "messages": [
            *user("Tide?"),
            {"role": "assistant", "function_call": BREST_AS_TEXT},
            {"role": "function", "name": "tide_height", "content": '{"m": 4}'},
            *assistant("4 m."),
        ],
        "functions": [TIDE],
    },
    "responses": {
        "messages": [
            *user([{"type": "input_text", "text": "Tide?"}]),
            {"type": "function_call", "call_id": "1", **BREST_AS_TEXT},
            {"type": "function_call_output", "call_id": "1", "output": '{"m": 4}'},
            *assistant([{"type": "output_text", "text": "4 m."}]),
        ],
        "tools": [{"type": "function", **TIDE}],
    },
    "sharegpt": {
        "conversations": sharegpt(human="Tide?", function_call=json.dumps(BREST), observation='{"m": 4}', gpt="4 m."),
        "tools": json.dumps([TIDE]),
    },
    "llama-factory": {
        "messages": [
            typed("user", "text", "Tide?") | {"loss_weight": 0.0},
            typed("assistant", "tool_call", json.dumps(BREST)) | {"loss_weight": 1.0},
            typed("tool", "text", '{"m": 4}') | {"loss_weight": 0.0},
            typed("assistant", "text", "4 m.") | {"loss_weight": 1.0},
        ],
        "tools": json.dumps([TIDE]),
    },
    "ms-swift": {
        "messages": [
            *user("Tide?"),
            {"role": "tool_call", "content": json.dumps(BREST)},
            {"role": "tool_response", "content": '{"m": 4}'},
            {"role": "assistant", "content": "4 m.", "loss": True},
        ],
        "tools": [json.dumps(tool(TIDE))],
    },
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "tide_height", "args": {"port": "Brest"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide_height", "response": {"m": 4}}}]},
            {"role": "model", "parts": [{"text": "4 m."}]},
        ],
        "tools": [{"functionDeclarations": [TIDE]}],
    },
    "anthropic": {
        "messages": [
            *user([{"type": "text", "text": "Tide?"}]),
            *assistant([{"type": "tool_use", "id": "1", "name": "tide_height", "input": {"port": "Brest"}}]),
            *user([{"type": "tool_result", "tool_use_id": "1", "content": '{"m": 4}'}]),
            *assistant([{"type": "text", "text": "4 m."}]),
        ],
        "tools": [{"name": "tide_height", "description": TIDE["description"], "input_schema": TIDE["parameters"]}],
    },
}


@pytest.mark.parametrize("saved_as", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_one_form(tmp_path, layout, saved_as):
    row = LAYOUTS[layout]
    other = json.loads(json.dumps(row).replace("tide_height", "train_delay").replace("port", "number"))
    content = [row, other]
    if saved_as == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(content), tmp_path / "rows.parquet")
        content = None
    elif saved_as == "csv":
        content = pandas.DataFrame(content).to_csv(index=False)
    task = read_rows(tmp_path, content, f"rows.{saved_as}", row_type="completion")[0]
    assert read_messages(task.completions[0]) == task.completions[0]
    assert (task.prompt, without_labels(task.completions[0]), task.tools) == (user("Tide?"), REPLIES, [tool(TIDE)])


def test_arrows_padding_goes_and_a_null_that_was_meant_stays(tmp_path):
    clear = schema("clear", ["value"], value={"type": ["string", "null"], "default": "x"})
    calls = [
        BREST,
        {"name": "tide_height", "arguments": {"port": "Cork", "unit": "ft", "number": 2.5, "at": {"day": 1}}},
        {"name": "train_delay", "arguments": {"number": 7, "at": {"hour": 2}}},
        {"name": "clear", "arguments": {"value": None}},
        {"name": "now", "arguments": {}},
    ]
    tools = [[tool(TIDE)], [tool(TIDE)], [tool(TRAIN), tool(TIDE)], [tool(clear)], []]
    rows = [{"messages": user("Go.") + calling(call), "tools": own} for call, own in zip(calls, tools, strict=True)]
    padded = pyarrow.Table.from_pylist(rows)
    for content in (rows, padded.to_pylist(), padded.to_pylist()[:1]):
        for task, call, own in zip(read_rows(tmp_path, content, row_type="completion"), calls, tools, strict=False):
            assert (task.completions, task.tools) == ([calling(call)], own)
            assert type(task.completions[0][0]["tool_calls"][0]["function"]["arguments"].get("number")) is type(
                call["arguments"].get("number")
            )


def test_arrows_changes_are_undone_within_an_argument_too():
    stop = {"type": "object", "properties": {"minutes": {"type": "integer"}, "on": {}}, "required": ["on"]}
    stops = [{"minutes": 2, "on": None}, {"on": "Monday"}]
    call = {"name": "route", "arguments": {"stops": stops}}
    row = {"messages": user("Go.") + calling(call), "tools": [schema("route", stops={"type": "array", "items": stop})]}
    frame = pyarrow.Table.from_pylist([row]).to_pandas()
    (task,) = Rows(rows=frame, row_type="completion", eval_fraction=0).load().train
    assert json.dumps(task.completions[0][0]["tool_calls"][0]["function"]) == json.dumps(call)


def test_a_date_that_arrow_has_parsed_is_text_again():
    (task,) = load({"messages": user("Go.") + calling({"name": "tide", "arguments": {"on": datetime(2026, 5, 1)}})})
    assert task.completions == [calling({"name": "tide", "arguments": {"on": "2026-05-01"}})]


def test_tools_among_a_rows_template_variables_are_its_tools():
    rows = [{"prompt": "Go.", "answer": "4", "chat_template_kwargs": {"tools": [tool(each)]}} for each in (TIDE, TRAIN)]
    task = load(*pyarrow.Table.from_pylist(rows).to_pylist())[0]
    assert task.tools == [tool(TIDE)] and task.template_options({}) == {"tools": [tool(TIDE)]}


@pytest.mark.parametrize(
    "cell",
    [
        [{"human": "Hi", "assistant": "Hello"}, {"human": "Tide?", "assistant": "4"}],
        json.dumps([{"human": "Hi", "assistant": "Hello"}, {"human": "Tide?", "assistant": "4"}]),
        {"from": ["human", "gpt", "human", "gpt"], "value": ["Hi", "Hello", "Tide?", "4"]},
    ],
)
def test_a_conversation_may_be_rounds_or_an_object_of_lists(cell):
    (task,) = load({"conversation": cell})
    assert task.prompt + task.completions[0] == TURNS + assistant("4")
    (task,) = load({"conversation": cell}, row_type="prompt", last_turn="answer")
    assert (task.prompt, task.answer) == (TURNS, "4")


def test_a_rejected_reply_in_messages_takes_the_place_of_the_last_round():
    row = {"messages": TURNS + REPLIES, "rejected_response": calling(CORK)}
    (task,) = load(row, row_type="preference")
    assert (task.prompt, task.completions) == (TURNS, [REPLIES, calling(CORK)])


def test_openais_pairs_have_one_prompt_under_sft_too():
    row = {"input": {"messages": TURNS}, "preferred_output": assistant("4"), "non_preferred_output": assistant("5")}
    assert [(task.prompt, task.completions) for task in load(row)] == [(TURNS, [assistant("4")])]


def test_a_null_outside_arrow_is_a_value():
    optional = schema("tide_height", unit={"type": "string", "default": None})
    call = {"name": "tide_height", "arguments": {"unit": None}}
    (task,) = load({"messages": user("Go.") + calling(call), "tools": [optional]})
    assert (task.completions, task.tools) == ([calling(call)], [tool(optional)])
    as_text = calling(call | {"arguments": '{"unit": null}'})
    padded = pyarrow.Table.from_pylist([{"messages": user("Go.") + as_text}]).to_pylist()
    assert load(*padded)[0].completions == [calling(call)]


CORK = {"name": "tide_height", "arguments": {"port": "Cork"}}
REASONED = [assistant("4")[0] | {"reasoning_content": "Add."}]


@pytest.mark.parametrize(
    ("given", "read"),
    [
        *(([assistant("4")[0] | {name: "Add."}], REASONED) for name in ("reasoning", "thinking", "reasoning_content")),
        ([REASONED[0] | {"reasoning": "Add."}], REASONED),
        (assistant([{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]), REASONED),
        (assistant([{"type": "reasoning", "value": "Add."}, {"type": "text", "value": "4"}]), REASONED),
        ([{"role": "model", "parts": [{"text": "Add.", "thought": True}, {"text": "4"}]}], REASONED),
        ([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Add."}]}, *assistant("4")], REASONED),
        (sharegpt(function_call=json.dumps([BREST, CORK])), calling(BREST, CORK)),
        (
            sharegpt(function_call=f"<think>\nHm.\n</think>\n{json.dumps(BREST)}"),
            calling(BREST, reasoning_content="Hm."),
        ),
        (
            assistant("Wait.") + [{"role": "tool_call", "content": json.dumps(call)} for call in (BREST, CORK)],
            calling(BREST, CORK, content="Wait."),
        ),
        *(
            ([assistant("4")[0] | mark], [assistant("4")[0] | {"loss": False}])
            for mark in ({"loss": False}, {"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"masked": True})
        ),
        ([{"role": "assistant", "content": None, "refusal": "No."}], assistant("No.")),
        ([{"role": "Assistant", "content": 4, "id": "m1", "toxic": False}], assistant("4")),
        ([{"role": "tool", "content": [{"m": 4}]}], [{"role": "tool", "content": '[{"m": 4}]'}]),
    ],
)
def test_a_message_keeps_all_that_it_says(given, read):
    assert read_messages(given) == read


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "narrator", "content": "So."}, "role 'narrator'"),
        ({"content": "So."}, "no role"),
        (user([{"type": "input_audio", "input_audio": {"data": "AA"}}])[0], "type 'input_audio'"),
        ({"role": "user", "parts": [{"fileData": {"fileUri": "a.mp4"}}]}, "type 'fileData'"),
        (user("What is it?")[0] | {"images": ["a.png"]}, "field 'images'"),
        (assistant("4")[0] | {"analysis": "Add."}, "field 'analysis'.*ignore_columns"),
        (assistant("4")[0] | {"weight": 0.5}, "weight=0.5"),
        (REASONED[0] | {"thinking": "Count."}, "both 'reasoning_content' and 'thinking'"),
        (user("4")[0] | {"tool_calls": [BREST]}, "role is 'user'"),
        (calling({"name": "f", "arguments": "{port: Brest"})[0], "not valid JSON"),
        (calling({"name": "f", "arguments": "[1]"})[0], "must be a JSON object"),
        (calling({"name": "f", "port": "Brest"})[0], "field 'port'"),
    ],
)
def test_what_would_vanish_is_refused_by_name(message, named):
    with pytest.raises(RlplugError, match=f"row 1: in 'messages', message 2 .*{named}"):
        load({"messages": [*user("a"), message, *assistant("b")]})


def test_a_field_of_messages_may_be_ignored():
    (task,) = load({"messages": [user("a")[0] | {"country": "Peru"}, *assistant("b")]}, ignore_columns=["country"])
    assert task.prompt == user("a")


ADVICE = system('Call "tide_height" with the right parameters.')
TURNS = user("Hi") + assistant("Hello") + user("Tide?")


@pytest.mark.parametrize(
    ("columns", "prompt", "tools", "kwargs"),
    [
        ({"prompt": "Tide?", "tools": [TIDE]}, user("Tide?"), [tool(TIDE)], {}),
        ({"prompt": user("Tide?"), "tools": json.dumps([tool(TIDE)])}, user("Tide?"), [tool(TIDE)], {}),
        *(({"prompt": "Tide?", "tools": none}, "Tide?", [], {}) for none in ([], "[]", "")),
        ({"instruction": "Tide?", "history": [["Hi", "Hello"]], "system": "Go."}, system("Go.") + TURNS, [], {}),
        ({"prompt": "Tide?", "history": TURNS[:2]}, TURNS, [], {}),
        ({"messages": TURNS, "chat_template_kwargs": {"a": False, "b": None}}, TURNS, [], {"a": False}),
        ({"question": "Tide?", "chat_template_kwargs": '{"a": false}'}, user("Tide?"), [], {"a": False}),
        ({"messages": TURNS, "systemInstruction": {"parts": [{"text": "Go."}]}}, system("Go.") + TURNS, [], {}),
        ({"messages": ADVICE + TURNS, "tools": [TIDE]}, ADVICE + TURNS, [tool(TIDE)], {}),
        ({"messages": system(json.dumps(TIDE)) + TURNS, "tools": [TIDE]}, system(json.dumps(TIDE)) + TURNS, [], {}),
    ],
)
@pytest.mark.parametrize("row_type", ["prompt", "completion", "preference"])
def test_a_row_has_one_prompt_whatever_trains_on_it(columns, prompt, tools, kwargs, row_type):
    (task,) = load(columns | {"answer": "4", "chosen": "4", "rejected": "5"}, row_type=row_type)
    assert (task.prompt, task.tools, task.chat_template_kwargs) == (prompt, tools, kwargs)


def test_tools_are_refused_beside_a_prompt_that_must_stay_plain():
    with pytest.raises(RlplugError, match="'tools' needs the chat template"):
        load({"prompt": "Tide?", "tools": [TIDE], "answer": "4"}, chat=False)


def test_json_text_that_is_no_conversation_stays_text():
    people = '[{"text": "Ann", "role": "buyer"}]'
    assert load({"question": "Who?", "answer": people})[0].completions == [people]


def test_an_unknown_field_that_adds_nothing_is_passed_over():
    message = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}
    repeated = {"refusal": None, "reasoning_content": "Hm."}
    assert read_messages([message | {"provider_specific_fields": repeated}]) == [message]
    for lost in ({"reasoning_content": "Other."}, {"a": 0}, ["Hi"]):
        with pytest.raises(RlplugError, match="provider_specific_fields"):
            read_messages([message | {"provider_specific_fields": lost}])
