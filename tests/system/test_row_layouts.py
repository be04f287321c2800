"""From a file of conversations to the tokens that a run trains on, under real chat templates."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import httpx
import pyarrow
import pytest
import tiny
from helpers import rollouts
from pyarrow import parquet
from row_helpers import assistant, save_rows, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from viewing import viewer_in_thread

import rlplug
from rlplug.api.dry_run import dry_run
from rlplug.transcripts.episodes import episodes_of
from rlplug.transcripts.layout import lay_out

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|eot_id|>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>"]
BYTES = Tokenizer(models.BPE({x: i for i, x in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
BYTES.pre_tokenizer, BYTES.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
BYTES.add_special_tokens(SPECIAL)


def schema(name, parameter, kind):
    parameters = {"type": "object", "properties": {parameter: {"type": kind}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def calling(call):
    return [{"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}]


TIDE = schema("tide_height", "port", "string")
BREST = {"name": "tide_height", "arguments": {"port": "Brest"}}
CALL = f"<tool_call>\n{json.dumps(BREST)}\n</tool_call><|im_end|>"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """The folder of a tiny model that reads bytes, with one of the templates that TRL ships."""

    @cache
    def build(template):
        sizes = {"vocab_size": BYTES.get_vocab_size(), "max_position_embeddings": 2048, "num_hidden_layers": 1}
        folder = tiny.save_model(tmp_path_factory.mktemp(template), **sizes)
        text = (TEMPLATES / f"{template}.jinja").read_text("utf-8")
        tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
        PreTrainedTokenizerFast(tokenizer_object=BYTES, chat_template=text, **tokens).save_pretrained(folder)
        return folder

    return build


@pytest.fixture
def options(family, tmp_path):
    def of(rows, template):
        path = rows if isinstance(rows, Path) else save_rows(tmp_path, rows)
        return [f"model.name={family(template)}", f"task.path={path}", "task.eval_fraction=0", "task.shuffle=false"]

    return of


@pytest.fixture
def turns(start, options):
    """The prompt and the completion of each turn that the first row gives."""

    def of(rows, algorithm="sft", template="qwen2_5"):
        runtime = start(*options(rows, template), f"algorithm={algorithm}")
        (group,) = runtime.config.generator.generate(runtime.tasks[:1], runtime)
        return [(BYTES.decode(turn.prompt_ids, False), BYTES.decode(turn.ids, False)) for turn in group.turns]

    return of


def test_parquets_nulls_reach_neither_a_call_nor_a_schema(turns, tmp_path):
    delay = {"name": "train_delay", "arguments": {"number": 7}}
    rows = [
        {"messages": user("Tide?") + calling(BREST), "tools": [TIDE]},
        {"messages": user("Late?") + calling(delay), "tools": [schema("train_delay", "number", "integer")]},
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    ((prompt, completion),) = turns(tmp_path / "rows.parquet")
    assert completion == CALL and json.dumps(TIDE) in prompt and "null" not in prompt


def test_a_message_without_loss_is_only_context(turns):
    messages = [*user("2+2?"), assistant("Five.")[0] | {"loss": False}, *user("No."), *assistant("Four.")]
    ((prompt, completion),) = turns([{"messages": messages}])
    assert "Five." in prompt and completion == "Four.<|im_end|>"


@pytest.mark.slow
def test_an_empty_list_of_tools_gives_the_prompt_without_tools(turns):
    row = {"messages": user("Hi") + assistant("Hello.")}
    without = turns([row], template="llama3_1")
    assert turns([row | {"tools": []}], template="llama3_1") == without and "function" not in without[0][0]


def test_sft_dpo_and_rl_have_one_prompt(turns):
    row = {"prompt": "Tide?", "tools": [TIDE], "answer": "4", "chosen": "4", "rejected": "5"}
    row |= {"history": [["Hi", "Hello."]], "chat_template_kwargs": {"enable_thinking": False}}
    (prompt,) = {turns([row], algorithm, "qwen3")[0][0] for algorithm in ("sft", "dpo", "grpo")}
    assert json.dumps(TIDE) in prompt and "Hello." in prompt and prompt.endswith("<think>\n\n</think>\n\n")


@pytest.mark.slow
def test_each_layouts_calls_and_replies_train(turns):
    written = json.dumps(BREST)
    older_call = {"role": "assistant", "function_call": BREST | {"arguments": '{"port": "Brest"}'}}
    conversations = [
        [
            {"from": role, "value": text}
            for role, text in {"human": "Tide?", "function_call": written, "observation": "4", "gpt": "4 m."}.items()
        ],
        [
            {"role": role, "content": text}
            for role, text in {"user": "Tide?", "tool_call": written, "tool_response": "4", "model": "4 m."}.items()
        ],
        [
            *user([{"type": "text", "value": "Tide?"}]),
            older_call,
            {"role": "function", "name": "tide_height", "content": "4"},
            *assistant([{"type": "text", "value": "4 m."}]),
        ],
    ]
    for messages in conversations:
        (_, call), (prompt, reply) = turns([{"messages": messages, "tools": json.dumps([TIDE["function"]])}])
        assert (call, reply) == (CALL, "4 m.<|im_end|>") and "<tool_response>\n4\n" in prompt and "Tide?" in prompt


def test_the_viewer_does_not_call_another_familys_call_malformed():
    record = {"turn": 0, "parent": None, "text": f"<tool_call>ping</tool_call>{CALL}", "info": {}}
    (episode,) = episodes_of([record | {"task": {"prompt": "Tide?"}}], decoder=None)
    assert [call.name for call in lay_out(episode)[-1].calls] == ["tide_height"]


@pytest.mark.slow
def test_a_dry_run_and_the_viewer_show_tools_calls_and_reasoning(train, toy, options, capsys):
    replies = [calling(BREST)[0] | {"thinking": "Look it up."}, {"role": "tool", "content": "4.25"}]
    rows = [{"messages": user("Tide?") + replies + assistant("High."), "tools": [TIDE]}]
    dry_run(rlplug.configure(*toy, *options(rows, "qwen3"), "algorithm=sft"))
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("Looks it up.", "Look it up.", '"port": "Brest"', "4.25", "High."))

    one_step = ("reward=length", "trainer.steps=1", "trainer.prompts_per_step=1")
    result = train(*options(rows, "qwen3"), "task.last_turn=answer", *one_step)
    assert rollouts(result)[0]["task"]["tools"] == [TIDE]
    with viewer_in_thread(result.run_dir.parent) as address:
        page = httpx.get(f"{address}/group?run={result.run_dir.name}&step=1&group=0", trust_env=False).text
    task = page.partition('class="episode"')[2].partition("<article")[0]
    assert all(text in task for text in ("Tool tide_height", "Look it up.", "calls tide_height", "Brest", "4.25"))
