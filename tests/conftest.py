"""What every test may rely on: no network, no user's cache, and a way to run the `dragon` command."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from dragon_ms.cli.main import main

SHARED_DATA = Path(os.environ.get("DRAGON_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
            pytest.skip(f"{SHARED_DATA / name} is absent")
        return SHARED_DATA / name

    return find
