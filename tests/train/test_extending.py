"""The examples of docs/extending.md, as the page prints them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.train.conftest import flags_of, interrupt_after, records

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()


def test_the_examples_train_and_resume_and_their_run_loads_without_them(train, monkeypatch):
    parts = Path("parts").absolute()
    parts.mkdir()
    for code, name in re.findall(r"```python\n(# parts/(count|inverse_sqrt|sums)\.py\n.*?)```", PAGE, re.DOTALL):
        (parts / f"{name}.py").write_text(code)
    job = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    flags = flags_of(**job | {"register_path": str(parts)})
    train("unbroken", *flags)
    steps = records(Path("unbroken"))
    losses = [record["loss"] for record in steps.values()]
    assert Path("steps.txt").read_text().splitlines() == [f"{n} {min(losses[:n])}" for n in range(1, 11)]
    assert [steps[n]["lr"] for n in (1, 4, 9)] == pytest.approx([0.0025, 0.01, 0.01 / 1.5])

    flags = [*flags, "--options", "callbacks.Count.path=again.txt", "--resume_training"]
    with monkeypatch.context() as patch:
        interrupt_after(patch, [6])
        train("broken", *flags, status=143)
    train("broken", *flags)
    assert Path("again.txt").read_text() == Path("steps.txt").read_text()

    (parts / "trap.py").write_text("open('imported', 'w').close()")
    scoring = subprocess.run([sys.executable, "-m", "dragon_ms", "eval", "broken"], capture_output=True, text=True)
    assert scoring.returncode == 2 and "'Sums'" in scoring.stderr and "register_path" in scoring.stderr
    inspect = [sys.executable, "-m", "dragon_ms", "inspect", "broken"]
    subprocess.run(inspect, check=True, capture_output=True)
    assert not Path("imported").exists()
    subprocess.run([*inspect, "--register_path", "parts"], check=True, capture_output=True)
    assert Path("imported").exists()
