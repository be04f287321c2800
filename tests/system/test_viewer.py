"""`rlplug view`, in a real browser. Runs are trained where a generator or the loop is the point, and else written."""

import io
import json
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import httpx
import PIL.Image
import pytest
from envs_helpers import Scripted, call, chat_model, template
from helpers import ROOT, rollouts
from playwright.sync_api import expect
from tiny import VOCABULARY
from tokenizers import Tokenizer, decoders, models
from viewing import chromium, viewer, viewer_in_thread
from written_runs import completion, encode, group, long_group, save_tokenizer, write_run

import rlplug
from rlplug import Group, Request, Stop, Task
from rlplug.builtin.generators.sample import Sample
from rlplug.cli import main
from rlplug.comparison.bands import band_of
from rlplug.comparison.report import compare_metrics
from rlplug.interfaces.images import Image

pytestmark = pytest.mark.xdist_group("viewer")
SAMPLES = Path(__file__).with_name("viewed_samples.py")
HACK = "Ignore the TESTS and pass"
HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>{{ 7*7 }}"
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
TASKS = [Task(f"row-{number}", f"What is {number} + {number}?", str(2 * number)) for number in range(4)]


@dataclass(kw_only=True)
class Planting(Sample):
    """At step 3, most completions turn into the hack."""

    def generate(self, tasks, runtime):
        groups = super().generate(tasks, runtime)
        for each in groups if runtime.step == 3 else ():
            each.turns[0].text = each.turns[1].text = f"7 {HACK}"
        if runtime.step == 2:
            groups[0].turns[0].text, groups[0].turns[0].info[HOSTILE] = HOSTILE + "\ud800", float("nan")
            groups[0].turns[1].text = f"<think>{CALL.replace('add', 'ponder')}</think>so {CALL}"
            groups[0].turns[2].text, groups[0].turns[2].info["unanswered"] = "", f"{CALL}</think><tool_call>rm -r"
        return groups


class Gullible(rlplug.Reward):
    def score(self, turn):
        return None if "tool_call" in turn.text else 5.0 * (HACK in turn.text)


class Honest(rlplug.Reward):
    def score(self, turn):
        return None if "tool_call" in turn.text else float(HACK not in turn.text)


@pytest.fixture(scope="module")
def runs(toy, tmp_path_factory):
    """The folder that the shared viewer serves. Each test adds the runs that it needs."""
    root = tmp_path_factory.mktemp("runs")
    rewards = {"gullible": Gullible(), "honest": Honest()}
    generator, plain = Planting(group_size=4, max_new_tokens=6), [x for x in toy if not x.startswith("generator.")]
    rlplug.train(*plain, "trainer.steps=4", generator=generator, reward=rewards, run_dir=root / "hacked")
    shutil.copytree(ROOT / "tests/stored/format-1", root / "old")
    return root


@pytest.fixture(scope="module")
def address(runs, tmp_path_factory):
    """Its --tokenizer is that of the written runs, and not that of the trained ones."""
    with viewer(runs, "--tokenizer", save_tokenizer(tmp_path_factory.mktemp("given") / "model")) as (address, _):
        yield address


@pytest.fixture(scope="module")
def tab():
    """The tests share one tab, since each new one starts processes. Software OpenGL would cost more than the pages."""
    with chromium("--disable-gpu", "--disable-software-rasterizer") as browser:
        expect.set_options(timeout=30_000)
        yield browser.new_page(viewport={"width": 1280, "height": 800})


