import gc
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from dragon_ms.data import build_dataset
from dragon_ms.data import native_loops as native_loops
from dragon_ms.errors import ConfigError, DataError
from tests.data.corpora import GOLDEN, megatron, opened, write_corpus

CASES = json.loads((GOLDEN / "expected.json").read_text())["cases"]
WEB, CODE = GOLDEN / "web_u16", GOLDEN / "code_i32"


@pytest.fixture(params=["native", "python"])
def form(request, monkeypatch, tmp_path, forget_native):
    monkeypatch.setenv("DRAGON_CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "python":
        forget_native()
    elif native_loops.load_library() is None:
        pytest.skip("the native library is not built")
    else:
        assert hasattr(native_loops.load_library(), "dragon_data_read_rows")


def everything(samples):
    return samples.take(np.arange(len(samples)))


@pytest.mark.parametrize("name", CASES)
def test_samples_and_length_equal_megatron_cores(name, form):
    config, expected = dict(CASES[name]["config"]), dict(CASES[name]["samples"])
    paths = [entry if entry.isdigit() else GOLDEN / entry for entry in config.pop("data_path")]
    phase = config.pop("phase")
    samples = build_dataset(megatron(paths, **config), phase)

    assert len(samples) == CASES[name]["length"]
    if "dataset_id" in expected:
        assert samples.corpus_of_sample[:32].tolist() == expected.pop("dataset_id")
    expected["input_ids"] = expected.pop("tokens")
    for column, rows in expected.items():
        assert [samples[i][column].tolist() for i in range(32)] == rows


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_every_target_of_a_counting_stream_is_its_input_plus_one(dtype, tmp_path, form):
    batch = everything(build_dataset(megatron([write_corpus(tmp_path / "count", [np.arange(121)], dtype)], (15, 0, 0))))
    assert sorted(batch["input_ids"].ravel()) == list(range(120))
    assert (batch["labels"] == batch["input_ids"] + 1).all()
    assert batch["input_ids"].dtype == np.int32 and batch["loss_mask"].all()


def test_empty_sequences_are_passed_over(tmp_path, form):
    documents = [np.full(length, 7) for length in [0, 5, 0, 0, 8, 3, 0, 9, 0]]
    batch = everything(build_dataset(megatron([write_corpus(tmp_path / "gaps", documents)], (30, 0, 0))))
    assert len(batch["labels"]) >= 30 and (batch["labels"] == 7).all() and batch["loss_mask"].all()


@pytest.mark.parametrize("size", [10, 5000])
def test_a_tiny_weight_stays_inside_its_corpus_and_within_one_of_its_share(size, tmp_path, form):
    rare, usual = (write_corpus(tmp_path / str(token), [np.full(9, token)]) for token in (1, 2))
    samples = build_dataset(megatron([0.001, rare, 0.999, usual], (size, 0, 0)))
    batch = everything(samples)
    assert len(samples) >= size and batch["loss_mask"].all()
    assert abs((batch["input_ids"][:size, 0] == 1).sum() - 0.001 * size) <= 1


def test_an_unweighted_blend_reads_every_sample_once(tmp_path, form):
    prefixes = [write_corpus(tmp_path / str(n), [1000 * n + np.arange(8 * n + 1)]) for n in (1, 7, 30)]
    firsts = everything(build_dataset(megatron(prefixes, (None, 0, 0))))["input_ids"][:, 0]
    assert sorted(firsts) == [1000 * n + 8 * i for n in (1, 7, 30) for i in range(n)]


def test_the_pad_id_masks_only_its_own_place(tmp_path, form):
    samples = build_dataset(megatron([write_corpus(tmp_path / "count", [np.arange(81)])], (10, 0, 0), pad=20))
    for sample in [*samples, *samples]:
        start = sample["input_ids"][0]
        places = start + np.arange(8)
        assert sample["loss_mask"].tolist() == (places + 1 != 20).tolist()
        assert sample["input_ids"].tolist() == np.where(places == 20, 0, places).tolist()


def test_a_pad_id_that_also_ends_documents_masks_nothing(caplog):
    batch = everything(build_dataset(megatron([WEB], eod=1, pad=1)))
    assert (batch["labels"] == 1).any() and batch["loss_mask"].all()
    assert "pad and eod are both 1" in caplog.text


def test_the_memory_is_cleared_after_each_end_of_document(tmp_path):
    prefix = write_corpus(tmp_path / "one", [np.array([5, 1, 6, 7, 1, 1, 8, 1, 9])])
    cleared = build_dataset(megatron([prefix], (1, 0, 0), eod=1, reset_attention_mask=True))[0]
    assert cleared["resets"].tolist() == [1, 0, 1, 0, 0, 1, 1, 0]
    assert cleared["position_ids"].tolist() == list(range(8))
    assert build_dataset(megatron([prefix], (1, 0, 0), eod=1))[0]["resets"].tolist() == [1] + [0] * 7


def test_the_three_splits_share_no_sequence(tmp_path):
    prefix = write_corpus(tmp_path / "ten", [np.full(20, number) for number in range(10)])
    loader = megatron([prefix], (None, None, None), split="6, 3, 1")
    seen = [set(everything(build_dataset(loader, phase))["labels"].ravel()) for phase in ("train", "valid", "test")]
    assert seen == [{0, 1, 2, 3, 4, 5}, {6, 7, 8}, {9}]


def test_each_phase_may_have_corpora_of_its_own(tmp_path):
    train, valid = (write_corpus(tmp_path / str(token), [np.full(99, token)]) for token in (3, 4))
    data = opened(megatron([], (8, 4, 0), train_data_path=[train], valid_data_path=[valid]), vocab_size=9)
    assert (data.train.batch(1)["labels"] == 3).all()
    assert [batch["labels"].tolist() for batch in data.valid.batches()] == [[[4] * 8] * 4]


def test_a_partial_validation_sample_is_padded_on_request(tmp_path, form):
    prefix = write_corpus(tmp_path / "count", [np.arange(12)])
    loader = megatron([prefix], (0, None, 0), split="0, 1, 0", drop_last_partial_validation_sequence=False)
    batch = everything(build_dataset(loader, "valid"))
    assert sorted(batch["labels"][batch["loss_mask"] == 1]) == list(range(1, 12))


def test_without_the_extra_token_the_last_label_is_masked(tmp_path, form):
    prefix = write_corpus(tmp_path / "count", [np.arange(16)])
    batch = everything(build_dataset(megatron([prefix], (2, 0, 0), add_extra_token_to_sequence=False)))
    assert sorted(batch["input_ids"].ravel()) == list(range(16))
    assert batch["loss_mask"].tolist() == [[1] * 7 + [0]] * 2


def test_large_ids_read_back_and_a_small_vocabulary_names_them(tmp_path):
    loader = megatron([write_corpus(tmp_path / "wide", [np.array([65535, 65536, 70000] * 3)])], (1, 0, 0))
    assert build_dataset(loader, vocab_size=70001)[0]["input_ids"][:3].tolist() == [65535, 65536, 70000]
    with pytest.raises(DataError, match=r"wide holds token id 70000, .* only 65536 ids"):
        opened(loader, vocab_size=65536)


def test_an_id_that_the_survey_missed_stops_its_batch(tmp_path, monkeypatch, form):
    monkeypatch.setattr("dragon_ms.data.megatron.indexed._BLOCK_BYTES", 16)
    monkeypatch.setattr("dragon_ms.data.megatron.indexed._MOST_BLOCKS", 2)
    tokens = np.where(np.arange(81) == 40, 2**40, 1)
    samples = build_dataset(megatron([write_corpus(tmp_path / "huge", [tokens], "int64")], (10, 0, 0)))
    with pytest.raises(DataError, match=f"holds {2**40}, which cannot be a token id"):
        everything(samples)


@pytest.mark.parametrize("extension", [".bin", ".idx"])
def test_a_prefix_may_have_its_extension(extension):
    plain, extended = (build_dataset(megatron([1, f"{WEB}{end}"]))[3] for end in ("", extension))
    assert extended["labels"].tolist() == plain["labels"].tolist()


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (megatron([0, WEB, 1, CODE]), "gives .*web_u16 the weight 0;"),
        (megatron([2, WEB, -1, CODE]), "gives .*code_i32 the weight -1;"),
        (megatron([2, WEB, CODE]), "a weight before every prefix"),
        (megatron([WEB, 2]), "a weight before every prefix"),
        (megatron([]), "data_path is missing"),
        (megatron([WEB], split="9, -1, 0"), "split is '9, -1, 0'"),
        (megatron([WEB], eod_mask_loss=True), "eod_mask_loss needs the id that ends a document.* all end with 1"),
        (megatron([WEB], seq_length=16), "seq_length is 16 in train_dataset.data_loader, but 8"),
    ],
)
def test_bad_settings_are_named(loader, message):
    with pytest.raises(ConfigError, match=message):
        opened(loader, vocab_size=131072)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (megatron([WEB], split="1000, 1, 0"), "The valid part of .*web_u16 has no tokens.* has 150.*--documents"),
        (megatron([f"{WEB}_text_document"]), "Did you mean the prefix .*web_u16"),
        (megatron([1, WEB], (3, 0, 0)), "3 samples, fewer than one global batch of 4"),
        (megatron([GOLDEN / "web"]), "no corpus file .*web.idx.\nCorpora in that folder: .*code_i32"),
    ],
)
def test_data_that_cannot_serve_is_named(loader, message):
    with pytest.raises(DataError, match=message):
        opened(loader, vocab_size=131072)


