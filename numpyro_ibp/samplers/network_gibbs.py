"""The tuned sweep for a network. Its cost follows the links and the unknown pairs.

Each link is traced to a pair of features, which makes every update conjugate. A binary link is
traced by its first arrival in a unit of time, so that its pair is watched only until then; an
unknown pair is not watched at all. Nodes are coupled, and so are redrawn one after another.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Arrays, BySlot, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.likelihoods import network
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.conjugate import Gamma, positive
from numpyro_ibp.likelihoods.network import UNKNOWN, Graph
from numpyro_ibp.samplers.slots import Conditions


class Traced(NamedTuple):
    by_node: Array  # (nodes, slots + 1): the links that each node owes to each feature
    by_pair: Array  # (slots + 1, slots + 1): those from each feature to each
    unwatched: Array  # the same shape: Σ hᵢ hⱼᵀ over the time that pairs are not watched
    rest: Array  # (blocks, pairs): that time


def factors(parts: Parts[Array]) -> tuple[Array, Array]:
    """H and M."""
    Z = parts.Z
    A = parts.A
    V = parts.V
    offset = parts.offset
    between = parts.between
    assert V is not None and offset is not None and between is not None
    assert parts.row_factor is not None
    return network.amounts(Z * V, parts.row_factor), network.matrix(A, between, offset)


def _pick(uniform: Array, weights: Array) -> Array:
    """An index in each row. Running sums are a product here, which is far faster on a CPU."""
    sums = dot(weights, np.tri(weights.shape[1], dtype=weights.dtype).T)
    return ((sums >= uniform[:, None] * sums[:, -1:]) & (weights > 0)).argmax(1)


def trace_links(seed: Seed, graph: Graph, H: Array, M: Array) -> Traced:
    W = network.both_ways(M, graph.directed)
    seeds = rng.stream(seed)
    reach = dot(H, W.T)

    def visit(carry: Arrays, block: Arrays) -> tuple[Arrays, Array]:
        by_node, by_pair, unwatched = carry
        b, (i, j), x = block
        weights = H[i] * reach[j]
        rest = 1.0 * (x == UNKNOWN)
        if not graph.counted:
            rate = positive(weights.sum(1))
            u = rng.uniform(rng.fold(next(seeds), b), x.shape)
            arrival = jnp.minimum(-jnp.log1p(u * jnp.expm1(-rate)) / rate, 1)
            rest = jnp.where(x > 0, 1 - arrival, rest)

        def one_each(turn: Array, carry: Arrays) -> Arrays:
            u = rng.uniform(rng.fold(rng.fold(next(seeds), b), turn), (3, len(x)))
            first = _pick(u[0], weights)
            live = (x > turn).astype(H.dtype)
            second = _pick(u[1], W[first] * H[j])
            by_node = carry[0].at[i, first].add(live).at[j, second].add(live)
            if not graph.directed:
                back = u[2] * W[first, second] > M[first, second]
                first, second = jnp.where(back, second, first), jnp.where(back, first, second)
            return by_node, carry[1].at[first, second].add(live)

        counts = lax.fori_loop(0, x.max(), one_each, (by_node, by_pair))
        return (*counts, unwatched + dot((rest[:, None] * H[i]).T, H[j])), rest

    start: Arrays = jnp.zeros_like(H), jnp.zeros_like(M), jnp.zeros_like(M)
    blocks = jnp.arange(len(graph.values)), *map(jnp.asarray, (graph.ends, graph.values))
    (by_node, by_pair, unwatched), rest = lax.scan(visit, start, blocks)
    return Traced(by_node, by_pair, network.both_ways(unwatched, graph.directed), rest)


def _affinities(seed: Seed, H: Array, traced: Traced, laws: tuple[Gamma, Gamma, Gamma]) -> Array:
    """M, under the priors within a feature, between two, and of the background."""
    exposure = jnp.maximum(dot(H.T, H.sum(0) - H) - traced.unwatched, 0)
    slots = len(exposure) - 1
    kind = 1 - np.eye(slots + 1, dtype=int)
    kind[-1, -1] = 2
    shape, rate = (jnp.stack(each)[kind] for each in zip(*laws, strict=True))
    M = Gamma(shape + traced.by_pair, rate + exposure).draw(seed, exposure.shape)
    return network.matrix(jnp.diag(M)[:-1, None], M[:-1, :-1], M[-1, -1])


def _nodes(
    seed: Seed, graph: Graph, H: Array, M: Array, traced: Traced, given: Conditions[Gamma]
) -> tuple[Array, BySlot]:
    """H, node by node: which features it holds, with their weights, and then its activity."""
    counts, priors, _, odds, _ = given
    weights = priors.V
    activities = priors.row_factor
    seeds = rng.stream(seed)
    assert weights and activities
    slots = len(counts)
    owed = traced.by_node
    # Shapes are known in advance, so all random numbers are drawn outside the loop.
    shapes = (weights.shape + owed).at[:, -1].set(activities.shape + owed.sum(1))
    gammas = Gamma(shapes, jnp.ones(())).draw(next(seeds), H.shape)
    noise = jnp.where(owed[:, :-1] > 0, jnp.inf, rng.logistic(next(seeds), owed[:, :-1].shape))
    bars = jnp.log(rng.uniform(next(seeds), (len(H),)))
    log_factorials = jnp.asarray(special.gammaln(np.arange(slots + 1) + 1.0))
    rest = traced.rest.ravel()[graph.places]
    if graph.directed:
        rest = jnp.stack([rest * graph.outward, rest * ~graph.outward], 1)
        M = jnp.stack([M.T, M])
    else:
        rest = rest[:, None]
        M = (M + M.T)[None]

    def visit(carry: Arrays, chunk: Arrays) -> tuple[Arrays, None]:
        H, before, row, total, counts, unwatched = carry
        i, last, partners, rest = chunk
        H = H.at[before].set(row)  # a write after the reads would make XLA copy all of H
        unwatched += (rest[:, :, None] * H[partners]).sum(1)
        old = H[i]
        activity = H[i, -1]
        cost = (jnp.maximum(total - old - unwatched, 0)[:, :, None] * M).sum((0, 1))
        others = counts - (old[:-1] > 0)
        rate = weights.rate + activity * cost[:-1]
        free = (others == 0).sum()
        was = old[:-1] > 0
        logits = jnp.where(
            others > 0, odds.logits, odds.birth - odds.pooled * jnp.log(free + 1e-30)
        )
        gains = logits + weights.shape * jnp.log(weights.rate / rate)
        on = (gains + noise[i] > 0) | (noise[i] == jnp.inf)
        if odds.pooled:
            # Each free slot that the node takes leaves the rest a larger share of the odds.
            new, had = ((x & (others == 0)).sum() for x in (on, was))
            ratio = log_factorials[free - new] - log_factorials[free - had]
            ratio += (new - had) * jnp.log(free + 1e-30)
            on = jnp.where((others > 0) | (bars[i] < ratio), on, was)
        held = jnp.append(on * positive(gammas[i, :-1] / rate), 1)
        activity = jnp.maximum(gammas[i, -1] / (activities.rate + (held * cost).sum()), 1e-10)
        new = jnp.where(last, activity * held, old)
        counts = jnp.where(last, others + on, counts)
        return (H, i, new, total + (new - old), counts, ~last * unwatched), None

    last = jnp.append(graph.owner[1:] != graph.owner[:-1], True)
    start: Arrays = H, graph.owner[0], H[0], H.sum(0), counts, jnp.zeros(M.shape[:2])
    chunks = tuple(map(jnp.asarray, (graph.owner, last, graph.partners, rest)))
    H, i, row, _, counts, _ = lax.scan(visit, start, chunks)[0]
    return H.at[i].set(row), counts


def step(
    seed: Seed, graph: Graph, parts: Parts[Array], given: Conditions[Gamma]
) -> tuple[Parts[Array], BySlot]:
    H, M = factors(parts)
    seeds = rng.stream(seed)
    priors = given.priors
    assert priors.between and priors.offset
    traced = trace_links(next(seeds), graph, H, M)
    M = _affinities(next(seeds), H, traced, (priors.A, priors.between, priors.offset))
    H, counts = _nodes(next(seeds), graph, H, M, traced, given)
    Z = H[:, :-1] > 0
    activity = H[:, -1:]
    parts = parts._replace(Z=Z, V=positive(H[:, :-1] / activity), row_factor=activity)
    return parts._replace(A=jnp.diag(M)[:-1, None], between=M[:-1, :-1], offset=M[-1, -1]), counts
