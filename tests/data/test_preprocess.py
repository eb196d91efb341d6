import bz2
import csv
import gzip
import io
import json
import lzma
import os
import resource
import signal
import subprocess
import sys
import tarfile
import time
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from dragon_ms.data.megatron.indexed import IndexedCorpus
from dragon_ms.data.tokenizers import CharTokenizer, HuggingFaceTokenizer
from tests.data.corpora import as_text, prose

DOCUMENTS = ["plain", ' "quoted", with; signs\tand 🐉 ', "two\nlines\u2028", "007"]


def json_lines(documents):
    return "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(documents))


def table(delimiter=",", header=("id", "text"), end="\r\n"):
    rows = io.StringIO()
    csv.writer(rows, delimiter=delimiter, lineterminator=end).writerows([header, *enumerate(DOCUMENTS)])
    return rows.getvalue()


def parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=3)
    return file.getvalue()


def zstd(contents):
    return pyarrow.compress(contents, "zstd", asbytes=True)


JSONL = json_lines(DOCUMENTS).encode()
RECORDS = [{"text": text} for text in DOCUMENTS]


@pytest.fixture
def preprocess(dragon, tmp_path):
    """Runs the command on one new file."""

    def run(name, contents, *flags):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return dragon("preprocess", "--input", tmp_path / name, "--output-prefix", tmp_path / "out", *flags)

    return run


def documents_in(folder):
    return [as_text(ids) for ids in IndexedCorpus(folder / "out")]


def outputs_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("out.*") if file.is_file()}


FORMS = {
    "a.jsonl": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL),
    "frames.jsonl.zst": zstd(JSONL[:40]) + zstd(JSONL[40:]),
    "a.jsonl.bz2": bz2.compress(JSONL),
    "a.jsonl.xz": lzma.compress(JSONL),
    "unnamed": gzip.compress(JSONL),
    "windows.JSONL": JSONL.decode().replace("}\n", "}\r\n\r\n").encode("utf-16"),
    "joined.jsonl": (json_lines(DOCUMENTS[:1]).encode("utf-8-sig") + json_lines(DOCUMENTS[1:]).encode("utf-8-sig")),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "spread.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "a.csv": table(),
    "semicolons.csv": ("sep=;\r\n" + table(";") + ";\r\n").encode("utf-8-sig"),
    "titled.csv": "Poems, 2024\n\n" + table(header=(" Id", "Text ")),
    "a.tsv.zst": zstd(table("\t", end="\n").encode("utf-16")),
    "A.TSV.GZ": gzip.compress(table("\t").encode()),
    "unpacked.jsonl.gz": JSONL,
    "unmarked.jsonl": JSONL.decode().encode("utf-16-le"),
    "array": json.dumps([{"score": float("nan"), **record} for record in RECORDS]),
    "table.csv": parquet({"text": DOCUMENTS}),
    "a.parquet": parquet({"id": range(4), "text": DOCUMENTS}),
    "a.parquet.gz": gzip.compress(parquet({"text": DOCUMENTS})),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_documents(name, preprocess, tmp_path):
    assert preprocess(name, FORMS[name]).status == 0
    assert documents_in(tmp_path) == DOCUMENTS


def test_a_space_after_each_separator_is_not_text(preprocess, tmp_path):
    preprocess("a.csv", 'id, text\n1, one\n2, " two, three"\n')
    assert documents_in(tmp_path) == ["one", " two, three"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"The tide turns.', "Pack the nets.", 'We sail."', "Nobody moved."],
        ['"Hello."', '"Yes," he said.', '5" nails', '"never closed'],
        ['"Hello."', "plain"],
        ['5" nails', '"a ""b"" c"'],
        ['"""Docstring."""', '"Quoted line"'],
        ["well, then", '"Hello, you."'],
    ],
)
@pytest.mark.parametrize("flags", [(), ("--format", "csv")])
def test_plain_tsv_has_no_quoting(texts, flags, preprocess, tmp_path):
    preprocess("a.tsv", "id\ttext\r\n" + "".join(f"{i}\t{text}\r\n" for i, text in enumerate(texts)), *flags)
    assert documents_in(tmp_path) == texts


@pytest.mark.parametrize("late", ['he said "hi"', "two\nlines", "a\tb"])
def test_a_spreadsheets_tsv_is_unquoted_however_late_its_first_quote(late, preprocess, tmp_path):
    texts, file = [*["plain"] * 1500, *[late] * 1500], io.StringIO()
    csv.writer(file, "excel-tab").writerows([("id", "text"), *enumerate(texts)])
    preprocess("a.tsv", file.getvalue())
    assert documents_in(tmp_path) == texts


