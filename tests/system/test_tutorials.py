"""The tutorials, word for word and on real models, from wheels outside the checkout. test_manual.py runs them small."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import httpx
import pytest
from helpers import ROOT, pip_install, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A copy of the project, and an environment with its wheel. Other packages are borrowed by path."""
    folder = tmp_path_factory.mktemp("installed")
    clone = shutil.copytree(
        ROOT, folder / "clone", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.safetensors")
    )
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, clone)
    venv.create(folder / "env", symlinks=True, with_pip=True)
    (borrowed := folder / "borrowed").mkdir()
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if "rlplug" not in entry.name:
            (borrowed / entry.name).symlink_to(entry.path)
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    pip_install(next(folder.glob("*.whl")), python=folder / "env/bin/python")
    return clone, os.environ | {"PATH": f"{folder}/env/bin:{os.environ['PATH']}"}


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda page: page.stem)
def test_it_can_be_followed(page, installed, tmp_path):
    clone, environment = installed
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        where = {"cwd": clone if code.startswith("pip install") else tmp_path, "env": environment}
        if named := re.match(r"# (\w+\.\w+)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif code.startswith("rlplug view"):
            with subprocess.Popen(code.split(), stdout=subprocess.PIPE, text=True, **where) as viewer:
                try:
                    group = httpx.get(f"{viewer.stdout.readline().strip()}group?step=1", trust_env=False)
                finally:
                    viewer.terminate()
            assert "What the model saw" in group.text
        elif language != "text":
            subprocess.run(["python" if language == "python" else "bash", "-c", code], check=True, **where)
