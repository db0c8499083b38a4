"""`IBP_ELBO`'s gradient beside the exact sum, for the tests and the benchmark."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import log_density

from numpyro_ibp import IBP, IBP_ELBO, AutoIBP, BetaProcess, FiniteIBP, GaussianFactors
from tests.approximate import tiny

A, X, SIZE = jnp.asarray(tiny.A), tiny.X, {"num_rows": 3, "truncation": 2}
NODES, MASSES = np.polynomial.hermite_e.hermegauss(12)
MASSES = MASSES / MASSES.sum()


def _observe(mean):
    numpyro.sample("X", dist.Normal(mean, 0.5).to_event(2), obs=X)


def learned_beta(batch=None):
    beta = jnp.exp(numpyro.sample("s", dist.Normal()))
    Z = numpyro.sample("Z", IBP(0.7, beta, discount=0.3, **SIZE))
    numpyro.sample("X", GaussianFactors(Z, A, beta), obs=np.where(X > 1, np.nan, X))


def counts_by_column(batch=None):
    Z = numpyro.sample("Z", FiniteIBP(1.0, **SIZE))
    with numpyro.plate("columns", 2, dim=-2), numpyro.plate("rows", 3):
        numpyro.sample("X", dist.Poisson((Z @ A).T + 0.3), obs=np.array([[2, 0, 1], [0, 3, 0]]))


def network(batch=None):
    Z = numpyro.sample("Z", IBP(0.7, **SIZE))
    numpyro.sample("X", dist.Bernoulli(logits=Z @ A @ Z.T - 1.1).to_event(2), obs=np.tri(3))


def minibatch(batch=None):
    Z = numpyro.sample("Z", IBP(0.7, **SIZE))
    with numpyro.plate("rows", 3, subsample_size=batch):
        mean = numpyro.subsample(Z, event_dim=1) @ A
        cells = numpyro.subsample(jnp.asarray(X), event_dim=1)
        numpyro.sample("X", dist.StudentT(3.0, mean, 0.5).to_event(1), obs=cells)


def local_minibatch(batch=None):
    logits = numpyro.sample("s", dist.Normal()) + jnp.array([0.5, -1.0])
    with numpyro.plate("rows", 3, subsample_size=batch) as index:
        Z = numpyro.sample("Z", dist.Bernoulli(logits=logits).to_event(1))
        numpyro.sample("X", dist.Normal(Z @ A, 0.5).to_event(1), obs=jnp.asarray(X)[index])


def two_matrices(batch=None):
    Z = numpyro.sample("Z", IBP(0.7, **SIZE))
    Y = numpyro.sample("Y", IBP(0.7, num_rows=2, truncation=2))
    _observe(Z @ Y.T)


def levels(batch=None):
    Z = numpyro.sample("Z", IBP(0.7, **SIZE))
    V = numpyro.sample("V", dist.Binomial(2, 0.4).expand([3, 1]).to_event(2))
    _observe((Z * V) @ A)


def matrix_under_matrix(batch=None):
    Y = numpyro.sample("Y", dist.Bernoulli(0.3))
    _observe(numpyro.sample("Z", IBP(0.5 + 2 * Y, **SIZE)) @ A)


def batch_of_matrices(batch=None):
    with numpyro.plate("groups", 2):
        Z = numpyro.sample("Z", IBP(np.array([0.4, 2.0]), num_rows=3, truncation=1))
    _observe(Z[..., 0].T @ A)


def masked_prior(batch=None):
    _observe(numpyro.sample("Z", IBP(0.7, **SIZE).mask(np.array(True))) @ A)


def weights_and_bernoulli(batch=None):
    logits = numpyro.sample("s", BetaProcess(2.0, truncation=1, as_logits=True))
    Z = numpyro.sample("Z", dist.Bernoulli(logits=logits).expand([3, 2]).to_event(2))
    _observe(Z @ A)


MODELS = {
    model.__name__: model
    for model in (
        learned_beta,
        counts_by_column,
        network,
        minibatch,
        local_minibatch,
        two_matrices,
        levels,
        matrix_under_matrix,
        batch_of_matrices,
        masked_prior,
        weights_and_bernoulli,
    )
}


def _sticks_bound(params):
    """The bound under `tiny`'s stick-breaking prior, by quadrature over the two log gaps."""
    loc, scale = params["Z_auto_loc"], params["Z_auto_scale"]
    x = loc + scale * np.array(list(itertools.product(NODES, repeat=2)))
    masses = np.outer(MASSES, MASSES).ravel()
    log_weights = -jnp.exp(x).cumsum(-1)
    ones = tiny.MATRICES.sum(1)
    log_Z = log_weights @ ones.T + jnp.log(-jnp.expm1(log_weights)) @ (tiny.ROWS - ones).T
    gaps = (np.log(1.5) - 1.5 * jnp.exp(x) + x).sum(-1)
    return masses @ (log_Z + gaps[:, None]) + dist.Normal(loc, scale).entropy().sum()