@pytest.mark.parametrize(
    ("contents", "line", "plain", "quoted"),
    [
        ('id\ttext\tscore\n1\t"go\t3\n2\tfar\n3\toff"\t4', 2, ['"go', "far", 'off"'], ["go\t3\n2\tfar\n3\toff"]),
        ('id\ttext\n1\ta\n2\t"""Doc."""', 3, ["a", '"""Doc."""'], ["a", '"Doc."']),
        ('text\n"a\nb"\nc', 2, ['"a', 'b"', "c"], ["a\nb", "c"]),
        ('id\ttext\n1\t"a, b"', 2, ['"a, b"'], ["a, b"]),
        (
            'text\n"a ""b"""\n' + "c\n" * 1500 + '"d"',
            1503,
            ['"a ""b"""', *"c" * 1500, '"d"'],
            ['a "b"', *"c" * 1500, "d"],
        ),
    ],
    ids=["short row", "docstring", "one column", "comma", "late"],
)
def test_a_tsv_that_reads_both_ways_needs_a_flag(contents, line, plain, quoted, preprocess, tmp_path):
    outcome = preprocess("a.tsv", contents, "--skip-bad")
    assert outcome.status == 2 and f"a.tsv, line {line}: the quotes" in outcome.err and "--no-quoting" in outcome.err
    for flag, documents in [("--no-quoting", plain), ("--quoting", quoted)]:
        assert preprocess("a.tsv", contents, flag).status == 0 and documents_in(tmp_path) == documents


def test_an_open_quote_costs_one_row_under_skip_bad(preprocess, tmp_path):
    assert "skipped    1 bad" in preprocess("a.csv", 'id,text\n1,"open\n2,b\n3,"c"\n4,d\n', "--skip-bad").out
    assert documents_in(tmp_path) == ["b", "c", "d"]


def test_lost_text_is_counted_and_much_of_it_is_refused(preprocess, dragon, tmp_path):
    CharTokenizer.fit(["ab"]).save(tmp_path / "chars")
    chars = ("--tokenizer", tmp_path / "chars")
    refused = preprocess("a.txt", "abжж", *chars)
    assert refused.status == 2 and "2 of 4 tokens (50%) are unknown" in refused.err and not outputs_in(tmp_path)
    assert "--max-text-loss 1" in refused.err and preprocess("a.txt", "abжж", *chars, "--max-text-loss", 1).status == 0
    for summary in (
        preprocess("a.jsonl", json_lines(["ab" * 49, "жb"]), *chars).out,
        dragon("inspect", tmp_path / "out").out,
    ):
        assert "1 of 100 tokens (1%) are unknown" in summary and "1 of 100 characters (1%) do not survive" in summary


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "lines.txt"])
def test_a_long_record_reaches_the_tokenizer_in_pieces(name, preprocess, tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.ingest.records.PIECE_CHARS", 500)
    monkeypatch.setattr("dragon_ms.data.ingest.documents.PIECE_CHARS", 500)
    texts = ["before", " ".join(prose(100).split()).replace(",", ""), "after"]
    tokenizer = HuggingFaceTokenizer.fit(texts, 300)
    tokenizer.save(tmp_path / "bpe")
    expected, encode, sizes = (
        [[*tokenizer.encode(text), tokenizer.eos_id] for text in texts],
        type(tokenizer).encode,
        [],
    )
    monkeypatch.setattr(type(tokenizer), "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    contents = {
        "a.jsonl": json_lines(texts),
        "a.json": json.dumps([{"text": text} for text in texts]),
        "a.csv": "\n".join(["text", *texts]),
        "a.parquet": parquet({"text": texts}),
        "lines.txt": "\n".join(texts),
    }
    preprocess(name, contents[name], "--tokenizer", tmp_path / "bpe", "--append-eod", "--documents", "lines")
    assert [ids.tolist() for ids in IndexedCorpus(tmp_path / "out")] == expected
    assert max(sizes) < 600 < len(texts[1]) / 3


def test_a_long_list_of_ids_is_not_cut_inside_a_number(preprocess, tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.ingest.records.PIECE_CHARS", 100)
    ids = list(range(10_000, 10_200))
    preprocess("a.txt", ",".join(map(str, ids)), "--tokenizer", "pretokenized", "--vocab-size", 20_000)
    assert IndexedCorpus(tmp_path / "out")[0].tolist() == ids


def test_a_manifest_does_not_pass_for_a_folder_of_texts(dragon, tmp_path):
    (tmp_path / "index.json").write_text('{"text": "a"}')
    (tmp_path / "chapter.md").write_text("a long chapter " * 9)
    words = ("preprocess", "--input", tmp_path, "--output-prefix", tmp_path / "out")
    assert "--format text" in dragon(*words).err and "documents  2" in dragon(*words, "--format", "text").out


def test_each_document_gets_one_marker_and_the_empty_one_is_counted(preprocess, tmp_path):
    summary = preprocess("a.jsonl", json_lines(["abc", "", "d", "efghi"]), "--append-eod").out
    corpus = IndexedCorpus(tmp_path / "out")
    assert [ids.tolist() for ids in corpus] == [[*b"abc", 257], [257], [*b"d", 257], [*b"efghi", 257]]
    assert 2 * corpus.lengths.sum() == corpus.bin_path.stat().st_size
    assert all(line in summary for line in ("documents  4", "tokens     13", "empty      1"))


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("files", [" a\r\nb\r\n\r\n\r\nc"]), ("lines", ["a", "b", "c"]), ("paragraphs", [" a\nb", "c"])],
)
def test_plain_text_is_cut_as_asked(unit, expected, preprocess, tmp_path):
    preprocess("a.txt", " a\r\nb\r\n\r\n\r\nc", "--documents", unit)
    assert documents_in(tmp_path) == expected


