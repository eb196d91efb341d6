"""The names that `import dragon_ms` offers."""

import string
import subprocess
import sys

import numpy as np
import pytest

import dragon_ms
from dragon_ms.errors import ConfigError
from tests.train.tiny import MODEL


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, dragon_ms; assert callable(dragon_ms.train); assert not {'mindspore', 'numpy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_fresh_model_follows_its_seed_and_carries_its_state():
    model = dragon_ms.build_model(MODEL, seed=1)
    import mindspore as ms

    ids = np.arange(8, dtype=np.int32)[None]
    alone, _ = model(ms.Tensor(ids))
    after, state = model(ms.Tensor(ids), model(ms.Tensor(ids))[1])

    assert alone.shape == (1, 8, 256) and state.position.asnumpy().tolist() == [16]
    assert not np.allclose(after.asnumpy(), alone.asnumpy())
    encoders = [dragon_ms.build_model(MODEL, seed).export_weights()["encoder"] for seed in (1, 2)]
    assert [np.array_equal(encoder, model.export_weights()["encoder"]) for encoder in encoders] == [True, False]


def test_a_dataset_comes_from_a_mapping(tmp_path):
    (tmp_path / "text.txt").write_text(text := string.ascii_letters * 4)
    sample = dragon_ms.build_dataset({"type": "TextDataLoader", "path": str(tmp_path / "text.txt"), "seq_length": 8})[0]
    inputs, labels = (bytes(sample[column].tolist()).decode() for column in ("input_ids", "labels"))
    assert inputs + labels[-1] == inputs[0] + labels and inputs + labels[-1] in text
    assert (sample["loss_mask"].tolist(), sample["position_ids"].tolist()) == ([1] * 8, list(range(8)))


def test_mistakes():
    with pytest.raises(ConfigError, match="load_config"):
        dragon_ms.train("job.yaml")
    with pytest.raises(AttributeError, match="lod"):
        dragon_ms.lod  # noqa: B018
