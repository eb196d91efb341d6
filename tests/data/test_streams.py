import json

import numpy as np
import pytest

from dragon_ms.config import parse_config
from dragon_ms.data import open_data
from dragon_ms.errors import ConfigError, DataError
from tests.data.corpora import megatron, opened, settings, text, write_corpus


def streams(length):
    return {"tbptt_chunk_size": 4, "tbptt_persist_across_steps": True, "min_logical_block_size": length}


@pytest.fixture
def counting_text(tmp_path):
    def open_text(tokens, length, **keys):
        (tmp_path / "count.txt").write_text(" ".join(map(str, range(tokens + 1))))
        loader = text(tmp_path / "count.txt", train_split_ratio=1)
        return opened(
            loader, tokenizer={"type": "pretokenized"}, vocab_size=tokens + 1, training=streams(length), **keys
        )

    return open_text


def joined(train, steps):
    """Each row over several steps."""
    batches = [train.batch(step) for step in steps]
    return {name: np.hstack([batch[name] for batch in batches]) for name in batches[0]}


def assert_one_stream_a_row(rows):
    time = np.arange(rows["labels"].shape[1])
    assert (rows["input_ids"] == rows["input_ids"][:, :1] + time).all()
    assert (rows["labels"] == rows["input_ids"] + 1).all()
    assert (rows["position_ids"] == time).all() and (rows["resets"] == (time == 0)).all()


def test_text_streams_are_disjoint_and_an_epoch_reads_each_once(counting_text):
    train = counting_text(12 * 25 + 7, 20).train  # 20 rounds up to 24, and a stream has one more token
    assert (train.steps_per_stream, train.steps_per_epoch) == (3, 9)
    orders = []
    for epoch in range(3):
        groups = [joined(train, range(first, first + 3)) for first in range(9 * epoch + 1, 9 * epoch + 10, 3)]
        for rows in groups:
            assert_one_stream_a_row(rows)
        orders.append(tuple(np.concatenate([rows["input_ids"][:, 0] for rows in groups])))
        assert sorted(orders[-1]) == list(range(0, 300, 25))
    assert len(set(orders)) == 3


def test_a_last_batch_is_filled_with_other_streams(counting_text):
    train = counting_text(5 * 17, 16).train
    firsts = [set(train.batch(step)["input_ids"][:, 0]) for step in (1, 3)]
    assert train.steps_per_epoch == 4 and list(map(len, firsts)) == [4, 4] and len(firsts[0] | firsts[1]) == 5


def test_a_stream_is_no_longer_than_the_text_and_repeated_rows_are_warned_of(counting_text, caplog):
    train = counting_text(45, 1000).train
    assert train.steps_per_stream == 5 and "holds only 1 streams of 40 tokens" in caplog.text
    assert_one_stream_a_row(joined(train, range(6, 11)))


@pytest.mark.parametrize(("tokens", "windows"), [(9999, 16), (4 * 41, 5), (40, 2)])
def test_streams_are_by_default_as_long_as_the_data_allows(counting_text, tmp_path, tokens, windows):
    assert counting_text(tokens, None).train.steps_per_stream == windows
    loader = megatron([write_corpus(tmp_path / "c", [np.arange(max(tokens, 65))])], (0, 0, 0))
    assert opened(loader, vocab_size=9999, training=streams(None)).train.steps_per_stream == windows


def test_streams_of_one_window_are_refused_unless_a_run_began_so(counting_text, tmp_path):
    with pytest.raises(ConfigError, match=r"would carry nothing.*min_logical_block_size to 16"):
        counting_text(99, 8)
    with pytest.raises(ConfigError, match=r"would carry nothing.*too short"):
        counting_text(12, None)
    config = parse_config(settings({"type": "MockDataLoader"}, vocab_size=9, training=streams(None)))
    assert open_data(config, saved_identity={"stream length": 8}).identity["stream length"] == 8


def test_another_stream_length_stops_a_resume(counting_text):
    with pytest.raises(DataError, match="stream length was 16, and is 24"):
        counting_text(200, 24).check_resume(counting_text(200, 16).identity)


def test_records_of_one_length_are_the_streams_and_later_epochs_reach_their_ends(tmp_path):
    records = "".join(json.dumps({"ids": list(range(20 * i, 20 * i + 20))}) + "\n" for i in range(10))
    (tmp_path / "ids.jsonl").write_text(records)
    loader = text(tmp_path / "ids.jsonl", format="jsonl", sequence_field="ids")
    train = opened(loader, vocab_size=200, training=streams(64)).train
    rows = joined(train, [1, 2])
    assert_one_stream_a_row(rows)
    assert train.steps_per_stream == 2 and not (rows["input_ids"][:, 0] % 20).any()
    later = [joined(train, [step, step + 1]) for step in range(7, 201, 2)]
    assert all((rows["input_ids"][:, 0] // 20 == rows["labels"][:, -1] // 20).all() for rows in later)
    assert {label for rows in later for label in rows["labels"].ravel()} == {n for n in range(180) if n % 20}


def test_megatron_streams_are_disjoint_and_keep_the_blend(tmp_path):
    small, large = (
        write_corpus(tmp_path / str(first), [first + np.arange(32 * n + 1)]) for first, n in ((0, 9), (500, 25))
    )
    data = opened(megatron([1, small, 3, large], (128, 0, 0)), vocab_size=2000, training=streams(32))
    assert data.train.steps_per_epoch == 32 and "Streams: 32 tokens, read over 4 steps" in data.describe()
    groups = [joined(data.train, range(first, first + 4)) for first in range(1, 33, 4)]
    for rows in groups:
        assert_one_stream_a_row(rows)
    inputs = np.concatenate([rows["input_ids"].ravel() for rows in groups])
    assert len(set(inputs)) == 128 * 8 and (inputs < 500).mean() == 0.25


def test_a_document_that_ends_with_a_window_clears_the_next_steps_memory(tmp_path):
    prefix = write_corpus(tmp_path / "one", [np.where(np.isin(np.arange(25), [7, 10]), 1, 5)])
    loader = megatron([prefix], (3, 0, 0), eod=1, reset_attention_mask=True, reset_position_ids=True)
    rows = joined(opened(loader, batch_size=1, vocab_size=9, training=streams(24)).train, [1, 2, 3])
    assert np.flatnonzero(rows["resets"][0]).tolist() == [0, 8, 11]
    assert rows["position_ids"][0].tolist() == [*range(8), *range(3), *range(13)]