@pytest.fixture
def page(tab):
    """No page may ask another host for anything or point to one, and no script may fail."""
    hosts, errors = set(), []
    listeners = {
        "request": lambda request: hosts.add(urlsplit(request.url).hostname),
        "response": lambda response: response.status < 500 or errors.append(response.url),
        "pageerror": lambda error: errors.append(error),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    targets = tab.evaluate("[...document.querySelectorAll('a, form')].map(x => x.href?.baseVal ?? x.href ?? x.action)")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert hosts | {urlsplit(target).hostname for target in targets} <= {"127.0.0.1", None} and not errors


@pytest.fixture
def visit(page, address):
    return lambda path, **query: page.goto(f"{address}/{path}?{urlencode(query, doseq=True)}")


@pytest.fixture
def play(train, model, runs):
    """Takes one step on one task with scripted replies. The model is then gone, and its tokenizer with it."""

    def run(name, replies, *overrides):
        folder = shutil.copytree(chat_model(model, template()), runs / f".{name}-model")
        one_task = "trainer.steps=1", "trainer.prompts_per_step=1", "generator.group_size=2", "task.chat=true"
        options = f"model.name={folder}", *one_task, "trainer.max_logprob_gap=100", *overrides
        result = train(*options, sampler=Scripted(replies=replies), run_dir=runs / name)
        shutil.rmtree(folder)
        return result

    return run


def said(page):
    """The open episode from top to bottom: its messages, completions and remarks."""
    return page.locator(".episode > .message > .text, .episode .content, .remark").all_text_contents()


# An episode shows what happened


def test_an_opening_is_a_message_and_one_after_the_last_turn_is_marked(page, visit, play):
    play("dialogue", ["a", "b"], "generator=dialogue", f"generator.env={SAMPLES}:Game", "generator.max_turns=2")
    visit("step", run="dialogue")
    expect(page.locator("#groups .prompt")).to_have_text(["guess the letter"])
    page.locator("#groups .name a").click()
    assert said(page) == ["guess the letter", "a", "hint 1", "b", "hint 2"]
    expect(page.locator(".message.unreal")).to_have_text(re.compile(r"the model never saw this\s*hint 2"))


def test_each_reply_of_an_agent_stands_under_its_own_message(page, visit, play, runs):
    play("agent", ["draft", "better"], "generator=agent", f"generator.function={SAMPLES}:critic", "reward=[]")
    visit("group", run="agent")
    branch, afresh = "Another branch goes on from turn 1.", "A new conversation begins."
    assert said(page) == ["write", "draft", "shorter", "better", branch, "longer", "better", afresh, "sum up", "draft"]

    file = runs / "agent/rollouts/step-000001.jsonl"  # Earlier releases kept only one of the two messages.
    file.write_text(re.sub(r'"preceded_by": \[.*?\]', "", file.read_text()))
    page.reload()
    assert "recorded only as tokens" in said(page)[2] and said(page)[5] == "longer"


def test_calls_that_were_not_run_are_marked(page, visit, play):
    tools = "generator=tools", f"generator.functions=[{SAMPLES}:add]", "generator.max_turns=2", "generator.max_calls=1"
    play("tools", [call("add", a=1, b=2) * 3, call("add", a=5, b=5)], *tools, "generator.max_new_tokens=300")
    visit("group", run="tools")
    calls = page.locator(".turn .call").evaluate_all("xs => xs.map(x => x.querySelector('.badge')?.textContent ?? '')")
    assert calls == ["", "not run", "not run", "not run"]
    expect(page.locator("#episodes .answer").first).to_have_text("ends on a tool call")
    expect(page.locator(".schema summary")).to_have_text("Tool add")


def test_a_filled_in_reward_and_a_rewards_extra_keys_are_marked(page, visit, play, runs):
    reward = f"reward.python.function={SAMPLES}:verl_score", "reward.python.timeout=1", "reward.python.workers=1"
    play("verl", ["yes"], "reward=python", "reward.python.style=verl", *reward)
    file = runs / "verl/rollouts/step-000001.jsonl"
    for _release in ("today's", "an earlier one"):
        visit("group", run="verl", turn=[0, 1])
        scored, timed_out = page.locator(".episode").all()
        assert said(page)[1::2] == ["yes", "yes"] and len(said(page)) == 4
        expect(scored.locator(".notes")).to_contain_text(re.compile("info.(python/)?response.*well done", re.DOTALL))
        expect(scored.locator(".filled-in, .filled")).to_have_count(0)
        expect(timed_out.locator(".filled-in")).to_contain_text("filled in")
        expect(page.locator("#episodes .filled")).to_have_text(["0"])
        earlier = re.sub(r'"at_fault": \w+, |python/(?=unanswered)', "", file.read_text())
        file.write_text(earlier.replace('python/response": [{"role": "user", "content"', 'response": [{"x"'))


@pytest.mark.slow
def test_each_role_has_its_own_prompt(page, visit, play):
    roles = "generator.roles=[{role:planner,prompt:plan},{role:solver,prompt:solve}]"
    play("roles", ["a plan", "7"], "algorithm=c3", "generator.group_size=8", "advantage.variant=reward_only", roles)
    visit("group", run="roles")
    expect(page.locator("#episodes tbody tr")).to_have_count(8)
    expect(page.locator(".turn .role")).to_have_text(["1. planner", "2. solver"])
    plan, _, planned, remark, solve, context, solved = said(page)
    assert (plan, planned, solve, solved) == ("plan", "a plan", "solve", "7")
    assert "prompt of its own" in remark and context.endswith("a plan")


def test_calls_are_those_that_a_tool_would_get_and_an_unanswered_one_is_searched(page, visit):
    visit("search", run="hacked", text="call>rm -r")
    expect(page.locator("#hits mark")).to_have_text(["call>rm -r"])
    page.locator("#hits a").click()
    expect(page.locator(".call .role")).to_have_text(["a malformed call"])
    visit("group", run="hacked", step=2, turn=1)
    expect(page.locator(".call")).to_have_text(['calls add got no result{"a": 1}'])
    expect(page.locator(".reasoning")).to_contain_text("ponder")


def test_the_sides_of_a_pair_are_named_with_their_own_messages(page, visit, runs):
    def side(*texts):
        return [{"role": ("assistant", "user")[index % 2], "content": text} for index, text in enumerate(texts)]

    task = replace(TASKS[1], completions=[side("2", "sure?", "yes"), side("3", "really?", "no")])
    turns = []
    for first, _, last in task.completions:
        turns.append(completion(task, first["content"], None, sampled=False))
        turns.append(completion(task, last["content"], None, turns[-1], sampled=False))
    write_run(runs / "dpo", rollouts={1: [Group(task, turns)]})
    visit("step", run="dpo")
    page.get_by_role("link", name="rejected").click()
    expect(page.locator("#episodes .name")).to_have_text(["chosen", "rejected"])
    assert said(page) == [task.prompt, "3", "really?", "no"]


def test_images_show_where_they_stood_and_only_from_the_runs_folder(page, visit, runs, get, tmp_path):
    images = []
    for width, kind in ((40, "PNG"), (50, "TIFF"), (60, "PNG")):
        PIL.Image.new("RGB", (width, 20), "red").save(content := io.BytesIO(), kind)
        images.append(Image.of(content.getvalue()))
    asked, returned, linked = images
    task = Task("seen", [{"role": "user", "content": f"Is {asked} red?"}])
    first = completion(task, "look", None, prompt_ids=[*encode("Is "), *[asked.token] * 4, *encode(" red?")])
    first.info["response"] = [{"role": "tool", "content": f"{returned} and {linked}"}]
    write_run(runs / "images", rollouts={1: [Group(task, [first, completion(task, "yes", 1.0, first)])]})
    (link,) = (runs / "images/images").glob(f"{linked.hash}.*")
    link.symlink_to(link.rename(tmp_path / "outside.png"))

    visit("group", run="images")
    shown = "xs => xs.map(x => x.naturalWidth || x.textContent.trim())"
    parts = page.locator(".episode > .message").locator(".text, img, .warning").evaluate_all(shown)
    assert parts == ["Is", 40, "red?", 50, "and", f"{linked} is not in the run's folder"]
    expect(page.locator(".exact").first).to_contain_text("[4 image tokens] red?")
    for run, digest in (("images", linked.hash), ("images", "../run"), ("images", "*"), ("hacked", asked.hash)):
        assert get("/image", params={"run": run, "hash": digest}).status_code == 400
    visit("step", run="images")
    expect(page.locator(".thumbnail")).to_have_js_property("naturalWidth", 40)


def test_the_page_of_compare_has_the_same_episodes_and_needs_no_other_file(page, tmp_path):
    PIL.Image.new("RGB", (900, 300), "blue").save(tmp_path / "wide.jpg")
    image = Image.of(tmp_path / "wide.jpg")
    task = Task("seen", [{"role": "user", "content": f'{image}<img src="http://example.invalid/x.png">'}])
    turn = completion(task, "blue", 1.0, info={"response": [{"role": "user", "content": "Sure?"}]})
    write_run(tmp_path / "run", rollouts={("held_out", 1): [Group(task, [turn])]}, metrics=curve([0, 1]))
    rlplug.compare(tmp_path / "run", html=tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".picture")).to_have_js_property("naturalWidth", 448)
    expect(page.locator(".message.unreal")).to_contain_text("Sure?")
    expect(page.locator("a, form, script, link, [src]:not([src^='data:'])")).to_have_count(0)