def test_the_advice_for_a_corpus_smaller_than_a_batch_works():
    with pytest.raises(DataError, match=r"1,011 samples.*give the corpora weights and set .*sizes\[0\].*steps x 2,000"):
        opened(megatron([WEB, CODE], (0, 0, 0)), batch_size=2000, vocab_size=131072)
    assert (
        opened(megatron([1, WEB, 1, CODE], (6000, 0, 0)), batch_size=2000, vocab_size=131072).train.steps_per_epoch == 3
    )


def test_a_blend_may_be_pasted_from_megatrons_command_line(tmp_path):
    for extension in (".bin", ".idx"):
        shutil.copy(f"{WEB}{extension}", tmp_path / f"a b{extension.upper()}")
    assert len(build_dataset(megatron([tmp_path / "a b.BIN"]))) == len(build_dataset(megatron([WEB])))
    pasted = megatron([], split="969/30/1")
    pasted["config"]["data_path"] = f"0.3 {WEB}  0.7 {CODE}"
    listed = megatron([0.3, WEB, 0.7, CODE], split=[969, 30, 1])
    assert np.array_equal(*(everything(build_dataset(loader))["labels"] for loader in (pasted, listed)))


def test_an_index_larger_than_the_machine_is_refused_with_its_size(tmp_path):
    # 4 bytes for each of 10**15 + 1 epochs, and three int64 for each sample.
    with pytest.raises(DataError, match="needs at least 28,000,000,000,000,004 bytes"):
        opened(megatron([write_corpus(tmp_path / "c", [list(range(8))])], sizes=(10**15, 0, 0)), vocab_size=10)


