"""From a row's columns to its prompt."""

import json
from functools import partial

import pytest
from row_helpers import assistant, load_rows, parts, read_rows, system, user

from rlplug import RlplugError, configure


@pytest.fixture
def read(tmp_path):
    return partial(read_rows, tmp_path)


def warnings(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        (r"{question} Use \boxed{}.", r"What is {unit}? Use \boxed{}."),
        (r"In \boxed{}, answer: {}", r"In \boxed{}, answer: What is {unit}?"),
        (r"\boxed{{}} or \frac{}{}: {} {}", r"\boxed{{}} or \frac{}{}: What is {unit}? {}"),
        (r"{} End with \boxed{answer} in \text{unit}.", r"What is {unit}? End with \boxed{answer} in \text{unit}."),
        ("{Question} ({unit}, {extra.level}) {question}", "What is {unit}? (cm, 2) What is {unit}?"),
        ("{choices} {prompt}", '["é", "b"] What is {unit}?'),
        (r"\textbf{Q:}{prompt}", r"\textbf{Q:}What is {unit}?"),
        (r"Q:\n{}", r"Q:\nWhat is {unit}?"),
        ('{} Reply as {"x": 1} for {x}.', 'What is {unit}? Reply as {"x": 1} for {x}.'),
    ],
)
def test_a_template_names_columns_and_leaves_other_braces(read, caplog, template, filled):
    row = {"question": "What is {unit}?", "answer": "4", "unit": "cm", "extra": {"level": 2}, "choices": ["é", "b"]}
    assert read([row], template=template)[0].prompt == user(filled)
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("template", "filled", "warning"),
    [
        ("{} Say <a>{answer}</a>", "Why? Say <a>{answer}</a>", "would give the answer away"),
        ("{} {hnit}", "Why? {hnit}", "Did you mean {hint}?"),
        (r"Use \boxed{}.", "Why?\n\nUse \\boxed{}.", "has no slot"),
        ("Think of {hint}.", "Think of rain.", "leave out the column 'question'"),
    ],
)
def test_a_doubtful_template_is_warned_of(read, caplog, template, filled, warning):
    assert read([{"question": "Why?", "answer": "4", "hint": "rain"}], template=template)[0].prompt == user(filled)
    assert warning in warnings(caplog)


def test_a_template_does_not_give_the_answer_away_in_silence(read, caplog):
    row = {"question": "Why?", "reward_model": {"ground_truth": "4"}, "solution": "So 4."}
    assert read([row], template="{} {reward_model} {solution}")[0].prompt == user("Why? {reward_model} So 4.")
    assert "keeps {reward_model} as text" in warnings(caplog) and "fills {solution}" in warnings(caplog)


def test_a_chat_that_asks_nothing_is_warned_of(read, caplog):
    read([{"prompt": user("Hi")}, {"prompt": system("Go.") + user(" ")}, {"prompt": user(parts(""))}])
    assert "2 rows have only empty messages from the user" in warnings(caplog) and "line 2" in warnings(caplog)


def test_an_input_of_messages_among_instructions_stays_a_chat(read):
    assert read([ALPACA[0], {"input": user("Hi")}])[1].prompt == user("Hi")


def test_a_template_may_build_the_prompt_from_any_columns(read, caplog):
    rows = [{"source": "Haus", "language": "French"}, {"source": "Hund"}]
    tasks = read(rows, template="{source} in {language}")
    assert [task.prompt for task in tasks] == [user("Haus in French"), user("Hund in ")]
    assert "1 rows have no 'language'" in warnings(caplog)
    with pytest.raises(RlplugError, match="line 3: 'source' and 'language' must not be missing or empty"):
        read([*rows, {"source": " "}], template="{source} in {language}")
    with pytest.raises(RlplugError, match=r"needs \{\} where the prompt goes.*The columns are: question"):
        read([{"question": "a"}], template="{qeustion}")


@pytest.mark.parametrize(
    ("override", "warned"),
    [
        (r"task.template='Q: {}\nA:'", True),
        (r"task.template='{}\n\nanswer:'", True),
        (r"task.system='One\tTwo'", True),
        (r"task.template='{} if a \neq b \times \nu, in \text{cm}\right)'", False),
        ('task.template="Q: {}\nA:"', False),
    ],
)
def test_a_typed_escape_is_warned_of(toy_file, caplog, override, warned):
    configure("task=file", f"task.path={toy_file}", override)
    assert ("as a backslash and a letter" in caplog.text) == warned


ALPACA = [
    {"instruction": "Translate to French.", "input": "Good day", "output": "Bonjour"},
    {"instruction": "Name a colour.", "input": "", "output": "Red"},
    {"instruction": "Double it.", "input": 21, "output": 42},
]


