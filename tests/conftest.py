"""What every test may rely on: no network, no user's cache, and a way to run the `dragon` command."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from dragon_ms.cli.main import main

SHARED_DATA = Path(os.environ.get("DRAGON_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
# Workers take whole files in this order. The longest go first, so that the workers end together. The second sets no
# time limits, because the first leaves it little of the machine.
LONGEST_FILES = (
    "virtual/test_pretraining.py",
    "native/test_other_builds.py",
    "parallel/test_parity.py",
    "virtual/",
    "parallel/test_msrun.py",
    "parallel/test_plan.py",
    "ops/ascend/",
    "baseline/",
    "test_readme.py",
    "model/",
    "train/",
    "low_bit/",
    "ops/",
)
# No installation would make these run: "this machine has an NPU".
UNAVOIDABLE_SKIP = re.compile(r"Skipped: this (machine|MindSpore) has ")

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="a test that lacks a tool fails")


def pytest_collection_modifyitems(items):
    def place(item):
        name = item.nodeid.removeprefix("tests/")
        return next((index for index, start in enumerate(LONGEST_FILES) if name.startswith(start)), len(LONGEST_FILES))

    items.sort(key=place)


def with_tools_required(report, config):
    if config.getoption("--require-tools") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not UNAVOIDABLE_SKIP.match(reason):
            report.outcome, report.longrepr = "failed", f"--require-tools forbids this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return with_tools_required((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return with_tools_required((yield), item.config)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, pytestconfig):
    cache = tmp_path_factory.mktemp("cache")
    if hasattr(pytestconfig, "cache"):  # these libraries are slow to build, so workers and runs share them
        for name in "cpu_cluster", "virtual":
            (cache / name).symlink_to(pytestconfig.cache.mkdir(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAGON_CACHE_DIR", str(cache))
        patch.setenv("LOG_MF_PATH", str(tmp_path_factory.mktemp("mindformers_log")))
        yield


@pytest.fixture
def dragon(capsys):
    """Runs `dragon WORDS...` in this process."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def shared_data():
    """Finds a public file in DRAGON_TEST_DATA, outside the repository, and skips the test where it is absent."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"this machine has no {SHARED_DATA / name}")
        return SHARED_DATA / name

    return find


@pytest.fixture
def eager():
    from tests.eager import eager_mode

    with eager_mode():
        yield
