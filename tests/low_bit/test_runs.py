"""Low-bit jobs through the command line: training, resuming, the packed export and its readers."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import dragon_ms
from dragon_ms.checkpoint import open_model, write_export
from dragon_ms.checkpoint.stored_model import StoredModel
from dragon_ms.checkpoint.tensors import LazyTensor, stored_whole
from dragon_ms.errors import CheckpointError
from dragon_ms.run_folder.metrics import read_metrics
from tests.low_bit.setups import SETUPS, on_integers, quant
from tests.model.cases import lively_weights, settings_of
from tests.tiers import rare, slow
from tests.train.conftest import assert_same_run, job, reused_graphs, shared_step, train  # noqa: F401
from tests.train.tiny import batch_of, make_step, snapshot, tiny_config

STREAMS = ("--training", "{tbptt_chunk_size: 8, tbptt_persist_across_steps: true, min_logical_block_size: 64}")
RECOMPUTING = on_integers(saved_activations={"mode": "quantized_cache_recompute_exp"})


def flags(model):
    return [word for key, value in model.items() for word in (f"--model.model_config.{key}", json.dumps(value))]


def export_of(folder, keys):
    settings = settings_of(keys)
    tensors = {name: LazyTensor.of(value) for name, value in lively_weights(settings).items()}
    write_export(StoredModel(folder, settings, stored_whole(folder, tensors)), folder)
    return folder


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(RECOMPUTING | {"rho": {"compression": "int8_block_exp"}}, id="recomputing, int8 rho"),
        rare(quant() | {"rho": {"precision": "bf16"}}, id="bf16 rho"),
        slow(quant() | {"rho": {"compression": "ternary_block_exp"}, "fused_kernels": False}, id="plain"),
        *(rare(SETUPS[name], id=name) for name in ("strict b1 on integers", "unsigned y", "rwkv8")),
    ],
)
def test_a_run_learns_resumes_and_survives_its_packed_export(model, train, dragon, job, assert_same_run):  # noqa: F811
    words = (*flags(model), *STREAMS)
    train("whole", *words)
    losses = [record["loss"] for record in read_metrics(job / "whole") if record["split"] == "train"]
    assert losses[-1] < losses[0] - 0.3
    train("broken", *words, "--runner_config.max_steps", 4)
    train("broken", *words, "--resume_training", True)
    assert_same_run("broken", "whole")

    assert "packed" in dragon("convert", "whole", "export").out
    assert "decoder" not in load_file(job / "export" / "model.safetensors")
    ids = np.arange(40, 56)[None]
    packed, trained = (dragon_ms.load(job / folder) for folder in ("export", "whole"))
    assert packed.runtime.startswith("packed")
    np.testing.assert_allclose(packed(ids)[0].asnumpy(), trained(ids)[0].asnumpy(), atol=1e-3)

    for source in ("whole", "export"):
        train(f"after {source}", *words, "--load_checkpoint", source, "--runner_config.max_steps", 1)
    first = [next(read_metrics(job / f"after {source}"))["loss"] for source in ("whole", "export")]
    assert first[0] == pytest.approx(first[1], abs=1e-4)


def test_generate_and_eval_run_from_the_packed_weights(tmp_path, dragon, monkeypatch):
    from dragon_ms.data import ByteTokenizer
    from dragon_ms.model.bdh.low_bit.formats import PackedWeight

    keys = quant() | {"vocab_size": 256, "n_layer": 1, "seq_length": 16}
    packed = export_of(tmp_path / "packed", keys)
    master = export_of(tmp_path / "master", keys | quant(inference_mode="runtime_fake_quant"))
    assert (bool(open_model(packed).packed), bool(open_model(master).packed)) == (True, False)
    (tmp_path / "text").write_text("To be, or not to be, that is the question.")
    monkeypatch.setattr(PackedWeight, "master", None)  # nothing may turn the codes back into floats
    outputs = []
    for folder in (packed, master):
        ByteTokenizer(add_special_tokens=False).save(folder / "tokenizer")
        text = dragon("generate", folder, "--prompt", "To be", "--max_tokens", 8, "--top_k", 1)
        loss = dragon("eval", folder, "--text", tmp_path / "text")
        assert (text.status, loss.status) == (0, 0), text.err + loss.err
        outputs.append((text.out, loss.out.replace(str(folder), "")))
    assert outputs[0] == outputs[1]


@pytest.mark.slow
def test_saved_activations_change_no_loss_and_barely_the_gradient():
    batch, results = batch_of(np.random.default_rng(0).integers(0, 20, (2, 17))), []
    for mode in ("disabled", "quantized_cache_exp", "quantized_cache_recompute_exp"):
        step = make_step(tiny_config(vocab_size=20, n_layer=2, **on_integers(saved_activations={"mode": mode})))
        results.append((step(batch, 1, 0.01).loss, snapshot(step)))
    for loss, tensors in results[1:]:
        assert loss == results[0][0]
        for name in ("adam_m.encoder", "adam_m.encoder_v", "adam_m.decoder"):
            np.testing.assert_allclose(tensors[name], results[0][1][name], atol=1e-5 * np.abs(tensors[name]).max())


def test_ternary_matrices_take_a_fifteenth_of_their_float32_bytes(tmp_path):
    folder = export_of(tmp_path / "export", quant(decoder_x_mode="ternary158") | {"n_embd": 64, "latent_total": 1024})
    with safe_open(folder / "model.safetensors", "np") as file:
        for target, shape in {"decoder_x": [2, 64, 512], "decoder_y": [2, 64, 512], "encoder": [1024, 64]}.items():
            text = file.metadata()[f"packed.{target}"]
            assert file.get_tensor(f"packed.{target}").nbytes + len(text) <= 4 * 64 * 1024 / 15
            record = json.loads(text)
            assert record.pop("scale") > 0
            assert record == {"encoding": "ternary2", "logical_shape": shape, "len": 64 * 1024}


def test_an_export_of_a_packed_export_is_the_same(tmp_path, dragon):
    first = export_of(tmp_path / "first", quant())
    assert dragon("convert", first, tmp_path / "second").status == 0
    assert (first / "model.safetensors").read_bytes() == (tmp_path / "second" / "model.safetensors").read_bytes()
    assert dragon("convert", first, tmp_path / "floats", "--unpacked").status == 0
    assert not open_model(tmp_path / "floats").packed


KEY = "packed.encoder"


def with_record(**changes):
    return lambda _, metadata: metadata.update({KEY: json.dumps(json.loads(metadata[KEY]) | changes)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, _: tensors.pop(KEY), "but not packed.encoder"),
        (lambda _, metadata: metadata.pop(KEY), "with its record"),
        (lambda tensors, _: tensors.update({KEY: tensors[KEY][:-1]}), r"\[95\], not 96 bytes"),
        (lambda tensors, _: tensors[KEY].put(7, 0b1100), "invalid ternary code"),
        (lambda tensors, _: tensors["packed.decoder_x"].put(7, 0x80), "invalid code -128"),
        (lambda _, metadata: metadata.update({KEY: "{"}), "bad record"),
        (with_record(scale=float("nan")), "scale"),
        (with_record(encoding="binary1"), "is binary1, not ternary2"),
        (with_record(logical_shape=[8, 48]), r"not \[48, 8\]"),
    ],
)
def test_a_damaged_record_is_refused(tmp_path, damage, message):
    path = export_of(tmp_path / "export", quant()) / "model.safetensors"
    with safe_open(path, "np") as file:
        tensors, metadata = load_file(path), file.metadata()
    damage(tensors, metadata)
    save_file(tensors, path, metadata)
    with pytest.raises(CheckpointError, match=message):
        open_model(path)