@pytest.mark.parametrize("options", [{}, {"prompt_key": "instruction"}])
@pytest.mark.parametrize("names", [{}, {"input": "Context", "output": "response"}], ids=["alpaca", "dolly"])
def test_an_instruction_and_its_input_make_one_prompt(read, names, options):
    tasks = read([{names.get(key, key): value for key, value in row.items()} for row in ALPACA], **options)
    assert [(task.prompt, task.answer) for task in tasks] == [
        (user("Translate to French.\n\nGood day"), "Bonjour"),
        (user("Name a colour."), "Red"),
        (user("Double it.\n\n21"), "42"),
    ]


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        (ALPACA[0], {"template": "{input} | {instruction}"}, user("Good day | Translate to French.")),
        (ALPACA[0], {"template": "Task: {}"}, user("Task: Translate to French.\n\nGood day")),
        (ALPACA[0], {"prompt_key": "input"}, "Good day"),
        ({"instruction": "Add up.", "input": "User: Add up. 1, 2"}, {}, "User: Add up. 1, 2"),
        ({"instruction": "Add up.", "input": user("1, 2")}, {}, user("1, 2")),
        ({"question": "Hi", "System": "Be terse."}, {}, system("Be terse.") + user("Hi")),
        ({"prompt": "Hi", "system_prompt": "Be terse."}, {}, system("Be terse.") + user("Hi")),
        ({"prompt": "Hi", "system": "Be terse."}, {"chat": False}, "Be terse.\n\nHi"),
        ({"prompt": user("Hi"), "system": "Be terse."}, {}, system("Be terse.") + user("Hi")),
        ({"prompt": system("Rhyme.") + user("Hi"), "system": "Go."}, {}, system("Go.\n\nRhyme.") + user("Hi")),
        ({"prompt": system("Rhyme.") + user("Hi"), "system": "Rhyme."}, {}, system("Rhyme.") + user("Hi")),
        ({"question": "Hi", "role": "Be a cat."}, {"system_key": "role"}, system("Be a cat.") + user("Hi")),
        ({"question": "Hi", "system": "Be terse."}, {"system": "Sing."}, system("Sing.") + user("Hi")),
        ({"prompt": "Hi", "system": "Be terse."}, {"system": ""}, "Hi"),
        ({"prompt": "[Be terse.] Hi", "system": "Be terse."}, {}, "[Be terse.] Hi"),
        ({"prompt": "Hi", "system": " "}, {}, "Hi"),
        ({"prompt": system(parts("Be ", "kind.")) + user(parts("Hi"))}, {}, system("Be kind.") + user(parts("Hi"))),
        ({"prompt": user("A") + user(parts("H", "i"))}, {"template": "Q: {}"}, user("A") + user("Q: Hi")),
        ({"prompt": f"[{system('a')[0]}\n {user('b c')[0]}]"}, {}, system("a") + user("b c")),  # As NumPy prints it.
    ],
)
def test_each_part_of_a_row_reaches_its_prompt(read, row, options, prompt):
    assert read([row], **options)[0].prompt == prompt


CHATS = [
    {"messages": user(f"{n} + 1?") + assistant(f"<think>\\boxed{{0}}</think>It is \\boxed{{{n + 1}}}.")} for n in (1, 2)
]


def test_a_last_turn_may_be_the_answer(tmp_path, caplog):
    with pytest.raises(RlplugError, match=r"Set task.prompt_key=messages task.last_turn=answer\."):
        load_rows(tmp_path, CHATS)
    tasks = load_rows(tmp_path, CHATS, "task.prompt_key=messages", "task.last_turn=answer").train
    assert [(task.prompt, task.answer) for task in tasks] == [(user("1 + 1?"), "2"), (user("2 + 1?"), "3")]
    assert not warnings(caplog)
    rows = [{"prompt": user("Hi") + assistant(parts("Hello")), "gold": "7"}]
    assert read_rows(tmp_path, rows, last_turn="answer")[0].answer == "Hello"
    assert read_rows(tmp_path, rows, last_turn="answer", answer_key="gold")[0].answer == "7"


@pytest.mark.parametrize(
    ("rows", "options", "warned"),
    [
        (CHATS, {"prompt_key": "messages"}, True),
        ([{"prompt": row["messages"]} for row in CHATS], {}, True),
        (CHATS, {"prompt_key": "messages", "last_turn": "prefill"}, False),
        ([{"prompt": user(text) + assistant("<think>")} for text in "ab"], {}, False),
    ],
)
def test_an_answer_that_stays_in_the_prompt_is_warned_of(read, caplog, rows, options, warned):
    assert [task.prompt for task in read(rows, **options)] == [next(iter(row.values())) for row in rows]
    assert ("ANSWER MAY BE IN THE PROMPT" in caplog.text and "task.last_turn=answer" in caplog.text) == warned


@pytest.mark.parametrize(
    ("content", "overrides", "used", "unused"),
    [
        (
            "id,Question,answer,level\n1,a,b,c\n",
            [],
            "the prompt from 'Question', the answer from 'answer'",
            "id, level",
        ),
        ("prompt,gold\na,b\n", [], "the prompt from 'prompt', no answer", "gold"),
        (
            "instruction,input,output,system\na,b,c,d\n",
            [],
            "the prompt from 'instruction' and 'input', the system prompt from 'system', the answer from 'output'",
            None,
        ),
        (
            'question,hint,system,reward_model\na,b,c,"{""ground_truth"": 1}"\n',
            ["task.template='{} {hint}'", "task.system=x"],
            "the prompt from 'question' and 'hint', the answer from 'reward_model.ground_truth'",
            "system",
        ),
        (
            "chat\n" + '"' + json.dumps(CHATS[0]["messages"]).replace('"', '""') + '"\n',
            ["task.prompt_key=chat", "task.last_turn=answer"],
            "the prompt from 'chat', the answer from the last turn",
            None,
        ),
    ],
)
def test_the_notes_say_what_each_column_is_for(tmp_path, content, overrides, used, unused):
    first, *rest = load_rows(tmp_path, content, *overrides, name="rows.csv").notes
    assert first == f"{tmp_path}/rows.csv has 1 rows. They give {used}."
    assert [note.rpartition(": ")[2] for note in rest] == ([f"{unused}."] if unused else [])
