"""Stored losses and gradient norms, which no change of the code's shape may move.

After a deliberate change of the mathematics, store them anew: python -m tests.parallel.test_loss_curves
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from dragon_ms.run_folder.metrics import read_metrics
from tests.parallel.jobs import job, train

STORED = Path(__file__).with_name("loss_curves.json")
JOBS = {
    "plain": "",
    "Mamba-2 with carried state": "mamba2+carried",
    "Transformer": "transformer",
    "2 stages": "pipeline",
}


def curve_of(run):
    return [record[key] for record in read_metrics(run) for key in ("loss", "grad_norm") if key in record]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_its_stored_curve(name, trained):
    # Instruction sets differ in their last bits.
    np.testing.assert_allclose(curve_of(trained(JOBS[name])), json.loads(STORED.read_text())[name], rtol=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        curves = {name: curve_of(train(job(words, output_dir=f"{folder}/{name}/run"))) for name, words in JOBS.items()}
    STORED.write_text("{\n" + ",\n".join(f'  "{name}": {json.dumps(curves[name])}' for name in JOBS) + "\n}\n")