def test_several_and_nested_keys_are_joined(preprocess, tmp_path):
    records = [{"q": "why", "a": {"text": "so"}}, {"q": None, "a": {"text": 7}}]
    preprocess("a.jsonl", "\n".join(map(json.dumps, records)), "--json-keys", "q", "a.text", "--field-separator", "|")
    assert documents_in(tmp_path) == ["why|so", "7"]


def test_records_of_ids_pass_through(preprocess, tmp_path):
    flags = ("--json-keys", "ids", "--tokenizer", "pretokenized", "--vocab-size", 70001, "--eod-id", 0)
    preprocess("a.parquet", parquet({"ids": [[65535, 65536, 70000], [4]]}), *flags)
    assert [ids.tolist() for ids in IndexedCorpus(tmp_path / "out")] == [[65535, 65536, 70000, 0], [4, 0]]


def test_a_folder_gives_its_data_files_in_order_and_not_our_outputs(dragon, tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    for name, contents in {"sub/c.txt": "three", "b.csv": "text\ntwo", "a.jsonl": '{"text": "one"}'}.items():
        (tmp_path / name).write_text(contents)
    (tmp_path / "README.md").write_text("about")
    for _ in range(2):
        assert dragon("preprocess", "--input", tmp_path, "--output-prefix", tmp_path / "out.bin").status == 0
        assert documents_in(tmp_path) == ["one", "two", "three"]
    assert "README.md" in caplog.text


def test_the_output_does_not_depend_on_the_workers_or_on_where_a_file_is_cut(dragon, tmp_path, monkeypatch):
    monkeypatch.setattr("dragon_ms.data.ingest.records.PIECE_CHARS", 500)
    monkeypatch.setattr("dragon_ms.data.ingest.documents.PIECE_CHARS", 500)
    long, lines = prose(300), prose(400, seed=1).splitlines()
    (tmp_path / "a.txt").write_text(long, "utf-8")
    (tmp_path / "b.json").write_text(json.dumps([{"text": line} for line in lines], indent=1))
    tokenizer = HuggingFaceTokenizer.fit([long], 300)
    tokenizer.save(tmp_path / "bpe")
    outputs = []
    for workers in (1, 3):
        inputs = ("--input", tmp_path / "a.txt", tmp_path / "b.json", "--tokenizer", tmp_path / "bpe")
        dragon("preprocess", *inputs, "--append-eod", "--workers", workers, "--output-prefix", tmp_path / "out")
        outputs.append(outputs_in(tmp_path))
    assert outputs[0] == outputs[1]
    expected = [[*tokenizer.encode(document), tokenizer.eos_id] for document in (long, *lines)]
    assert [ids.tolist() for ids in IndexedCorpus(tmp_path / "out")] == expected


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_input(name, dragon, tmp_path):
    peaks = []
    for copies in (1, 2, 20):  # the first run only imports
        (tmp_path / name).write_text(json_lines(["word " * 1000] * 200) * copies)
        tracemalloc.start()
        dragon("preprocess", "--input", tmp_path / name, "--output-prefix", tmp_path / "out", "--workers", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


BAD_INPUTS = {
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b\n', "broken.jsonl, line 3: broken JSON"),
    "keys.jsonl": ('{"id": 1, "body": "a"}', "line 1: there is no key 'text'; the keys present are 'id', 'body'"),
    "list.jsonl": ('{"text": ["a"]}', "line 1: 'text' is ['a'], not text"),
    "ids.jsonl": ('{"text": [1, 2]}', "holds token ids, which need the tokenizer pretokenized"),
    "string.jsonl": ('"a"', "line 1: 'a' is not a JSON object"),
    "latin.jsonl": (b'{"text": "caf\xe9"}', "line 1: the byte 0xE9 after 'caf' is not UTF-8"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1: \\ud83d after '' is half of a character"),
    "low.jsonl": ('{"text": "\\udca9"}', "line 1: \\udca9 after '' is half of a character"),
    "low.json": ('[{"text": "\\udca9"}]', "line 1: \\udca9 after '' is half of a character"),
    "marked.csv": (b"\xef\xbb\xbftext\ncaf\xe9", "is not UTF-8. Fix the file there"),
    "ragged.tsv": ("id\ttext\n1\ta\tb", "In plain TSV, a cell holds no tab"),
    "paper.txt": (b"%PDF-1.7\n", "is a PDF document"),
    "texts.tar.gz": (gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "is a tar archive"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "page.jsonl": ("<!DOCTYPE html><html>", "is a web page"),
    "cyrillic.txt": ("жук and bee".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}\n', "cut.json, line 4: broken JSON"),
    "keys.csv": ("id;body\n1;a", "the keys present are 'id', 'body'"),
    "commas.csv": ("id,text\n1,a\n2,b, c", "commas.csv, line 3: 3 cells under a header of 2"),
    "quote.csv": ('text\na\n"b\nc', "quote.csv, line 3: broken CSV"),
    "twice.csv": ("text,text\na,b", "has 2 columns named 'text'"),
    "keys.parquet": (parquet({"body": ["a"]}), "the keys present are 'body'"),
    "cut.parquet": (parquet({"text": ["a"]})[:-9], "cut.parquet is cut short or damaged"),
    "lines.parquet": (JSONL, "is a JSON file, and not a Parquet table"),
    "cut.jsonl.gz": (gzip.compress(JSONL)[:-12], "cut.jsonl.gz is truncated or damaged"),
    "cut.txt.zst": (zstd(prose(99).encode())[:-12], "cut.txt.zst is truncated or damaged"),
    "sheet.csv": (b"PK\x03\x04...", "is a zip archive or an Office file"),
    "empty.txt": ("", "empty.txt holds no text"),
    "header.csv": ("id,text\n", "header.csv holds no text"),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_is_named_and_spares_the_old_corpus(name, preprocess, tmp_path):
    preprocess("good.txt", "the old corpus")
    before = outputs_in(tmp_path)
    outcome = preprocess(name, BAD_INPUTS[name][0])
    assert outcome.status == 2 and BAD_INPUTS[name][1] in outcome.err
    assert outputs_in(tmp_path) == before


def test_skip_bad_counts_broken_records(preprocess, tmp_path):
    summary = preprocess("a.jsonl", '{"text": "a"}\n{"te\n{"body": "x"}\n{"text": "b"}', "--skip-bad").out
    assert documents_in(tmp_path) == ["a", "b"]
    assert "skipped    2 bad" in summary and "a.jsonl, line 2: broken JSON" in summary


def test_the_output_never_replaces_the_input(preprocess, tmp_path):
    assert "would overwrite the input" in preprocess("out.bin", "my only copy").err
    assert outputs_in(tmp_path) == {"out.bin": b"my only copy"}


def command(source, folder, *flags):
    return [
        sys.executable,
        "-m",
        "dragon_ms",
        "preprocess",
        "--input",
        source,
        "--output-prefix",
        folder / "out",
        *flags,
    ]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_whole(stop, preprocess, tmp_path):
    os.mkfifo(tmp_path / "pipe.txt")
    partial = tmp_path / "out.bin.partial"
    with (
        subprocess.Popen(command(tmp_path / "pipe.txt", tmp_path)) as process,
        (tmp_path / "pipe.txt").open("w") as pipe,
    ):
        pipe.write("word " * 300_000)
        while partial.stat().st_size == 0:
            time.sleep(0.01)
        assert "Another process is writing" in preprocess("rival.txt", "text").err
        process.send_signal(stop)
        process.wait(60)
    assert set(outputs_in(tmp_path)) == ({partial.name} if stop == signal.SIGKILL else set())

    preprocess("a.txt", "afresh")
    assert documents_in(tmp_path) == ["afresh"] and set(outputs_in(tmp_path)) == {"out.bin", "out.idx"}


def test_a_full_disk_is_named_and_spares_the_old_corpus(preprocess, tmp_path):
    preprocess("good.txt", "the old corpus")
    before = outputs_in(tmp_path)
    (tmp_path / "large.txt").write_text("word " * 100_000)
    result = subprocess.run(
        command(tmp_path / "large.txt", tmp_path),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "Cannot write" in result.stderr and outputs_in(tmp_path) == before
