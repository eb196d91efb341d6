import itertools
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from dragon_ms.analysis.neuron_graph import find_communities, strongest_edges, study_wiring
from dragon_ms.errors import DragonError

LARGE_MODEL = """
import numpy as np
from dragon_ms.analysis.neuron_graph import study_wiring
decoder, encoder = np.random.default_rng(0).standard_normal((2, 4, 256, 8192), np.float32)
edges = study_wiring(decoder.transpose(0, 2, 1), encoder).edges
print(edges, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""


def symmetric(pairs, nodes):
    directed = sparse.csr_matrix((np.ones(len(pairs)), np.transpose(pairs)), (nodes, nodes))
    return directed + directed.T


def random_weights(heads=2, neurons=50, width=8):
    decoder, encoder = np.random.default_rng(0).standard_normal((2, heads, width, neurons), np.float32)
    return decoder.transpose(0, 2, 1), encoder


@pytest.mark.parametrize(("count", "floor"), [(1, 0), (300, 0), (300, 20), (10**6, 2)])
def test_blocks_give_the_edges_of_the_whole_matrix(count, floor, monkeypatch):
    monkeypatch.setattr("dragon_ms.analysis.neuron_graph._ENTRIES_A_BLOCK", 700)
    outputs, inputs = np.random.default_rng(0).integers(-9, 10, (2, 100, 6)).astype(np.float32) / 2  # exact, with ties
    whole = outputs @ inputs.T
    np.fill_diagonal(whole, -np.inf)
    edges, threshold = strongest_edges(outputs, inputs.T, count, floor)
    assert threshold == max(floor, np.sort(whole, None)[::-1][min(count, whole.size - 1)])
    np.testing.assert_array_equal(edges, np.nonzero(whole > threshold))


def test_the_graph_is_the_decoder_times_the_encoder_over_all_heads():
    decoder, encoder = random_weights()
    joined = np.einsum("hnd,gdm->hngm", decoder, encoder).reshape(100, 100) > 4
    np.fill_diagonal(joined, False)
    wiring = study_wiring(decoder, encoder, threshold=4)
    assert wiring.model.degrees.tolist() == (joined.sum(0) + joined.sum(1)).tolist()
    for graph in (wiring.model, wiring.shuffled, wiring.uniform):
        assert graph.degrees.sum() / 2 == graph.edge_map.sum() == wiring.edges == joined.sum()


def test_a_ring_of_cliques_has_its_known_communities_and_modularity():
    pairs = [(6 * i + a, 6 * i + b) for i in range(10) for a, b in itertools.combinations(range(6), 2)]
    links = symmetric([*pairs, *((6 * i, (6 * i + 7) % 60) for i in range(10))], 61)
    communities, modularity = find_communities(links, np.random.default_rng(0))
    assert len(set(communities)) == 11 and (communities[:60].reshape(10, 6).std(1) == 0).all()
    assert modularity == pytest.approx(15 / 16 - 1 / 10)


def test_planted_modules_stand_out_from_both_baselines():
    decoder, encoder = random_weights(neurons=512, width=32)
    own_directions = np.arange(1024).reshape(2, 512, 1) % 8 == np.arange(32) // 4
    wiring = study_wiring(decoder * own_directions, encoder * own_directions.transpose(0, 2, 1))
    assert wiring.edges == 16 * 1024 and wiring.model.modularity > 0.86
    assert wiring.uniform.modularity < wiring.shuffled.modularity < 0.5


def test_the_search_is_seeded():
    first, second = (study_wiring(*random_weights()).uniform for _ in range(2))
    assert first.modularity == second.modularity and (first.edge_map == second.edge_map).all()


@pytest.mark.parametrize(
    ("scale", "threshold", "message"),
    [(0, None, "has no edges"), (1, 99, "has no edges"), (np.nan, None, "NaN"), (1, 0, "Choose one above")],
)
def test_weights_without_a_usable_graph_are_named(scale, threshold, message, monkeypatch):
    monkeypatch.setattr("dragon_ms.analysis.neuron_graph.MOST_EDGES", 2000)
    decoder, encoder = random_weights()
    with pytest.raises(DragonError, match=message):
        study_wiring(scale * decoder, encoder, threshold)


@pytest.mark.slow
def test_32768_neurons_fit_in_600_mib():
    edges, peak_mib = map(float, subprocess.check_output([sys.executable, "-c", LARGE_MODEL]).split())
    assert edges > 15 * 32768 and peak_mib < 600
