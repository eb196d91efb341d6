"""With `sizes` unset, a run reads each corpus pass after pass."""

import numpy as np
import pytest

from dragon_ms.config import parse_config
from dragon_ms.data import batch_hash, build_dataset, open_data
from tests.data.corpora import GOLDEN, megatron, opened, settings, write_corpus

UNSET = (None, None, None)
WEB, CODE = GOLDEN / "web_u16", GOLDEN / "code_i32"


def numbered(prefix, first, tokens, documents):
    """A corpus in which no token comes twice."""
    return write_corpus(prefix, np.array_split(first + np.arange(tokens), documents))


def train_of(data_path, sizes=UNSET, **keys):
    return opened(megatron(data_path, sizes), vocab_size=131072, **keys).train


def inputs(train, steps):
    return np.concatenate([train.batch(step)["input_ids"] for step in range(1, steps + 1)])


@pytest.mark.parametrize("documents", [1, 7])
@pytest.mark.parametrize("weights", [[], [None], [None, None], [9, 1], [1, 9]], ids=str)
def test_each_corpus_is_read_to_its_end_before_it_repeats_and_then_in_a_new_order(weights, documents, tmp_path):
    corpora = [(0, 203), (1000, 1501)][: len(weights) or 1]
    prefixes = [numbered(tmp_path / str(first), first, tokens, documents) for first, tokens in corpora]
    path = [entry for pair in zip(weights, prefixes, strict=False) for entry in pair if entry] or [1, *prefixes]
    rows = inputs(train_of(path), 1600)
    for first, tokens in corpora:
        own = rows[(rows[:, 0] >= first) & (rows[:, 0] < first + tokens)].ravel() - first
        counts, orders = np.zeros(tokens, int), set()
        for sample in own.reshape(-1, 8):
            counts[sample] += 1
            # One sample holds the end of a pass and the start of the next, where a token may stand twice.
            counts[sample] += np.count_nonzero(sample[:, None] == sample, 1) - 1
            assert counts.max() - counts.min() <= 1 or np.count_nonzero(counts == counts.min()) <= 8
        for number in range(3):
            orders.add(tuple(own[number * tokens + 16 :][:80] // 16))
        assert counts.min() >= 3 and len(orders) == 3
    if weights and weights[0]:
        assert abs(np.count_nonzero(rows[:, 0] < 1000) - len(rows) * weights[0] / 10) <= 1


@pytest.mark.parametrize("path", [[WEB], [WEB, CODE], [4, WEB, 3, CODE], [3, WEB, 7, CODE]], ids=len)
def test_the_first_epoch_is_megatrons(path):
    # Megatron's dataset of as many samples as the corpora hold. The last two blends read CODE more than once.
    train = train_of(path)
    stated = train_of(path, (574 if len(path) == 1 else 574 + 437, 0, 0))
    assert train.steps_per_epoch == (143 if len(path) == 1 else 253 if len(path) == 4 else 252)
    assert np.array_equal(inputs(train, stated.steps_per_epoch), inputs(stated, stated.steps_per_epoch))


@pytest.mark.parametrize("path", [[WEB], [WEB, CODE], [1, WEB, 1, CODE], [1, WEB, 99, CODE]], ids=len)
def test_a_longer_run_changes_no_earlier_batch(path):
    steps = [1, 140, 144, 253, 254, 300, 600, 1100]
    far = train_of(path)
    far.batch(20_000)
    assert [batch_hash(far.batch(step)) for step in steps] == [batch_hash(train_of(path).batch(step)) for step in steps]


def test_a_corpus_shorter_than_a_sample_keeps_its_weight(tmp_path):
    rows = inputs(train_of([1, numbered(tmp_path / "a", 0, 3, 1), 3, numbered(tmp_path / "b", 10, 99, 3)]), 100)
    assert np.count_nonzero(rows[:, 0] < 10) == 100 and np.ptp(np.bincount(rows[rows < 10])) <= 1


def test_streams_come_in_a_new_order_too(tmp_path):
    training = {"tbptt_chunk_size": 8, "tbptt_persist_across_steps": True, "min_logical_block_size": 16}
    train = train_of([numbered(tmp_path / "a", 0, 16 * 8 + 1, 1)], training=training)
    first, second = np.split(inputs(train, 8), 2)
    assert len(set(first.ravel())) == len(set(second.ravel())) == 128 and not np.array_equal(first // 16, second // 16)


def test_a_corpus_that_is_listed_twice_or_copied_has_both_shares_and_gives_its_samples_once(tmp_path):
    a, copy = (numbered(tmp_path / name, 0, 2001, 9) for name in ("a", "copy"))
    b = numbered(tmp_path / "b", 5000, 2001, 9)
    for written, meant in [([a, f"{a}.bin", b], [2, a, 1, b]), ([1, a, 2, b, 1, copy], [1, a, 1, b]), ([a, copy], [a])]:
        rows, expected = (build_dataset(megatron(path, UNSET)).take(np.arange(240)) for path in (written, meant))
        assert np.array_equal(rows["labels"], expected["labels"]) and len(set(rows["labels"][:, 0])) == 240


@pytest.mark.parametrize("weights", [(), (1,)])
@pytest.mark.parametrize(("sizes", "saved"), [((300, 0, 0), None), (UNSET, {})])
def test_stated_sizes_and_a_run_of_the_first_version_keep_each_entry_apart(sizes, saved, weights, tmp_path):
    """As megatron-core does, for which a corpus listed twice is two corpora of one shape."""
    a, twin, b = (numbered(tmp_path / name, first, 2001, 9) for name, first in [("a", 0), ("t", 10_000), ("b", 5000)])
    blends = ([entry for prefix in (a, second, b) for entry in (*weights, prefix)] for second in (a, twin))
    configs = (parse_config(settings(megatron(blend, sizes), vocab_size=20_000)) for blend in blends)
    listed_twice, apart = (inputs(open_data(config, saved_identity=saved).train, 70) for config in configs)
    assert np.array_equal(listed_twice, apart % 10_000)