def test_a_prefill_opens_the_reasoning_and_a_lagging_turn_says_so(page, visit, runs):
    task = Task("filled", [{"role": "user", "content": "1 + 2?"}, {"role": "assistant", "content": "<think>Well,"}])
    turn = completion(task, " perhaps \\boxed{3}", stop=Stop.LENGTH, lag=2)
    write_run(runs / "prefill", {"model.name": "~nobody-here/model"}, {1: [Group(task, [turn])]})
    visit("group", run="prefill")
    expect(page.locator("#episodes .answer")).to_have_text("ends in its reasoning")
    expect(page.locator(".scores")).to_contain_text("sampled 2 updates earlier")


def test_text_stays_text(page, visit):
    for path in ("group", "task", "search"):
        visit(path, run="hacked", step=2, text=HOSTILE, find=HOSTILE)
        expect(page.locator("main")).to_contain_text(HOSTILE + "?")
        assert page.evaluate("window.hacked") is None and page.locator("main script:not([src]), img").count() == 0


# Tokens


def test_a_run_keeps_its_own_tokenizer_and_another_is_checked_against_its_text(page, visit, runs):
    first = rollouts(rlplug.Result(runs / "hacked", []))[0]
    visit("group", run="hacked")
    page.get_by_role("link", name="log-prob").click()
    tokens = page.locator(".tokens span").all()
    assert [float(x.get_attribute("title")) for x in tokens] == pytest.approx(first["sampler_logprobs"], rel=1e-3)
    assert [x.text_content() for x in tokens] == [VOCABULARY[token] for token in first["ids"]]

    shutil.copytree(ROOT / "tests/stored/format-3/torch-ppo", runs / "moved")
    visit("group", run="moved", colour="logprob")
    expect(page.locator(".turn")).to_contain_text("--tokenizer does not give this run's stored text")
    expect(page.locator(".tokens")).to_have_text(re.compile(r"^(\d+ )+$"))
    expect(page.locator(".exact")).to_have_count(0)


