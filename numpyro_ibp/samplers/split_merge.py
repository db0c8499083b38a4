"""Exact moves on whole features of the linear-Gaussian model: split, merge and change of basis.

A move takes two slots j and k, and gives each row the label z_j + 2 z_k. It proposes new labels,
and then both features and the offset from their conditional law. One Metropolis test covers all.

- A split deals j's rows among the labels 1, 2 and 3, and a merge is its reverse. As in Jain and
  Neal's sampler the deal comes from a launch state, here a few rounds of EM from two random rows,
  but every row is dealt at once.
- An exclusive-or replaces z_j by z_j ⊕ z_k, which undoes a sum or a difference of two features.
- A complement replaces z_j by 1 − z_j, and needs a free offset.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import log_softmax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Scalar, Seed
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales, inverse_root
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.process.special import log_rising_ratio
from numpyro_ibp.samplers import blocks, shear

SPLIT, MERGE, EXCLUSIVE_OR, COMPLEMENT = range(4)
_LAUNCH_ROUNDS = 3  # the first only hands on two rows' labels, and each costs a pass over X
_DESIGN = np.array([[0, 0, 1], [1, 0, 1], [0, 1, 1], [1, 1, 1]], np.float32)  # by label
State = tuple[Factors, Array, Array]  # with the slots' counts and the total squared residual


def default_rate(cells: int) -> float:
    """Moves an iteration, and shears. Each costs about a sweep once the data outgrows the cache."""
    return float(np.clip(5e3 / cells, 0.01, 0.25))


def step(
    seed: Seed,
    data: Data,
    state: State,
    scales: Scales,
    odds: SlotOdds,
    shard: Shard,
    rate: Scalar,
) -> State:
    """Try `rate` moves on average. Auxiliary weights in `odds` are stale afterwards."""

    def visit(i: Array, state: State) -> State:
        return _move(rng.fold(seed, i), data, state, scales, odds, shard)

    # Unlike a branch that is not taken, a loop of no turns does not copy Z.
    turns = (rate + rng.uniform(seed)).astype(int)
    return lax.fori_loop(0, turns, visit, state) if len(state[1]) > 1 else state


def _pair_weights(kind: Array, counts: Array, A: Array) -> Array:
    """The chance of each (j, k)."""
    used = counts > 0
    alike = shear.likeness(counts, A)
    weights = jnp.where(kind == SPLIT, ~used, jnp.where(kind == COMPLEMENT, 1, alike))
    weights = jnp.where(used[:, None] & ~np.eye(len(A), dtype=bool), weights, 0)
    return weights / weights.sum()


def _log_prior(counts: Array, pair: Array, odds: SlotOdds, num_rows: int) -> Array:
    """The log odds of the pair's counts against two empty slots, but for pooling."""
    later = jnp.maximum(counts - 1, 0)
    if odds.shapes is None:
        rest = later * odds.logits[pair]
    else:
        a, b = odds.shapes
        rest = -log_rising_ratio(1 + a, (num_rows - later - 2) + (b - a), later)
    return jnp.where(counts > 0, odds.birth[pair] + rest, 0).sum(-1)


