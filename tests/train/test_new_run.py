"""A new run does what its settings ask for, or is refused."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dragon_ms.config import parse_config, parse_model_settings
from dragon_ms.errors import ConfigError
from dragon_ms.model.weights import initial_weight, read_under
from dragon_ms.train.setup.new_run import check_new_run
from dragon_ms.train.setup.parent_model import ParentModel

MODEL = {"n_embd": 8, "n_head": 2, "latent_total": 32, "vocab_size": 16, "rotary_embedding": "rope"}


def job(model=(), targets=None):
    optimizer = {"type": "Muon", "muon": {"target_modules": targets}}
    return parse_config({"model": {"model_config": MODEL | dict(model)}, "optimizer": optimizer})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (job({"residual_connector": "mhc", "mhc": {"enabled": True}}), "is the plain model"),
        (job(targets=["decoder", "in_proj"]), "names in_proj, but this model's matrices are embed, encoder"),
        (job(targets=["encoder", "decoder_x", "decoder_y"]), "names decoder_x, decoder_y"),
    ],
)
def test_a_request_that_would_do_nothing_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        check_new_run(config)


def test_burn_dragons_list_of_muon_targets_passes():
    check_new_run(job(targets=["encoder", "encoder_v", "decoder", "decoder_x", "decoder_y"]))


@pytest.mark.parametrize("change", [{"rope_theta": 1e6}, {"rotary_embedding": "pope"}])
def test_stored_frequencies_follow_the_jobs_settings(change):
    stored, settings = parse_model_settings(MODEL), parse_model_settings(MODEL | change)
    read = read_under(settings, stored, lambda name, box=None: initial_weight(stored, name, 0)[box or ...])
    expected = initial_weight(settings, "rope_frequencies", 0)
    np.testing.assert_allclose(read("rope_frequencies", (slice(4, 12),)), expected[4:12], rtol=1e-6)
    np.testing.assert_array_equal(read("encoder"), initial_weight(stored, "encoder", 0))


@pytest.mark.parametrize(
    ("parent", "stated", "formats"),
    [
        ({}, {"enable": True, "protocol": "bitnet_b158"}, ("int8", "ternary158", "ternary158")),
        ({"enable": True, "protocol": "bitnet_b158"}, {"protocol": "bitnet_b1"}, ("int8", "sign1", "sign1")),
        (
            {"enable": True, "protocol": "bitnet_b1", "encoder_mode": "int8"},
            {"enable": True, "protocol": "bitnet_b1"},
            ("int8", "sign1", "int8"),
        ),
    ],
)
def test_a_fine_tune_gets_the_formats_of_the_protocol_that_it_chooses(parent, stated, formats):
    settings = parse_model_settings(MODEL | {"quant": parent})
    stored = SimpleNamespace(path=Path("parent"), settings=settings, check_fits=lambda settings: None)
    config = ParentModel(stored, stored).inherit(parse_config({"model": {"model_config": {"quant": stated}}}))
    assert tuple(config.model_settings.quant.weight_formats.values()) == formats