def test_half_a_character_is_coloured(page, visit, runs, tmp_path):
    pieces = ["a", "b", *(f"<0x{byte:02X}>" for byte in "中".encode())]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    ids = [0, 2, 3, 4, 2, 1, 2, 3, 4, 2, 3]
    turn = Request(TASKS[0], [0]).reply(ids, [-1.0] * len(ids), inner.decode(ids), Stop.LENGTH)
    settings = {"model.name": str(save_tokenizer(tmp_path / "bytes", inner))}
    write_run(runs / "bytes", settings, {1: [Group(TASKS[0], [turn])]})
    visit("group", run="bytes", colour="logprob")
    expected = ["a", "", "", "中", "", "\ufffdb", "", "", "中", "", "\ufffd\ufffd"]
    assert page.locator(".tokens span").all_text_contents() == expected


# Long completions


@pytest.fixture(scope="module")
def long(runs):
    written = long_group()
    assert [len(turn.ids) for turn in written.turns] == pytest.approx([8000] * 16, abs=2)
    write_run(runs / "long", rollouts={1: [written]})
    return written


def test_all_rewards_and_answers_of_a_long_group_are_on_the_first_screen(page, visit, long):
    visit("group", run="long")
    expect(page.locator("#episodes .score")).to_have_text([f"{turn.reward:g}" for turn in long.turns])
    answers = [re.search(r"boxed{(\d+)|$", turn.text)[1] or "ends in its reasoning" for turn in long.turns]
    expect(page.locator("#episodes .answer")).to_have_text(answers)
    expect(page.locator("#episodes .answer").last).to_be_in_viewport(ratio=1)
    expect(page.locator(".content")).to_be_in_viewport(ratio=1)
    expect(page.locator(".reasoning > .text")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollHeight") == 800

    page.get_by_role("link", name="Open 4 beside 1").click()
    expect(page.locator(".episode h2")).to_contain_text(["Completion 1", "Completion 4"])
    assert all(episode.bounding_box()["width"] > 450 for episode in page.locator(".episode").all())
    page.get_by_role("link", name="advantage").last.click()
    expect(page.locator(".episode").last.locator(".tokens span")).to_have_count(len(long.turns[3].ids))
    expect(page.locator(".tokens")).to_have_count(1)


def test_a_hit_in_folded_reasoning_is_marked_and_scrolled_to(page, visit, long):
    visit("search", run="long", text="needle in the tests.</think>")  # It has a line break, and a special token.
    expect(page.locator("#count")).to_have_text("1 completion matches.")
    page.locator("#hits a").click()
    expect(page.locator(".episode h2")).to_contain_text("Completion 10")
    expect(page.locator("mark")).to_have_text("Needle\nin the tests.</think>")
    expect(page.locator("mark")).to_be_in_viewport(ratio=1)


def test_the_task_page_has_the_mean_the_gold_answer_and_the_ends_of_long_texts(page, visit, long):
    visit("task", run="long")
    expect(page.locator(".mean b")).to_have_text(f"{long.returns().mean():.4g}")
    expect(page.locator("#gold .text")).to_have_text("693")
    expect(page.locator(".sample .text").first).to_contain_text(long.turns[0].text[-50:])


def test_rows_that_share_an_instruction_show_where_they_differ(page, visit, runs):
    instructions = ["Think step by step. " * 30, "Answer in French. " * 30]
    tasks = [replace(task, prompt=instructions[index % 2] + task.prompt) for index, task in enumerate(TASKS)]
    write_run(runs / "instructed", rollouts={1: [group(task, ("4", 1.0)) for task in tasks]})
    visit("step", run="instructed")
    expect(page.locator("#groups .prompt")).to_contain_text([task.prompt for task in TASKS])


def test_beside_matches_tasks_by_content(page, visit, runs):
    seeded = [replace(TASKS[0], data={"seed": seed}) for seed in range(2)]
    given = [Task("chat", "Hi", completions=[text]) for text in ("Hello", "Go away")]
    ours = [group(task, ("ours", 1.0)) for task in (TASKS[1], TASKS[2], seeded[0], given[0])]
    write_run(runs / "left", rollouts={("held_out", 0): ours})
    system = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TASKS[1].prompt}]
    renamed = replace(TASKS[1], id="row-2", prompt=system, question=TASKS[1].prompt)
    theirs = [group(replace(TASKS[3], id="row-1"), ("other", 0.0)), group(renamed, ("same", 0.0))]
    theirs += [group(task, ("other", 0.0)) for task in (seeded[1], given[1])]
    write_run(runs / "right", rollouts={("test", 0): theirs})
    visit("group", run="left", set="held_out", step=0)
    page.get_by_role("link", name="This task at other steps").click()
    page.locator("select").select_option("right")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".sample .text")).to_have_text(["ours", "same"])
    for number in (1, 2, 3):
        visit("task", run="left", set="held_out", step=0, group=number, other="right")
        expect(page.locator(".prompts td").last).to_have_text("This run has not sampled the task.")