def _move(
    seed: Seed, data: Data, state: State, scales: Scales, odds: SlotOdds, shard: Shard
) -> State:
    (Z, A, offset), counts, error = state
    seeds = rng.stream(seed)
    rows, slots = Z.shape
    size = 2 if scales.offset is None else 3
    design = jnp.asarray(_DESIGN[:, :size], A.dtype)
    observed = data.observed
    which, flip, bar = rng.uniform(next(seeds), (3,))
    kind = (which * (size + 1)).astype(int)
    dealing = kind <= MERGE

    chances = _pair_weights(kind, counts, A)
    race = chances / -jnp.log(rng.uniform(next(seeds), chances.shape))
    pair = jnp.stack(jnp.divmod(race.argmax(), slots))
    old = dot(Z[:, pair], jnp.array([1.0, 2.0])).astype(int)
    union = old > 0

    # Y is what the pair and a free offset have to explain, times each cell's precision.
    def rest(X: Array, Z: Array, observed: Array | None, real: Array) -> Array:
        Y = X - dot(Z, A.at[pair].set(0)) - (offset if scales.offset is None else 0)
        return Y * real[:, None] if observed is None else Y * observed

    real = shard.real(jnp.ones(rows, bool), False)
    Y = blocks.row_by_row(rest, data.X, Z, observed, real)
    ridge = (scales.noise / jnp.array([scales.feature, scales.feature, scales.offset][:size])) ** 2
    centre = jnp.outer(np.arange(size) == 2, scales.offset_loc + jnp.zeros_like(offset))

    def conditional(members: Array) -> tuple[Array, Array, Array]:
        """Given each label's (4, rows) members: the mean, covariance root and labels' sizes."""
        sizes = members.sum(1)
        cells = sizes[:, None] if observed is None else dot(members, observed)
        sizes, cells, sums = shard.sum((sizes, cells, dot(members, Y)))
        root = inverse_root((cells.T[..., None, None] * _outers(design)).sum(1), ridge)
        pull = (dot(design.T, sums) + ridge[:, None] * centre).T
        return (root * (root * pull[:, None]).sum(2, keepdims=True)).sum(1).T, root, sizes

    def launch(_: Array, members: Array) -> Array:
        mean, _, sizes = conditional(members)
        means = dot(design, mean)
        norms = (means**2).sum(1, keepdims=True) if observed is None else dot(means**2, observed.T)
        logits = (dot(means, Y.T) - norms / 2) / scales.noise**2 + jnp.log(sizes + 1)[:, None]
        # The floor keeps every deal possible, and so every merge.
        shares = jnp.exp(log_softmax(logits[1:], axis=0)) + 1e-6
        return members.at[1:].set(union * shares / shares.sum(0))

    # The launch sees only the union, so a split and its merge have the same one.
    noise = rng.uniform(shard.own(next(seeds)), (3, rows))
    scores = noise[:2] * union
    anchors = union & (scores == shard.gather(scores.max(1)).max(0)[:, None])
    members = jnp.vstack([shard.real(~union, False), anchors, jnp.zeros(rows)])
    shares = lax.fori_loop(0, dealing * _LAUNCH_ROUNDS, launch, members)

    dealt = 1 + (noise[2] > shares[1]) + (noise[2] > shares[1] + shares[2]).astype(int)
    dealt = jnp.where((flip < 0.5) & (dealt < 3), 3 - dealt, dealt)
    options = jnp.stack([union * dealt, union, old ^ (old >> 1), old ^ 1])
    labels = jnp.stack([old, options[kind]])
    members = (labels[:, None] == np.arange(4)[:, None]) & real
    members = members.astype(A.dtype)
    # Either slot may take either part, so a deal has two ways to come about.
    apart = members[(kind == SPLIT).astype(int), 1:]
    ways = jnp.stack([shares[1:], shares[np.array([2, 1, 3])]])
    ways = shard.sum(jnp.where(apart > 0, jnp.log(ways), 0).sum((1, 2)))
    log_deal = jnp.logaddexp(ways[0], ways[1]) - np.log(2)

    # Testing a draw, and not the marginal likelihood, spares float32 a difference of huge terms.
    means, roots, sizes = jax.vmap(conditional)(members)
    draw = rng.normal(next(seeds), (A.shape[1], size, 1))
    present = jnp.vstack([jnp.where(counts[pair, None] > 0, A[pair], 0), offset])[:size]
    values = jnp.stack([present, means[1] + scales.noise * (roots[1] * draw).sum(1).T])
    fitted = dot(design, values)

    def errors(Y: Array, observed: Array | None, *labels: Array) -> list[Array]:
        Y = Y if observed is None else Y / jnp.where(observed > 0, observed, 1)
        before, after = ((Y - fitted[i][labels[i]]) ** 2 for i in range(2))
        return [(x if observed is None else x * observed).sum(1) for x in (after - before, after)]

    by_row = blocks.row_by_row(errors, Y, observed, *labels)
    change, total = shard.sum([shard.real(x).sum() for x in by_row])

    surprise = _whitened(roots, (values - means).swapaxes(1, 2)) ** 2
    squares = (ridge[:, None] * (values - centre) ** 2).sum(1) - surprise.sum(2)
    volumes = jnp.log(jnp.diagonal(roots, axis1=2, axis2=3)).sum(2)
    held = dot(sizes, design[:, :2])
    sides = (volumes - squares / (2 * scales.noise**2)).sum(1)
    sides += _log_prior(held, pair, odds, shard.num_rows)

    new_counts = counts.at[pair].set(held[1].astype(counts.dtype))
    new_A = A.at[pair].set(values[1, :2])
    back = _pair_weights(jnp.where(dealing, 1 - kind, kind), new_counts, new_A)
    free = jnp.maximum((counts == 0).sum(), (new_counts == 0).sum())
    birth = -log_deal - (jnp.log(free) if odds.pooled else 0)
    log_ratio = (
        sides[1]
        - sides[0]
        - change / (2 * scales.noise**2)
        + jnp.log(back[*pair] / chances[*pair])
        + jnp.where(dealing, (1 - 2 * kind) * birth, 0)
    )
    # With no pair to choose, or a slot wrongly left empty, the ratio is NaN or zero.
    accept = jnp.log(bar) < log_ratio

    columns = (labels[accept.astype(int), :, None] >> np.arange(2)) & 1
    Z = Z.at[:, pair].set(shard.real(columns).astype(Z.dtype))
    new = new_A, offset if size == 2 else values[1, 2], new_counts, total
    A, offset, counts, error = (
        jnp.where(accept, x, y) for x, y in zip(new, (A, offset, counts, error), strict=True)
    )
    return Factors(Z, A, offset), counts, error


def _outers(design: Array) -> Array:
    return design[:, :, None] * design[:, None]


def _whitened(root: Array, x: Array) -> Array:
    """The solution y of rootᵀ y = x, for small lower triangular roots."""
    solved: dict[int, Array] = {}
    for i in reversed(range(x.shape[-1])):
        later = sum(root[..., j, i] * y for j, y in solved.items())
        solved[i] = (x[..., i] - later) / root[..., i, i]
    return jnp.stack(list(solved.values()), -1)
