"""The README's commands run as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dragon_ms.config.loader.yaml_file import read_yaml, to_yaml

REPOSITORY = Path(__file__).parents[1]
# The environment of these tests stands in for the set-up, and `make test` runs one small file in place of this one.
SHELL = """\
set -ex
make() { command make --old-file=setup --old-file=test-setup "$@"; }
export PYTEST_ADDOPTS=tests/cli/test_launchers.py
"""


def blocks(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / "README.md").read_text(), re.M | re.S)
    assert found
    return "".join(found)


@pytest.mark.slow
@pytest.mark.skipif(not Path(sys.prefix, "bin/activate").exists(), reason="the README works in a virtual environment")
def test_the_readmes_commands_run(tmp_path):
    for name in ("Makefile", "pyproject.toml", "run_dragon.py", "docs", "scripts", "tests"):
        (tmp_path / name).symlink_to(REPOSITORY / name)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    job = shutil.copytree(REPOSITORY / "configs", tmp_path / "configs") / "cpu/python_docs.yaml"
    values = read_yaml(job).values
    values["runner_config"]["max_steps"] = 2
    job.write_text(to_yaml(values))
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "ARGS")}
    for command in (["bash", "-c", SHELL + blocks("sh")], [sys.executable, "-c", blocks("python")]):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert (tmp_path / "output/export/model.safetensors").is_file()
