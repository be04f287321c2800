"""From run folders to a verdict."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from scipy import stats

import rlplug
from rlplug import RlplugError
from rlplug.cli import main
from rlplug.comparison.inference import differences

HOSTILE = '<script>alert(1)</script><img src=x onerror="y"> $\\frac{$ [red] \x1b[2J {{ 7*7 }}'


def claims(rng, methods, seeds, shift=0.0, spreads=None, draw=None):
    """Whether each method after the first is found to differ from it, in one simulated sweep."""
    noise = (draw or rng.normal)(size=(methods, seeds)) * np.reshape(spreads or [1] * methods, (-1, 1))
    baseline, *others = (dict(enumerate(row + shift * (place == 1))) for place, row in enumerate(noise))
    return [each.verdict for each in differences(baseline, others)]


@pytest.mark.parametrize(
    ("methods", "seeds", "kind"),
    [(2, 3, "normal"), (2, 5, "normal"), (5, 5, "normal"), (3, 5, "unequal"), (3, 3, "coarse")],
)
def test_with_no_true_difference_it_seldom_claims_one(methods, seeds, kind):
    rng = np.random.default_rng(0)
    options = {"unequal": {"spreads": [3, 1, 0.1]}, "coarse": {"draw": lambda size: rng.binomial(8, 0.5, size) / 8}}
    rate = np.mean([set(claims(rng, methods, seeds, **options.get(kind, {}))) != {"unclear"} for _ in range(1000)])
    print(f"false claims: {rate:.3f}")
    assert rate <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 1000)


@pytest.mark.parametrize(("methods", "seeds"), [(2, 5), (3, 5), (5, 6)])
def test_it_finds_three_standard_deviations(methods, seeds):
    """The seeds are independent between methods, so pairing gains nothing here."""
    rng = np.random.default_rng(0)
    power = np.mean([claims(rng, methods, seeds, shift=3)[0] == "higher" for _ in range(1000)])
    print(f"power: {power:.3f}")
    assert power >= 0.8


def test_it_pairs_final_results_by_seed(record, tmp_path):
    finals = {"grpo": [0.1, 0.5, 0.9, 0.3], "dapo": [0.21, 0.6, 0.99, 0.4], "gspo": [0.12, 0.4, 0.9, 0.35]}
    for method, values in finals.items():
        for seed, value in enumerate(values):
            peak = 9 if method == "gspo" else 0
            record(f"{method}{3 - seed}", [0, peak, value], algorithm=method, seed=seed, task={"seed": seed})
    summary = rlplug.compare(tmp_path / "runs", tmp_path / "runs/grpo0")
    grpo, dapo, gspo = summary["methods"]
    assert [m["label"] for m in summary["methods"]] == ["algorithm=grpo", "algorithm=dapo", "algorithm=gspo"]
    assert grpo["interval"] == pytest.approx(stats.ttest_1samp(finals["grpo"], 0).confidence_interval())
    assert (grpo["mean"], grpo["tokens"], grpo["seconds"], len(grpo["runs"])) == pytest.approx((0.45, 300, 90, 4))
    paired = {name: stats.ttest_rel(finals[name], finals["grpo"]) for name in ("dapo", "gspo")}
    assert dapo["difference"]["interval"] == pytest.approx(paired["dapo"].confidence_interval())
    assert dapo["difference"]["p"] == pytest.approx(2 * paired["dapo"].pvalue)
    assert gspo["difference"]["p"] == pytest.approx(paired["gspo"].pvalue)
    assert (dapo["difference"]["verdict"], gspo["difference"]["verdict"]) == ("higher", "unclear")
    assert rlplug.compare(tmp_path, baseline="dapo")["methods"][1]["difference"]["verdict"] == "lower"


def test_it_groups_by_what_differs_and_names_what_the_labels_hide(record, tmp_path):
    record("a", [1], "loss=sapo", "trainer.lr=1e-6", "trainer.max_tokens=9")
    record("b", [2], "loss=sapo", "trainer.lr=1e-6", "seed=1", "tracker=wandb")
    record("again", [4], "loss=sapo", "trainer.lr=1e-6", "seed=1")
    record("c", [3], "loss=cispo", "trainer.lr=1e-5", "eval.samples=2")
    summary = rlplug.compare(tmp_path, baseline="loss=sapo")
    assert [(m["label"], m["finals"]) for m in summary["methods"]] == [
        ("loss=sapo", {"0": 1, "1": 3}),
        ("loss=cispo", {"0": 3}),
    ]
    assert "too few seeds to tell" in summary["verdicts"][0]
    notes = " ".join(summary["notes"])
    assert all(part in notes for part in ("trainer.lr", "repeats a seed"))


def test_runs_without_common_seeds_get_welchs_test():
    baseline, other = {0: 1.0, 1: 2.0, 2: 1.5}, {3: 5.0, 4: 7.0, 5: 6.5}
    (found,) = differences(baseline, [other])
    assert not found.paired
    assert found.p == pytest.approx(stats.ttest_ind([*other.values()], [*baseline.values()], equal_var=False).pvalue)


def test_results_without_a_spread_get_an_exact_test():
    zeros, ones = dict.fromkeys(range(5), 0.0), dict.fromkeys(range(5), 1.0)
    assert [each.p for each in differences(zeros, [ones, zeros])] == pytest.approx([2 * 2 / 252, 1])


def test_it_says_when_seeds_are_left_unpaired(record, tmp_path):
    for rate, finals in {"1e-5": [0.2, 0.21, 0.22, 0.9], "2e-5": [0.3, 0.32, 0.31]}.items():
        for seed, final in enumerate(finals):
            record(f"{rate}-{seed}", [final], f"trainer.lr={rate}", seed=seed)
    assert "shares 3 of 4 seeds" in rlplug.compare(tmp_path, baseline="trainer.lr=1e-5")["notes"][0]


def test_it_lists_the_runs_that_it_leaves_out(record, tmp_path, capsys):
    for status in ("finished", "failed", "running", "interrupted"):
        record(status, [1 if status == "finished" else 9], status=status)
    record("unevaluated", [])
    (record("torn", [9]) / "run.json").write_text("{")
    (record("foreign", [9]) / "run.json").write_text("[]")
    with (record("stale", [9]) / "metrics.jsonl").open("a") as file:
        print('{"step": 1}', file=file)
    (tmp_path / "runs/multirun.yaml").touch()
    (tmp_path / "runs/seed=7.error").write_text("The model is missing.\nmore")
    assert main(["compare", str(tmp_path / "runs"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [method["mean"] for method in summary["methods"]] == [1]
    assert {path.rpartition("/")[2]: why[:10] for path, why in summary["left_out"].items()} == {
        "failed": "failed",
        "running": "stopped af",
        "interrupted": "interrupte",
        "unevaluated": "has no eva",
        "torn": "unreadable",
        "foreign": "unreadable",
        "stale": "has no eva",
        "seed=7": "failed: Th",
    }


def test_mistakes(record, tmp_path):
    with pytest.raises(RlplugError, match="holds no runs"):
        rlplug.compare(tmp_path)
    record("a", [1], status="failed")
    with pytest.raises(RlplugError, match=r"No run has finished(.|\n)*a: failed"):
        rlplug.compare(tmp_path)
    record("b", [1], "algorithm=dapo"), record("c", [1])
    with pytest.raises(RlplugError, match="Did you mean eval/reward"):
        rlplug.compare(tmp_path, metric="eval/rewrd")
    with pytest.raises(RlplugError, match="Choose from: algorithm=dapo; algorithm=grpo"):
        rlplug.compare(tmp_path, baseline="ppo")


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_in_the_page_and_the_terminal(train, tmp_path, capsys):
    first = train("trainer.eval_every=2", run_dir=tmp_path / "runs/plain").run_dir
    second = shutil.copytree(first, tmp_path / "runs/hostile")
    config = yaml.safe_load((second / "config.yaml").read_text())
    config["task"]["system"] = HOSTILE
    (second / "config.yaml").write_text(yaml.safe_dump(config))
    file = second / "eval/held_out/step-000002.jsonl"
    file.write_text(json.dumps(json.loads(file.read_text().splitlines()[0]) | {"text": f"said {HOSTILE}"}) + "\n")

    assert main(["compare", str(tmp_path / "runs")]) == 0
    shown, page = capsys.readouterr().out, Page(tmp_path / "runs/comparison.html")
    assert "\x1b" not in shown and r"[red] \x1b[2J" in shown and "too few seeds" in shown
    assert f"task.system={HOSTILE}" in page.text and f"said {HOSTILE}" in page.text
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert [attributes["src"][:26] for _, attributes in page.tags if "src" in attributes] == [
        "data:image/png;base64,iVBO"
    ]


def edit(folder, change):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    change(config)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def seeds_by_label(summary):
    return {method["label"]: list(method["finals"]) for method in summary["methods"]}


def test_an_option_that_an_older_run_lacks_is_no_difference(record, tmp_path):
    def older(config):
        del config["trainer"]["overlap"], config["loss"]["mismatch"], config["reward"]["exact"]["ignore_case"]
        del config["backend"]["rounding"]

    edit(record("old", [1]), older)
    record("new", [1], "seed=1")
    summary = rlplug.compare(tmp_path)
    assert seeds_by_label(summary) == {"all": ["0", "1"]}
    (note,) = (note for note in summary["notes"] if "older than" in note)
    assert "backend.rounding=unbiased" in note

    record("set", [1], "seed=2", "reward.exact.ignore_case=true")
    record("entry", [1], "seed=3", "task.chat_template_kwargs.a=1")
    assert sorted(seeds_by_label(rlplug.compare(tmp_path)).values()) == [["0", "1"], ["2"], ["3"]]


def test_an_older_run_joins_those_with_its_plugins_stored_default(record, tmp_path, monkeypatch):
    monkeypatch.setattr(type(rlplug.configure().loss), "stored_defaults", {"clip_high": 0.5})
    edit(record("old", [1]), lambda config: config["loss"].pop("clip_high"))
    record("new", [1], "seed=1")
    record("like old", [1], "seed=2", "loss.clip_high=0.5")
    assert seeds_by_label(rlplug.compare(tmp_path)) == {"loss.clip_high=0.5": ["0", "2"], "loss.clip_high=0.2": ["1"]}


def test_one_file_under_several_spellings_is_one_method(record, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tiny", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("tiny")
    for seed, name in enumerate(["tiny", "./other/../tiny/", "link", "other"]):
        record(f"{seed}", [1], f"model.name={name}", seed=seed)
    older = record("format-1", [1], seed=4)
    edit(older, lambda config: config.update(run_dir="runs/format-1", model=config["model"] | {"name": "tiny"}))
    assert seeds_by_label(rlplug.compare("runs")) == {"model.name=other": ["3"], "model.name=tiny": list("0124")}
    monkeypatch.chdir("runs")
    summary = rlplug.compare(".", baseline="model.name=../tiny")
    assert list(seeds_by_label(summary).values()) == [list("0124"), ["3"]]


def test_files_go_by_their_recorded_content(record, tmp_path):
    for seed, (place, digest) in enumerate([("/here/tiny", "a"), ("/there/tiny", "a"), ("/here/tiny", "b")]):
        file = record(f"{seed}", [1], f"model.name={place}", seed=seed) / "run.json"
        sources = {"model.name": {"location": place, "hashes": {"model.safetensors": digest}}}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"sources": sources}))
    summary = rlplug.compare(tmp_path)
    assert sorted(seeds_by_label(summary).values()) == [["0", "1"], ["2"]]
    assert any(note.startswith("model.name (/here/tiny) changed between runs") for note in summary["notes"])