def exact_bound(name, params):
    """The bound as a sum over every value of the discrete sites, and a quadrature over `s`."""
    tables = {}
    for site in ("Z", "Y", "V"):
        if (odds := params.get(f"{site}_auto_odds")) is not None:
            logits = jnp.sinh(odds)
            tables[site] = logits if site == "V" else jnp.stack([0 * logits, logits], -1)
    ranges = [range(t.shape[-1]) for t in tables.values() for _ in range(t[..., 0].size)]
    grid = np.array(list(itertools.product(*ranges)))
    parts = np.split(grid, np.cumsum([t[..., 0].size for t in tables.values()])[:-1], axis=1)
    values = {
        k: p.reshape(len(p), *tables[k].shape[:-1]) for k, p in zip(tables, parts, strict=True)
    }
    log_q = sum(
        dist.Categorical(logits=t).log_prob(values[k]).reshape(len(grid), -1).sum(1)
        for k, t in tables.items()
    )

    def log_joint(more):
        return jax.vmap(lambda v: log_density(MODELS[name], (), {}, v | more)[0])(values)

    if name == "stick_breaking":
        log_p = _sticks_bound(params) + tiny.log_likelihood(tiny.MATRICES)
    elif name in tiny.PRIORS:
        log_p = np.log(tiny.prior_probs(name)) + tiny.log_likelihood(tiny.MATRICES)
    elif "s_auto_loc" in params:
        normal = dist.Normal(params["s_auto_loc"], params["s_auto_scale"])

        def at(node):
            s = normal.loc + normal.scale * node
            if name == "weights_and_bernoulli":  # the guide is Normal in the logit's arcsinh
                return log_joint({"s": jnp.sinh(s)}) + jnp.log(jnp.cosh(s)).sum()
            return log_joint({"s": s})

        log_p = MASSES @ jax.vmap(at)(NODES) + normal.entropy().sum()
    else:
        log_p = log_joint({})
    return jnp.exp(log_q) @ (log_p - log_q)


def _random_params(name):
    shapes = {"Z_auto_odds": (2, 3, 1) if name == "batch_of_matrices" else (3, 2)}
    normal = {"learned_beta": (), "local_minibatch": (), "weights_and_bernoulli": (1,)}
    if name in normal:
        shapes |= dict.fromkeys(("s_auto_loc", "s_auto_scale"), normal[name])
    shapes |= {
        "stick_breaking": {"Z_auto_loc": (2,), "Z_auto_scale": (2,)},
        "two_matrices": {"Y_auto_odds": (2, 2)},
        "levels": {"V_auto_odds": (3, 1, 3)},
        "matrix_under_matrix": {"Y_auto_odds": ()},
    }.get(name, {})
    rng = np.random.default_rng(0)
    return {
        k: jnp.asarray(rng.uniform(*((0.2, 0.4) if "scale" in k else (-1, 1)), shape), float)
        for k, shape in shapes.items()
    }


def estimates(model, args, params, count, **options):
    """Independent estimates of the bound, and of its gradient."""
    guide, loss = AutoIBP(model), IBP_ELBO(**options)
    bound = jax.value_and_grad(lambda params, key: -loss.loss(key, params, model, guide, *args))
    keys = jax.random.split(jax.random.key(0), count)
    return jax.jit(jax.vmap(bound, (None, 0)))(params, keys)


def compare(name, count=100_000, **options):
    """Estimates of the bound and each derivative, as (count, numbers), and their exact values."""
    model, args = (tiny.model, (name,)) if name in tiny.PRIORS else (MODELS[name], (2,))
    params = _random_params(name)
    found = jax.vmap(lambda x: ravel_pytree(x)[0])(estimates(model, args, params, count, **options))
    exact = ravel_pytree(jax.jit(jax.value_and_grad(lambda p: exact_bound(name, p)))(params))[0]
    return np.asarray(found, float), np.asarray(exact, float)


def noise_per_row(rows, count=200):
    """The root mean variance of an entry's gradient, with all entries at even odds."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((4, 10))
    data = (rng.random((rows, 4)) < 0.5) @ features + rng.standard_normal((rows, 10))

    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=rows, truncation=4))
        numpyro.sample("X", dist.Normal(Z @ features).to_event(2), obs=data)

    gradients = estimates(model, (), {"Z_auto_odds": jnp.zeros((rows, 4))}, count)[1]
    return float(np.sqrt(np.var(gradients["Z_auto_odds"], axis=0).mean()))