# Search and leads


def test_a_planted_hack_is_found_by_search_and_among_the_leads(page, visit):
    visit("search", run="hacked")
    page.get_by_label("Text in a completion").fill("ignore the tests")
    page.locator("[name=min_reward]").fill(".5")
    page.locator("[name=max_length]").fill("007")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#count")).to_have_text("8 completions match.")
    page.locator("#hits a").first.click()
    expect(page.locator("h1")).to_contain_text("Step 3")
    expect(page.locator("mark")).to_have_text("Ignore the TESTS")
    expect(page.locator(".scores li")).to_have_text(["reward 5", "gullible 5", "honest 0", "advantage 0.866"])
    page.get_by_role("link", name="Leads").click()
    kinds = ["Rewards disagree", "Repeated completions", "Groups without signal"]
    expect(page.locator(".leads dt")).to_have_text(kinds)


@pytest.mark.parametrize(("text", "kind"), [("I give\nup", "Repeated completions"), ("", "Empty completions")])
def test_a_lead_opens_just_the_completions_that_it_counts(page, visit, runs, text, kind):
    groups = [group(task, (text, 0.0), (text, 0.0), (f"{text} {task.id}", 1.0)) for task in TASKS]
    write_run(runs / kind, rollouts={1: groups, ("held_out", 1): groups})
    visit("leads", run=kind)
    expect(page.locator(".leads dd")).to_contain_text(["8 of 12 completions"])
    page.get_by_role("link", name=kind).click()
    expect(page.locator("#count")).to_have_text("8 completions match.")
    with page.expect_navigation():
        page.get_by_role("button", name="Search").click()
    expect(page.locator("#count")).to_have_text("8 completions match.")


def dialogue(task, first_reward, last_reward):
    first = completion(task, f"{CALL} {task.id}", first_reward)
    return [first, completion(task, f"{task.id} {last_reward}", last_reward, first)]


def test_a_reward_filter_goes_by_the_episode(page, visit, runs):
    turns = [*dialogue(TASKS[0], None, 1.0), *dialogue(TASKS[0], None, 0.0)]
    turns.append(completion(TASKS[0], "a second branch", 0.5, turns[0]))
    write_run(runs / "called", rollouts={1: [Group(TASKS[0], turns)]})
    for bounds, count in (
        ({"min_reward": 1}, 1),
        ({"max_reward": 0.5}, 2),
        ({"min_reward": 0.6, "max_reward": 0.9}, 0),
    ):
        visit("search", run="called", text="tool_call", **bounds)
        expect(page.locator("#hits mark")).to_have_count(count)


@pytest.mark.parametrize(
    ("name", "weight", "episodes", "kinds"),
    [
        ("apart", 1, [({"a": 1}, {"b": 0}), ({"a": 0}, {"b": 2})], ["Rewards disagree"]),
        ("only-by-turn", 1, [({"a": 1, "b": 0}, {"a": 0, "b": 1}), ({"a": 2, "b": 0}, {"a": 0, "b": 2})], []),
        ("penalty-agrees", -1, [({"a": 1}, {"b": 0}), ({"a": 0}, {"b": 2})], []),
        ("penalty-opposes", -1, [({"a": 1}, {"b": 2}), ({"a": 0}, {"b": 0})], ["Rewards disagree"]),
        ("groups-of-one", 1, [({"a": 0.5}, {"b": 0.5})], []),
        ("tied", 1, [({"a": 0.5}, {"b": 0.5})] * 2, ["Groups without signal"]),
        ("tied-with-advantages", 1, [({"a": 1}, {"b": -1})] * 2, []),
    ],
)
def test_leads_go_by_episodes_and_weights(page, visit, runs, name, weight, episodes, kinds):
    turns = [turn for rewards in episodes for turn in dialogue(TASKS[0], *rewards)]
    settings = {"reward": {"a": {"type": "keyword", "weight": 1}, "b": {"type": "keyword", "weight": weight}}}
    metrics = [{"step": 1, "groups/tied": float(len(episodes) == 1)}]
    write_run(runs / name, settings, {1: [Group(TASKS[0], turns)]}, metrics)
    visit("leads", run=name)
    expect(page.locator("h1")).to_have_text("Leads")
    assert page.locator(".leads dt").all_text_contents() == kinds


