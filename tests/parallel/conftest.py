import tempfile

import pytest
from filelock import FileLock

from tests.parallel.jobs import job, train


@pytest.fixture(scope="session")
def trained(tmp_path_factory, worker_id):
    """The folder of the job with these words. Each is trained once, by the first worker that needs it."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent

    def folder(words):
        link = shared / f"job_{words}"
        with FileLock(f"{link}.lock"):
            if not link.exists():
                link.symlink_to(train(job(words, output_dir=f"{tempfile.mkdtemp(dir=own)}/run")))
        return link.resolve()

    return folder
