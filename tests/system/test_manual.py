"""Runs the commands and code of the README and the manual, on a tiny model and for a step or two.

Outside the README, `make test` only checks the config of a training run whose folder no later command reads.
`make test-slow` trains those too.
"""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from types import ModuleType
from unittest.mock import patch

import pytest
import stand_in_hub
import tiny
import vision_families
import yaml
from helpers import ROOT, quick_if
from test_tool_training import family_model

import rlplug
from rlplug.api.run import run
from rlplug.backends.hf.hub import DEFAULT_MODEL
from rlplug.cli import hydra_app, main, prove
from rlplug.config.compose import rebuild
from rlplug.doctor import report
from rlplug.testing import assert_conforms

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("plugins/*/README.md")),
]
SMALL = "trainer.steps=1", "trainer.prompts_per_step=4", "generator.max_new_tokens=3", "eval.limit=2"
SERVING = ROOT / "experiments/hand_over/measure.py"
"""It serves a real export under vLLM, mlx-lm and llama.cpp."""
GPU_ONLY = {"--gpu-memory-utilization"}
NAMES = [str(page.relative_to(ROOT)) for page in PAGES]
CASES = [(name, False) for name in NAMES if name != "README.md"]
CASES += [quick_if(name == "README.md", name, True) for name in NAMES]


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """A folder in which the hub's names, and the files that the pages take for granted, are there and tiny."""
    folder = tmp_path_factory.mktemp("user")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"):
        tiny.save_model(folder / name, max_position_embeddings=2048)
    (folder / "Qwen").mkdir()
    family_model(folder / "Qwen/Qwen3-0.6B", "qwen3")
    (calls,) = blocks(ROOT / "docs/conversations.md", "json")
    (folder / "calls.jsonl").write_text(json.dumps(json.loads(calls)))
    (folder / "openai/gsm8k").mkdir(parents=True)
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    card = yaml.safe_dump({"configs": [{"config_name": "main", "data_files": splits}]})
    (folder / "openai/gsm8k/README.md").write_text(f"---\n{card}---\n")
    for split in splits:
        rows = (f'{{"question": "{split["split"]} {n}?", "answer": "#### {n}"}}\n' for n in range(6))
        (folder / "openai/gsm8k" / split["path"]).write_text("".join(rows))
    (folder / "rows.csv").write_text("question,answer\n" + "".join(f"what is {n} + 1?,{n + 1}\n" for n in range(9)))
    problems = ({"question": f"print {n}", "tests": [{"input": "", "output": f"{n}"}]} for n in range(9))
    (folder / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    said = {"query": "q", "answer": "a"}
    conversations = [said | {"query": f"q{n}", "interactions": [said, said]} for n in range(9)]
    for name in ("rows.jsonl", "long.jsonl"):
        (folder / name).write_text("\n".join(map(json.dumps, conversations)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        rlplug.train(*SMALL, "model.lora.rank=2", run_dir="runs/first")
    return folder


def add_vision_belongings(folder):
    vision_families.build("idefics3", folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    vision_families.build("qwen3_vl", folder / "Qwen/Qwen3-VL-4B-Instruct")
    (row,) = blocks(ROOT / "docs/images.md", "json")
    (folder / "pictures.jsonl").write_text(row)
    (folder / "pictures").mkdir()
    (folder / "pictures/1.png").write_bytes(vision_families.picture(0).read())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_python(code, monkeypatch):
    """What it defines must also pass the conformance kit."""
    monkeypatch.setitem(sys.modules, "manual", module := ModuleType("manual"))
    exec(code, vars(module))
    for value in list(vars(module).values()):
        if isinstance(value, type) and issubclass(value, rlplug.Component) and value.__module__ == "manual":
            assert_conforms(value)


def run_briefly(root, jobs):
    for job in jobs:
        job.model.name, job.trainer.steps, job.eval.limit = DEFAULT_MODEL, 1, 1
        job.generator.max_new_tokens, job.trainer.prompts_per_step = 3, 4
        run(job)


def run_in_this_process(job, **_):
    run(rebuild(job))


def run_line(words, trains_all, last_steps):
    """A run that resumes or forks must go further than before, so it ends at the next of `last_steps`."""
    while re.fullmatch(r"[A-Z_]+=.*", words[0]):
        words = words[1:]
    match words:
        case ["make", target, *_]:
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", *places]:
            assert all((ROOT / place).is_dir() or metadata.version(place) for place in places)
        case ["echo" | "sudo", *_, "/etc/apparmor.d/bwrap"]:  # They change the system, and only on Ubuntu.
            assert words[-1] in (ROOT / "plugins/rlplug-sandbox/rlplug_sandbox/isolation.py").read_text()
        case ["pytest", *_, place]:
            assert (ROOT / place).exists()
        case ["vllm", "serve", *_]:
            # `make test-vllm` or the experiment starts a server with these flags.
            started = (ROOT / "plugins/rlplug-vllm/tests/test_vllm_server.py").read_text() + SERVING.read_text()
            assert {word for word in words if word.startswith("--") and word not in started} <= GPU_ONLY
        case ["torchrun", *_]:  # test_distributed.py starts processes, and `make test-vllm` samples from a server.
            assert main([*words[words.index("rlplug") + 1 :], "--cfg", "job"]) == 0
        case ["rlplug", "train", *options] if re.search("vllm|_gpu", " ".join(options)):
            assert main(["train", *options, "--cfg", "job"]) == 0
        case ["rlplug", "train", *options] if not trains_all and not re.search("run_dir=|--info", " ".join(options)):
            assert main(["train", *options, "--cfg", "job"]) == 0
        case ["rlplug", "train", *options]:
            options = [re.sub(r"step-\d+", "step-000001", option) for option in options]
            goes_on = any(option.startswith(("resume=true", "fork=")) for option in options)
            smaller = [*SMALL, f"trainer.steps={next(last_steps)}"] if goes_on else [*SMALL]
            if not trains_all:
                smaller += ["tracker=none"]
            if "experiment=memory" in options:
                smaller += ["generator.warm_start.steps=1", "generator.max_new_tokens=6"]
            # Forks find their parents by the folder `seed=0`, which only a swept seed names.
            one_seed = "seed=choice(0)" if "run_dir=runs/parents" in options else "seed=0"
            options = [option.replace("seed=0,1,2", one_seed) for option in options]
            # test_sweeps.py gives a sweep's jobs their own processes.
            with patch.object(hydra_app, "run_job", run_in_this_process):
                assert main(["train", *options, *smaller]) == 0
        case ["rlplug", "eval", *options]:
            assert main(["eval", *options, "eval.limit=2", "generator.max_new_tokens=3"]) == 0
        case ["rlplug", "doctor", *options]:  # test_doctor.py runs the checks on tiny models.
            with patch.object(report, "CHECKS", {}):
                assert main(["doctor", *options]) == 0
        case ["rlplug", "prove", *options]:  # test_proving_ground.py trains its model, and runs the jobs.
            with patch.object(prove, "run_jobs", run_briefly):
                assert main(["prove", *options, "--seeds", "1"]) == 0
        case ["rlplug", "view", *options]:  # test_viewer.py drives it.
            with patch("aiohttp.web.run_app", lambda app, sock, **_: sock.close()):
                assert main(["view", *options]) == 0
        case ["rlplug", "export", *options] if "--push" in options:
            with stand_in_hub.serving():
                assert main(["export", *options]) == 0
        case ["mlx_lm.server" | "llama-server", *options] | ["python", "llama.cpp/convert_hf_to_gguf.py", *options]:
            assert all(option in SERVING.read_text() for option in options if option.startswith("--"))
        case ["python", script, *_]:
            arguments = ["-m", "py_compile", ROOT / script] if "/" in script else [script]
            subprocess.run([sys.executable, *arguments], check=True)
        case ["rlplug", *arguments]:
            assert main(arguments) == 0
        case _:
            pytest.fail(f"No test runs: {shlex.join(words)}")


@pytest.mark.parametrize(("name", "trains_all"), CASES)
def test_its_commands_and_code_run(name, trains_all, belongings, tmp_path, monkeypatch, without_torch):
    page = ROOT / name
    monkeypatch.setenv("PYTHONPATH", without_torch()["PYTHONPATH"])
    monkeypatch.chdir(folder := shutil.copytree(belongings, tmp_path / "user"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for code in (code for each in PAGES for language in ("python", "yaml") for code in blocks(each, language)):
        if named := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            (folder / named[1]).write_text(code)
    if "experiment=vision" in page.read_text():
        add_vision_belongings(folder)
    last_steps = itertools.count(2)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            run_python(code, monkeypatch)
        elif language == "yaml" and isinstance(yaml.safe_load(code), dict):
            (folder / "preset.yaml").write_text(code)
            rlplug.configure("experiment=preset.yaml")
        elif language == "sh" and not code.startswith("rlplug new"):  # test_workflow.py and test_proving_ground.py do.
            for line in code.replace("\\\n", "").splitlines():
                run_line(shlex.split(line, comments=True), trains_all, last_steps)


@pytest.mark.parametrize("name", NAMES)
def test_its_links_lead_somewhere(name):
    page = ROOT / name
    for target, _, anchor in (x.partition("#") for x in re.findall(r"\]\((?!https://)(.*?)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