def test_a_large_blend_holds_no_file_open(tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.megatron.packed._QUICK_INDEX", 0)
    prefixes = [write_corpus(tmp_path / str(n), [np.full(40, n)] * 2) for n in range(9)]
    before = len(os.listdir("/proc/self/fd"))
    data = opened(megatron(prefixes, (0, 0, 0), split="1, 1"), vocab_size=40)
    assert len(os.listdir("/proc/self/fd")) <= before
    assert set(everything(data.train.samples)["labels"].ravel()) == set(range(9))
    del data
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_token_ids_need_the_models_vocabulary_size():
    with pytest.raises(ConfigError, match=r"model_config\.vocab_size is needed"):
        opened(megatron([WEB]))


def test_a_corpus_rebuilt_under_its_name_is_indexed_again_and_stops_a_resume(tmp_path):
    loader = megatron([write_corpus(tmp_path / "corpus", [np.full(50, 2)] * 2)], (None, 0, 0))
    before = opened(loader, vocab_size=9)
    write_corpus(tmp_path / "corpus", [np.full(50, 2)] * 20)
    assert (len(before.train.samples), len(build_dataset(loader))) == (12, 124)

    write_corpus(tmp_path / "corpus", [np.full(50, 3)] * 2)
    with pytest.raises(DataError, match=r"has changed since the checkpoint.*corpus contents differ"):
        opened(loader, vocab_size=9).check_resume(before.identity)


def test_moved_data_resumes_and_another_seed_does_not(tmp_path):
    before = opened(megatron([WEB]), vocab_size=65536)
    moved = shutil.copytree(GOLDEN, tmp_path / "moved") / WEB.name
    assert opened(megatron([moved]), vocab_size=65536).fingerprint == before.fingerprint
    with pytest.raises(DataError, match="seed was 1234, and is 5"):
        opened(megatron([WEB], seed=5), vocab_size=65536).check_resume(before.identity)


def test_an_epoch_is_sizes_over_the_batch_and_repeats():
    train = opened(megatron([3, WEB, 7, CODE], (42, 0, 0)), vocab_size=131072).train
    assert train.steps_per_epoch == 10
    assert np.array_equal(train.batch(2)["labels"], train.samples.take(np.arange(4, 8))["labels"])
    assert np.array_equal(train.batch(12)["labels"], train.batch(2)["labels"])


def test_the_log_says_when_a_run_repeats_a_part_of_the_data():
    def repeats(sizes, steps):
        lines = opened(megatron([WEB], sizes), vocab_size=131072).describe(steps)
        return [line for line in lines if line.startswith("Repeats")]

    (line,) = repeats((40, 0, 0), 25)
    assert "every 10 steps" in line and line.endswith("sizes[0] to 100")
    assert not repeats((100, 0, 0), 25) and not repeats((0, 0, 0), 10_000)


def test_the_log_gives_each_corpus_its_share_and_epochs():
    lines = opened(megatron([3, WEB, 7, CODE], (4000, 0, 0)), vocab_size=131072).describe(1000)
    assert lines[1] == f"Corpus {WEB}: 4,596 training tokens, 30.0% of the samples, 2.09 epochs"
    assert lines[2] == f"Corpus {CODE}: 3,501 training tokens, 70.0% of the samples, 6.4 epochs"