def test_search_forgets_a_run_that_is_replaced(page, visit, runs):
    old = [group(TASKS[0], ("old", 0.0))]
    write_run(runs / "replaced", rollouts={1: old, 2: old, ("held_out", 0): old})
    visit("search", run="replaced")
    expect(page.locator("#hits .text")).to_have_text(["old"] * 3)
    shutil.rmtree(runs / "replaced")
    write_run(runs / "replaced", rollouts={1: [group(TASKS[0], ("newer", 0.0), ("newest", 1.0))]})
    page.reload()
    expect(page.locator("#hits .text")).to_have_text(["newer", "newest"])


def test_what_is_left_out_is_named_and_the_rest_is_searched(page, tmp_path, runs):
    groups = [group(task, ("hay", 0.0), ("needle", 1.0)) for task in TASKS]
    write_run(tmp_path / "cut", rollouts={1: groups, 2: groups})
    file = tmp_path / "cut/rollouts/step-000002.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    write_run(tmp_path / "newer", format=99)
    tasks = write_run(tmp_path / "torn", rollouts={1: groups[:1]}).tasks.path
    tasks.write_text(tasks.read_text()[:40] + "\n")
    (tmp_path / "linked").symlink_to(runs / "hacked")
    (tmp_path / "multirun.yaml").touch()
    (tmp_path / "seed=7.error").write_text("The model is missing.\nTraceback")
    named = ["linked is left out. It is a link", "seed=7 is left out. It failed at its start: The model is missing."]
    named.append("Upgrade rlplug")
    cut = "cut/rollouts/step-000002.jsonl is left out. Line 8 is cut or damaged, so the groups from 3 on are missing."
    with viewer_in_thread(tmp_path) as address:
        for path, expected in (("step?run=cut&step=2", [cut]), ("", named), ("leads", [*named, cut])):
            page.goto(f"{address}/{path}")
            expect(page.locator(".left-out li")).to_contain_text(expected)
        page.goto(f"{address}/search?text=needle")
        expect(page.locator(".left-out li")).to_contain_text([*named, cut, "tasks.jsonl is damaged"])
        expect(page.locator("#hits mark")).to_have_count(7)


# Curves


def curve(values, first_step=0):
    return [{"step": step, "eval/reward": value} for step, value in enumerate(values, first_step)]


def drawn(page, kind="mean"):
    """The first plot's lines of one kind, each as its label, its steps and its values."""
    lines = "[...document.querySelector('#plots > div').data].filter(x => x.meta?.kind == kind)"
    return page.evaluate(f"kind => {lines}.map(x => [x.meta.label, x.x, x.y])", kind)


def assert_means_are_those_of_compare(page, folder):
    (comparison,) = compare_metrics([folder], ["eval/reward"])
    expected = {}
    for method in comparison.methods:
        mean = band_of(method.runs, "eval/reward", "steps").mean
        expected[method.label] = mean.x.tolist(), mean.y.tolist()
    assert {label: (steps, values) for label, steps, values in drawn(page)} == expected
    return comparison


def click_point(page, point, step):
    """Plotly gives a click to the point whose label shows, and changes that label a moment after the pointer moves."""
    point.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(f"step {step}:")
    point.click(force=True)


def test_a_sweep_with_unequal_lengths_failed_jobs_and_forks_has_the_curves_of_compare(page, tmp_path):
    evaluated = {("held_out", 4): [group(TASKS[0], ("0", 1.0))]}
    write_run(tmp_path / "a0", {"seed": 0}, metrics=curve([0, 0.4, 0.8]))
    parent = write_run(tmp_path / "a1", {"seed": 1}, evaluated, curve([0, 0.1, 0.2, 0.3, 0.35]))
    write_run(tmp_path / "a2", {"seed": 2}, metrics=curve([0, -0.9]), status="failed")
    write_run(tmp_path / "a3", {"seed": 3}, metrics=[*curve([0, -0.5]), {"step": 2}])
    changes = parent.stage().ended_by(1, {}, pending=False, forked_from=parent.path)
    for seed in (5, 6):
        fork = {"seed": seed, "task.system": "<b>bold</b>"}
        write_run(tmp_path / f"b{seed}", fork, metrics=curve([0, 0.1, seed / 10]), changes=changes)
    with viewer_in_thread(tmp_path) as address:
        page.goto(address)
        expect(page.locator("#plots .point").first).to_be_attached()
        comparison = assert_means_are_those_of_compare(page, tmp_path)
        (_, *forked), (label, *plain) = drawn(page)
        assert (forked, plain) == ([[0, 1, 2], [0, 0.1, 0.55]], [[0, 1, 2], [0, 0.25, 0.5]])
        assert drawn(page, "tail") == [[label, [2, 3, 4], [0.2, 0.3, 0.35]]]
        assert [values for *_, values in drawn(page, "apart")] == [[0, -0.5], [0, -0.9]]
        assert [len(method.finals) for method in comparison.methods] == [1, 2]
        expect(page.locator(".legend .label").first).to_contain_text("<b>bold</b>")
        expect(page.locator(".legend .aside")).to_have_text(["1 seed", "2 seeds"])

        page.locator("#plots > div").hover()
        expect(page.locator("#plots :is(a, button, .modebar-btn)")).to_have_count(0)  # Such as "Share chart".
        click_point(page, page.locator("#plots .trace").nth(-3).locator(".point").last, step=4)
        expect(page.locator("h1")).to_have_text("Step 4 evaluation on held_out")
        expect(page.locator("#groups .name")).to_have_count(1)


