import json
import os
from pathlib import Path

import numpy as np
import pytest

from dragon_ms.data import build_dataset
from dragon_ms.data.megatron.describe import describe_dataset, is_indexed_dataset
from dragon_ms.data.megatron.indexed import HEADER, IndexedCorpus
from dragon_ms.data.megatron.indexed_writer import CorpusWriter, IndexWriter
from dragon_ms.errors import DataError
from dragon_ms.files.cache import Cache
from tests.data.corpora import GOLDEN, megatron, prose, write_corpus

CORPORA = json.loads((GOLDEN / "expected.json").read_text())["corpora"]


@pytest.mark.parametrize("name", CORPORA)
def test_megatron_cores_files_are_described(name):
    described = describe_dataset(GOLDEN / f"{name}.idx")
    assert all(described[key] == CORPORA[name][key] for key in ("documents", "sequences", "tokens", "dtype"))
    assert is_indexed_dataset(GOLDEN / name) and not is_indexed_dataset(GOLDEN)


@pytest.mark.parametrize("name", ["web_u16", "code_i32"])
def test_the_same_documents_give_megatron_cores_files(name, tmp_path):
    corpus = IndexedCorpus(GOLDEN / name)
    write_corpus(tmp_path / name, list(corpus), corpus.dtype)
    for file in (corpus.bin_path, corpus.idx_path):
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def hollow_corpus(prefix, fill):
    """An index made by `fill`, over a sparse file of zeros."""
    writer = IndexWriter(np.dtype("uint16"), prefix.parent)
    tokens = fill(writer)
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as data:
        writer.write(index)
        data.truncate(2 * tokens)
    writer.close()
    return IndexedCorpus(prefix)


def test_offsets_pass_32_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.megatron.indexed._MOST_BLOCKS", 2)
    corpus = hollow_corpus(tmp_path / "large", lambda writer: writer.add_documents(np.full(3, 2**30)) or 3 * 2**30)
    assert corpus.byte_offsets.tolist() == [0, 2**31, 2**32]
    with corpus.bin_path.open("r+b") as file:
        file.seek(2**32)
        file.write(np.array([7, 8, 9], "<u2").tobytes())
    assert IndexedCorpus(corpus.prefix)[2][:3].tolist() == [7, 8, 9]

    samples = build_dataset(megatron([corpus.prefix], (None, 0, 0), seq_length=2**18))
    last = np.flatnonzero((samples.packed.order[samples.packed.starts[:, 0]] == 2) & (samples.packed.starts[:, 1] == 0))
    assert samples[int(np.flatnonzero(samples.packed.shuffle == last)[0])]["input_ids"][:4].tolist() == [7, 8, 9, 0]


def test_a_document_too_long_for_int32_gets_several_sequences(tmp_path):
    def fill(writer):
        for _ in range(3):
            writer.extend_document(2**30 - 1)
        writer.add_documents(np.array([5]))
        return 3 * 2**30 + 2

    corpus = hollow_corpus(tmp_path / "long", fill)
    assert corpus.lengths.tolist() == [2**31 - 2, 2**30 - 1, 5] and corpus.document_starts.tolist() == [0, 2, 3]


def test_an_id_that_does_not_fit_the_type_is_refused(tmp_path):
    with pytest.raises(DataError, match="65536 does not fit"), CorpusWriter(tmp_path / "a", "uint16") as writer:
        writer.add_documents(np.array([65535, 65536]), np.array([2]))
    assert not list(tmp_path.iterdir())


def patched(contents, place, new):
    return contents[:place] + new + contents[place + len(new) :]


DAMAGE = {
    "a.bin is truncated: it has 18 bytes, and a.idx describes 20": ("bin", lambda data: data[:-2]),
    "a.bin is truncated: it has 0 bytes": ("bin", lambda data: b""),
    "a.bin does not belong to its index": ("bin", lambda data: data + b"\0\0"),
    "a.idx is not a Megatron index: it starts with b'TNTIDX": ("idx", lambda data: b"TNTIDX\0\0" + data),
    "a.idx is not a Megatron index: it starts with b''": ("idx", lambda data: b""),
    "a.idx has index version 2": ("idx", lambda data: patched(data, 9, b"\2")),
    "a.idx has element type code 7": ("idx", lambda data: patched(data, 17, b"\7")),
    "a.idx is truncated or damaged": ("idx", lambda data: data[:-8]),
    "a.idx is damaged: the length and offset of sequence 1": ("idx", lambda data: patched(data, HEADER.size, b"\x7f")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_before_any_sample_is_read(message, tmp_path):
    prefix = write_corpus(tmp_path / "a", [np.arange(4), np.arange(6)], "uint16")
    extension, damage = DAMAGE[message]
    file = Path(f"{prefix}.{extension}")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DataError, match=message):
        build_dataset(megatron([1, prefix]))


def test_a_large_corpus_is_surveyed_again_only_after_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.megatron.indexed._QUICK_CHECKSUM_BYTES", 0)
    prefix, cache = write_corpus(tmp_path / "a", [np.arange(9)]), Cache(tmp_path / "cache")
    before = IndexedCorpus(prefix).checksum(cache)
    with monkeypatch.context() as patch:
        patch.delattr(IndexedCorpus, "_checksum")
        assert IndexedCorpus(prefix).checksum(cache) == before

    times = {file: file.stat() for file in tmp_path.glob("a.*")}
    while all(file.stat().st_ctime_ns == status.st_ctime_ns for file, status in times.items()):
        write_corpus(prefix, [np.arange(9)[::-1]])
    for file, status in times.items():  # as `cp -p` would
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert IndexedCorpus(prefix).checksum(cache).digest != before.digest


def test_inspect_decodes_a_sample_with_the_tokenizer_that_made_the_corpus(dragon, tmp_path):
    source, prefix = tmp_path / "a.txt", tmp_path / "corpus"
    source.write_text("the first\nthe second\n" + prose(50), "utf-8")
    dragon("tokenizer", "--input", source, "--vocab-size", 280, "--output", tmp_path / "bpe")
    flags = ("--tokenizer", tmp_path / "bpe", "--documents", "lines", "--append-eod")
    dragon("preprocess", "--input", source, "--output-prefix", prefix, *flags)
    described = json.loads(dragon("inspect", prefix, "--json").out)
    assert (described["documents"], described["dtype"]) == (52, "uint16")
    assert described["sample"].startswith("the first<eod>the second<eod>")


def test_a_missing_corpus_names_its_neighbours_and_the_command_that_makes_it(tmp_path):
    write_corpus(tmp_path / "web", [np.arange(9)])
    with pytest.raises(DataError) as caught:
        IndexedCorpus(tmp_path / "code.bin")
    assert str(caught.value).splitlines()[1:] == [
        f"Corpora in that folder: {tmp_path / 'web'}.",
        f"Make it with: dragon preprocess --input FILE... --output-prefix {tmp_path / 'code'} --append-eod",
    ]
