"""Each package under plugins/ installs with pip beside rlplug alone."""

import shutil
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from helpers import ROOT

from rlplug.registry import registry

PACKAGES = sorted(file.parent.name for file in ROOT.glob("plugins/*/pyproject.toml"))


def run(*arguments, **options):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0 and "failed to load" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.parametrize("package", PACKAGES)
def test_it_installs_alone_and_is_listed_whole(package, tmp_path):
    # The new environment borrows this one's packages, except the plugins.
    venv.create(tmp_path / "env", symlinks=True)
    site, python = next(tmp_path.glob("env/lib/*/site-packages")), tmp_path / "env/bin/python"
    plugins = [name.replace("-", "_") for name in PACKAGES]
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name != "__pycache__" and not any(name in entry.name for name in plugins):
            (site / entry.name).symlink_to(entry)
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    source = shutil.copytree(ROOT / "plugins" / package, tmp_path / "source", ignore=leftovers)
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", source)
    shutil.rmtree(source)

    listing = run(python, "-m", "rlplug", "list", cwd=tmp_path)
    offered = [name for kind in registry().entries.values() for name, entry in kind.items() if entry.package == package]
    assert offered and all(f"  {name} ({package})" in listing for name in offered)
    assert [name for name in PACKAGES if f"({name})" in listing] == [package]


@pytest.mark.parametrize("package", PACKAGES)
def test_it_ships_all_its_modules_and_has_a_readme_of_one_screen(package):
    folder = ROOT / "plugins" / package
    listed = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(folder).parts) for file in folder.glob("rlplug_*/**/__init__.py")}
    assert "find" in listed or set(listed) == found
    assert len((folder / "README.md").read_text().splitlines()) <= 50