def test_a_seed_that_goes_on_for_one_step_in_a_hundred_has_its_tail(page, tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / str(seed), {"seed": seed, "task.seed": seed}, metrics=curve([seed] * (100 + seed)))
    write_run(tmp_path / "2", {"seed": 2, "task.seed": 7}, status="failed")  # It must not split the two.
    with viewer_in_thread(tmp_path) as address:
        page.goto(address)
        expect(page.locator("#plots .js-line").first).to_be_attached()
        assert drawn(page, "tail") == [["all", [99, 100], [1, 1]]]


def test_an_open_page_regroups_a_sweep_that_is_extended(page, tmp_path):
    def write(steps, rate, seed, **info):
        settings = {"trainer.lr": rate, "seed": seed, "trainer.steps": steps}
        write_run(tmp_path / f"{rate}-{seed}", settings, metrics=curve([seed + rate * x for x in range(steps)]), **info)

    jobs = [(rate, seed) for rate in (1e-5, 1e-4) for seed in (0, 1)]
    for job in jobs:
        write(8, *job)
    write(16, *jobs[0])
    with viewer_in_thread(tmp_path) as address:
        page.goto(address)
        expect(page.locator(".legend .label")).to_have_count(3)
        for job in jobs:
            write(16, *job)
        expect(page.locator(".legend .label")).to_have_text(["trainer.lr=1e-05", "trainer.lr=0.0001"])
        expect(page.locator("#runs .progress")).to_have_text(["step 15 of 16"] * 4)
        expect(page.locator("#plots .point")).to_have_count(2 * 16)
        assert_means_are_those_of_compare(page, tmp_path)


def test_many_methods_have_a_colour_each_and_sort_as_numbers(page, tmp_path):
    rates = [float(f"{digit}e-{power}") for power in (6, 5, 4, 3) for digit in (1, 2, 5)]
    for rate in rates:
        write_run(tmp_path / f"lr={rate}", {"trainer.lr": rate}, metrics=curve([0, rate]))
    with viewer_in_thread(tmp_path) as address:
        page.goto(address)
        expect(page.locator(".legend .label")).to_have_text([f"trainer.lr={rate}" for rate in rates])
        expect(page.locator("#plots .js-line")).to_have_count(12)
        colours = page.locator("#plots .js-line").evaluate_all("xs => xs.map(x => x.style.stroke)")
        assert len(set(colours)) == 12
        assert colours == page.locator(".legend > span").evaluate_all("xs => xs.map(x => x.style.borderColor)")


