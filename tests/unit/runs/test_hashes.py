"""What counts as a change of a run's files and code."""

import runpy

from rlplug.runs.hashes import hash_definition, hash_location


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_file_brings_the_local_modules_that_it_imports(tmp_path):
    files = {
        "top/__init__.py": "",
        "top/rewards.py": "import os, beside\nfrom .utils import code\ndef f():\n    from top.late import x",
        "top/beside.py": "import rewards",
        "top/late.py": "not Python (",
        "top/utils/__init__.py": "",
        "top/utils/code.py": "from ..shared import x",
        "top/shared.py": "",
    }
    write(tmp_path, files | {"top/unused.py": ""})
    before = hash_location(tmp_path / "top/rewards.py")
    assert {f"top/{name}" for name in before} == files.keys() - {"top/__init__.py"}
    write(tmp_path, {"top/shared.py": "x = 2", "top/unused.py": "x = 2"})
    after = hash_location(tmp_path / "top/rewards.py")
    assert [name for name in before if before[name] != after[name]] == ["shared.py"]


def test_a_models_folder_counts_only_what_loading_reads(tmp_path):
    read = ["config.json", "generation_config.json", "model-1-of-2.safetensors", "tokenizer.json", "merges.txt"]
    read += ["chat_template.jinja", "special_tokens_map.json", "vocab.json", "modeling.py"]
    write(tmp_path, dict.fromkeys([*read, "README.md", "results.json", "._model.safetensors", "runs/config.json"], ""))
    assert sorted(hash_location(tmp_path)) == sorted(read)


def test_a_definition_goes_by_its_own_text_and_not_by_its_script(tmp_path):
    def hashes(name, factor, steps):
        code = f"def f(x):\n    return {factor} * x\ncall = dict(reward=lambda x: {factor} * x, steps={steps})\n"
        (tmp_path / name).write_text(code)
        defined = runpy.run_path(str(tmp_path / name))
        return hash_definition(defined["f"]), hash_definition(defined["call"]["reward"])

    first, longer, edited = hashes("a.py", 2, 10), hashes("b.py", 2, 99), hashes("c.py", 3, 10)
    assert first == longer and None not in first and not set(first) & set(edited)
    same, again, other = (hash_definition(eval(f"lambda x: x + {n}")) for n in (1, 1, 2))  # These have no source.
    assert same == again != other
