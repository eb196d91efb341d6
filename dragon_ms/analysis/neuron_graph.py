"""The graph in which neuron i points to neuron j where (decoder encoder)[i, j] exceeds a threshold.

That entry says how strongly i's output in one layer drives j in the next. The whole matrix is never held.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sknetwork.clustering import Louvain, get_modularity

from dragon_ms.errors import DragonError

EDGES_A_NEURON = 16
MOST_EDGES = 1 << 22
_ENTRIES_A_BLOCK = 1 << 24
_MAP_CELLS = 160


class Edges(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class Graph:
    degrees: np.ndarray
    """Edges into and out of each neuron."""
    modularity: float
    communities: int
    """Among the neurons that have an edge."""
    edge_map: np.ndarray
    """The edges between groups of those neurons, which are sorted by community and then by degree."""

    @property
    def isolated_share(self) -> float:
        return float(np.mean(self.degrees == 0))


@dataclass(frozen=True)
class Wiring:
    """A model's graph, and two random ones with as many edges."""

    threshold: float
    edges: int
    model: Graph
    shuffled: Graph
    """From the same weights in random places. Any product of low rank has some structure, and this shows how much."""
    uniform: Graph
    """Every edge equally likely."""


def study_wiring(decoder: np.ndarray, encoder: np.ndarray, threshold: float | None = None, seed: int = 0) -> Wiring:
    """For `decoder` [H, N, D] and `encoder` [H, D, N]. Without a threshold, the strongest few edges a neuron stay."""
    outputs, inputs = decoder.reshape(-1, decoder.shape[2]), np.concatenate(encoder, axis=1)
    if not (np.isfinite(outputs).all() and np.isfinite(inputs).all()):
        raise DragonError("The weights hold infinities or NaN, so they have no graph.")
    neurons, rng = len(outputs), np.random.default_rng(seed)
    usual = min(EDGES_A_NEURON * neurons, neurons**2 // 8, MOST_EDGES)
    edges, cut = strongest_edges(outputs, inputs, usual if threshold is None else MOST_EDGES, threshold or 0.0)
    if threshold is not None and cut > threshold:
        raise DragonError(f"A threshold of {threshold:g} keeps over {MOST_EDGES:,} edges. Choose one above {cut:.3g}.")
    count = len(edges.sources)
    if count == 0:
        raise DragonError(f"No two neurons are joined more strongly than {cut:g}, so the graph has no edges.")
    outputs, inputs = (rng.permutation(weight.ravel()).reshape(weight.shape) for weight in (outputs, inputs))
    baselines = strongest_edges(outputs, inputs, count, floor=-np.inf)[0], _uniform_edges(neurons, count, rng)
    return Wiring(cut, count, *(_describe(each, neurons, rng) for each in (edges, *baselines)))


def strongest_edges(outputs: np.ndarray, inputs: np.ndarray, count: int, floor: float) -> tuple[Edges, float]:
    """The `count` largest entries of `outputs @ inputs` above `floor` and off the diagonal, and their threshold."""
    neurons, threshold = len(outputs), floor
    places, strengths = np.zeros(0, np.int64), np.zeros(0, np.float32)
    rows_a_block = max(_ENTRIES_A_BLOCK // neurons, 1)
    for first in range(0, neurons, rows_a_block):
        block = outputs[first : first + rows_a_block] @ inputs
        np.fill_diagonal(block[:, first:], -np.inf)
        block = block.ravel()
        threshold = _raised(threshold, np.concatenate((strengths, block[block > threshold])), count)
        stays, enters = strengths > threshold, np.flatnonzero(block > threshold)
        places = np.concatenate((places[stays], first * neurons + enters))
        strengths = np.concatenate((strengths[stays], block[enters]))
    return Edges(*np.divmod(places, neurons)), threshold


def _raised(threshold: float, strengths: np.ndarray, count: int) -> float:
    if len(strengths) <= count:
        return threshold
    strengths.partition(-count - 1)
    return float(strengths[-count - 1])


def _uniform_edges(neurons: int, count: int, rng: np.random.Generator) -> Edges:
    pairs = rng.choice(neurons * (neurons - 1), count, replace=False, shuffle=False)
    sources, steps = np.divmod(pairs, neurons - 1)
    return Edges(sources, (sources + steps + 1) % neurons)


def find_communities(links: sparse.csr_matrix, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Each node's community in a symmetric graph, by Louvain's search, and Newman's modularity of them."""
    seed = int(rng.integers(2**31))
    search = Louvain(
        modularity="newman", shuffle_nodes=True, random_state=seed, return_probs=False, return_aggregate=False
    )
    communities = search.fit_predict(links)
    return communities, float(get_modularity(links, communities))


def _describe(edges: Edges, neurons: int, rng: np.random.Generator) -> Graph:
    directed = sparse.csr_matrix((np.ones(len(edges.sources)), edges), (neurons, neurons))
    links = (directed + directed.T).tocsr()
    degrees = np.bincount(np.concatenate(edges), minlength=neurons)
    communities, modularity = find_communities(links, rng)
    joined = np.flatnonzero(degrees)
    sizes = np.bincount(communities)[communities[joined]]
    order = joined[np.lexsort((-degrees[joined], communities[joined], -sizes))]
    side, cell = max(min(_MAP_CELLS, len(order)), 1), np.zeros(neurons, np.int64)
    cell[order] = np.arange(len(order)) * side // max(len(order), 1)
    edge_map = np.bincount(cell[edges.sources] * side + cell[edges.targets], minlength=side**2).reshape(side, side)
    return Graph(degrees, modularity, len(set(communities[joined].tolist())), edge_map)
