import itertools
import shutil

import numpy as np
import pytest

from benchmarks.data_peer import COLUMNS, load_helpers, mindformers_loader
from dragon_ms.data import build_dataset
from dragon_ms.data.megatron.indexed import IndexedCorpus
from tests.data.corpora import GOLDEN, megatron, write_corpus

pytest.importorskip("mindformers")


@pytest.mark.skipif(not shutil.which("g++"), reason="MindFormers' loader needs a C++ compiler")
@pytest.mark.parametrize("phase", ["train", "valid"])
def test_every_sample_equals_mindformers(phase, tmp_path):
    blend = [3, GOLDEN / "web_u16", 7, GOLDEN / "code_i32", 2, GOLDEN / "small_u16"]
    keys = {"split": "8, 2, 0", "seed": 7, "eod": 1, "eod_mask_loss": True, "reset_position_ids": True}
    loader = megatron(blend, (600, 120, 0), seq_length=24, path_to_cache=str(tmp_path), **keys)
    ours = build_dataset(loader, phase)
    load_helpers()
    theirs = mindformers_loader(loader, phase).create_dict_iterator(num_epochs=1, output_numpy=True)
    for our_sample, their_sample in zip(ours, itertools.islice(theirs, len(ours)), strict=True):
        for column in COLUMNS:
            np.testing.assert_array_equal(our_sample[column], their_sample[column])


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_our_files_are_byte_for_byte_mindformers(dtype, tmp_path):
    from mindformers.dataset.blended_datasets.indexed_dataset import IndexedDatasetBuilder

    documents = list(IndexedCorpus(GOLDEN / "web_u16"))
    write_corpus(tmp_path / "ours", documents, dtype)
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype=dtype)
    for ids in documents:
        builder.add_document(ids.astype(dtype), [len(ids)])  # it writes an array in the type that it comes in
    builder.finalize(str(tmp_path / "theirs.idx"))
    for extension in ("bin", "idx"):
        assert (tmp_path / f"ours.{extension}").read_bytes() == (tmp_path / f"theirs.{extension}").read_bytes()