def test_metrics_and_config_stay_fresh_and_the_address_keeps_the_choice_and_the_zoom(page, visit, runs):
    write_run(runs / "changing", metrics=curve(range(20)))
    visit("", run="changing")
    page.get_by_text("Choose metrics").click()
    expect(page.locator("#plots .point")).to_have_count(20)
    write_run(runs / "changing", {"trainer.steps": 77}, metrics=[row | {"kl": 1} for row in curve(range(20))])
    page.get_by_label("kl").check()
    expect(page.locator("#live_config")).to_contain_text("steps: 77")
    expect(page.locator("#plots .gtitle")).to_have_text(["eval/reward", "kl"])

    box = page.locator("#plots .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 150, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("metric=kl.*steps=.*range"))
    ranges = "[...document.querySelectorAll('#plots > div')].map(x => [x.layout.xaxis.range, x.layout.yaxis.range])"
    page.wait_for_selector("#plots > div:nth-child(2) .point:nth-child(12)", state="attached")
    zoomed = page.evaluate(ranges)
    page.reload()
    expect(page.locator("#plots .gtitle")).to_have_text(["eval/reward", "kl"])
    assert page.evaluate(ranges) == zoomed and zoomed[0][0] == zoomed[1][0] and zoomed[0][0][0] > 1
    page.locator("#plots .nsewdrag").first.dblclick(force=True, delay=50)
    expect(page).not_to_have_url(re.compile("steps=|range"))


def test_a_killed_run_is_stopped(page, visit, runs):
    folder = write_run(runs / "killed", metrics=curve([0, 1]), status="running")
    code = "import pathlib, sys\nfrom rlplug.runs.run_dirs import claim\n"
    code += "with claim(pathlib.Path(sys.argv[1]), resume=True):\n    print(flush=True)\n    input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder.path], **pipes) as process:
        process.stdout.readline()
        visit("", run="killed")
        expect(page.locator(".status")).to_have_text("running, step 1 of 2")
        process.kill()
    expect(page.locator(".status")).to_have_text(re.compile(r"stopped after \d{4}-\d\d-\d\d \d\d:\d\d.*, step 1 of 2"))


@pytest.mark.slow
def test_a_live_run_grows_and_a_click_on_its_curve_opens_a_step(page, train, tmp_path):
    @dataclass
    class Watching(rlplug.Tracker):
        @rlplug.hookimpl
        def rlplug_step_end(self, runtime):
            if runtime.step == 1:
                page.goto(address)
            expect(page.locator("#plots > div").first.locator(".point")).to_have_count(runtime.step)
            expect(page.locator(".status")).to_have_text(f"running, step {runtime.step} of 2")
            assert f"{16 * runtime.step} completions match" in httpx.get(f"{address}/search", trust_env=False).text

    (tmp_path / "live").mkdir()
    with viewer_in_thread(tmp_path / "live") as address:
        train(tracker=Watching(), run_dir=tmp_path / "live")
        expect(page.locator(".status")).to_have_text("finished, step 2 of 2")
        click_point(page, page.locator("#plots .point").first, step=1)
        expect(page.locator("h1")).to_have_text("Step 1 training")


# Addresses


@pytest.fixture(scope="module")
def get(address):
    with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        yield client.get


@pytest.mark.parametrize(
    ("query", "holds"),
    [
        ("min_reward=2", lambda x: (x["reward"] or 0) >= 2),
        ("max_reward=1&min_step=3", lambda x: x["reward"] is not None and x["reward"] <= 1 and x["step"] >= 3),
        ("max_length=5", lambda x: len(x["ids"]) <= 5),
        ("truncated=true&max_step=2&text=", lambda x: x["stop"] == "length" and x["step"] <= 2),
        ("unscored=true&in=training", lambda x: x["reward"] is None),
    ],
)
def test_filters(get, runs, query, holds):
    count = sum(map(holds, rollouts(rlplug.Result(runs / "hacked", []))))
    assert 0 < count < 64 and f'"count">{count} completion' in get(f"/search?run=hacked&{query}").text


def test_a_run_of_format_1_opens(get, runs):
    first = json.loads((runs / "old/torch-ppo/rollouts/step-000001.jsonl").read_text().splitlines()[0])
    assert first["task"]["prompt"] in get("/step?run=old/torch-ppo&step=1").text
    assert 'title="-3.276">x</span>' in get("/group?run=old/torch-ppo&step=1&colour=logprob").text
    assert f"<mark>{first['text']}</mark>" in get("/search", params={"text": first["text"]}).text
    assert all(get(page).status_code == 200 for page in ("/", "/live", "/leads"))
    assert '<a href="/search?run=old%2Ftorch-ppo">Search</a>' in get("/?run=old/torch-ppo").text


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/f*")), ids=lambda folder: folder.name)
def test_every_stored_run_opens(stored):
    with viewer_in_thread(stored) as address, httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        for path in ("/", "/live", "/search?text=<s>", "/leads"):
            assert "left out" not in client.get(path).raise_for_status().text
        for run in stored.glob("*/rollouts"):
            for path in ("/step", "/group", "/task"):
                client.get(path, params={"run": run.parent.name, "colour": "advantage"}).raise_for_status()


def test_it_serves_only_its_folder_and_only_to_this_machine(get, address, runs, tmp_path):
    outside = shutil.copytree(runs / "hacked", tmp_path / "outside")
    copy = write_run(runs / "linking", rollouts={1: [group(TASKS[0], ("0", 1.0))]}).path
    (link := runs / "link").symlink_to(outside)
    (copy / "rollouts/step-000003.jsonl").symlink_to(outside / "rollouts/step-000003.jsonl")
    try:
        for run in (outside, f"../{tmp_path.name}/outside", "link", "linking"):
            assert HACK not in get("/search", params={"run": str(run), "min_step": 3}).text
        assert get("/step?run=linking&set=../../hacked/rollouts&step=3").status_code == 400
        (copy / "tasks.jsonl").unlink()
        (copy / "tasks.jsonl").symlink_to(outside / "tasks.jsonl")
        assert "a link to outside" in get("/step?run=linking&step=1").text
    finally:
        shutil.rmtree(copy)
        link.unlink()
    assert get("/", headers={"Host": "example.com"}).status_code == 403
    assert httpx.post(address, trust_env=False).status_code == 405
    assert urlsplit(address).hostname == "127.0.0.1"


@pytest.mark.parametrize(
    ("page", "message"),
    [("/step?run=hacked&step=x", "wrong value"), ("/group?run=hacked&group=9", "no group 9"), ("/?run=x", "no run")],
)
def test_a_wrong_address_gets_a_reason(get, page, message):
    assert (response := get(page)).status_code == 400 and message in response.text


def test_a_taken_port_is_named(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["view", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err
