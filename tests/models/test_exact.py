"""Each template's tuned sampler against the template's own joint law."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import sparse

from numpyro_ibp import IBP, IBPGibbs, MarkovIBP, PoissonFactors, families, models
from numpyro_ibp.core.layout import Layout, Link
from numpyro_ibp.families.latent_gaussian import LatentGaussian
from numpyro_ibp.likelihoods import (
    cells,
    conjugate,
    correlated,
    nominal,
    poisson,
    rate_ratios,
    robust,
)
from numpyro_ibp.samplers import pairs, rescale, slots
from tests.monte_carlo import MAX_Z, worst_joint_z
from tests.test_own_likelihood import censored

ROWS, COLUMNS, SLOTS = 5, 3, 4
UNIT = {"location": 0.0, "scale": 1.0}
COUNTS = {"column_rates": np.array([1.0, 3.0, 8.0]), "exposure": np.linspace(0.5, 2, ROWS)}
slow = pytest.mark.slow


def unweighted_counts(X, truncation):
    Z = numpyro.sample("Z", IBP(1.0, num_rows=ROWS, truncation=truncation))
    A = numpyro.sample("A", dist.Exponential(0.5).expand([truncation, COLUMNS]).to_event(2))
    numpyro.sample("X", PoissonFactors(Z, A, 0.3), obs=X)


LINKS = {
    "real": [Link("real")] * 3,
    "positive": [Link("positive", curve=[1.0, bend, 0, 9]) for bend in (-2.0, 1.0, 3.0)],
    "count": [Link("count", curve=[2.0, 0.0, step, 9]) for step in (1.0, 0.25, 2.0**-7)],
    "two labels": [Link("binary", cuts=[cut]) for cut in (-1.0, 0.0, 0.5)],
    "ordinal": [Link("ordinal", cuts=x) for x in ([-1, 1], [-2, -1, 0.5, 2], [-1.0, 0, 1])],
    "nominal": [Link("nominal", levels=3), Link("nominal", levels=4)],
}
# Every kind at once, in two views.
LINKS["views"] = [x[1]._replace(view=int(j > 2)) for j, x in enumerate(LINKS.values())]
LAYOUTS = {name: Layout.of(links) for name, links in LINKS.items()}
KNOWN = np.random.default_rng(0).normal(size=(ROWS, 2))

TEMPLATES = {
    "sparse_coding": partial(models.sparse_coding, noise_floor=0.2, **UNIT),
    "shared noise": partial(models.sparse_coding, noise="shared", prior="finite", **UNIT),
    "factor_analysis": partial(models.factor_analysis, noise_floor=0.2, **UNIT),
    "uncorrelated factor_analysis": partial(
        models.factor_analysis, correlated=False, noise_floor=0.2, **UNIT
    ),
    "parts": partial(models.parts, noise_floor=0.2, **UNIT),
    "signed parts": partial(models.parts, loadings="signed", noise_floor=0.2, **UNIT),
    "binary": partial(models.binary, prior="two_parameter"),
    "ratings": partial(models.ratings, **UNIT),
    "poisson": partial(models.poisson, **COUNTS),
    "overdispersed": partial(models.poisson, overdispersed=True, **COUNTS),
    "large counts": partial(models.poisson, column_rates=np.array([1e3, 1e4, 1e5])),
    "ratings with sticks": partial(models.ratings, prior="stick_breaking", **UNIT),
    "unweighted counts": unweighted_counts,
    "robust": partial(models.gaussian, noise="robust", noise_floor=0.2, **UNIT),
    "robust weights": partial(models.sparse_coding, noise="robust", noise_floor=0.2, **UNIT),
    "robust factor_analysis": partial(
        models.factor_analysis, noise="robust", noise_floor=0.2, **UNIT
    ),
    "robust counts": partial(models.poisson, noise="robust", **COUNTS),
    "censored": partial(censored, prior=lambda n, k: IBP(1.0, num_rows=n, truncation=k)),
}
TEMPLATES |= {k: partial(models.mixed, layout=x.text, noise_floor=0.3) for k, x in LAYOUTS.items()}
TEMPLATES["depths"] = partial(models.poisson, depths=True, **COUNTS)
TEMPLATES["depths with covariates"] = partial(
    TEMPLATES["depths"], covariates=KNOWN[[0, 1, 0, 2, 1]] / 2
)
TEMPLATES["overdispersed with all"] = partial(
    TEMPLATES["depths with covariates"], overdispersed=True
)
TEMPLATES["views"] = partial(TEMPLATES["views"], covariates=KNOWN)
TEMPLATES["gaussian with covariates"] = partial(models.gaussian, covariates=KNOWN, **UNIT)
TEMPLATES |= {
    f"{name} with covariates": partial(TEMPLATES[name], covariates=KNOWN / 2)
    for name in ("robust counts", "robust", "factor_analysis", "binary", "ratings")
}


def markov(rows, slots):
    alpha, stay_on = (numpyro.sample(name, dist.Gamma(2.0, 1.0)) for name in ("alpha", "stay_on"))
    return MarkovIBP(alpha, stay_on=stay_on, num_rows=rows, truncation=slots, sequences=[3, 2])


TEMPLATES["markov"] = partial(models.gaussian, prior=markov, **UNIT)
TEMPLATES |= {
    f"markov {name}": partial(TEMPLATES[name], prior=markov)
    for name in ("sparse_coding", "parts", "poisson", "robust", "ratings", "robust counts")
}


def joint_z(name, chains=1500, steps=25):
    template = partial(TEMPLATES[name], truncation=SLOTS)
    column = LAYOUTS[name].column if name in LAYOUTS else np.arange(COLUMNS)
    hidden = (np.random.default_rng(0).random((ROWS, column[-1] + 1)) < 0.25)[:, column]
    blank, kernel = np.zeros(hidden.shape), IBPGibbs(template, search=False)
    state = kernel.init(jax.random.key(0), 0, None, (blank,), {})
    assert kernel.plan.name == "tuned"

    def simulate(key, z):
        model = handlers.substitute(handlers.seed(handlers.uncondition(template), key), z)
        sites = {k: site["value"] for k, site in handlers.trace(model).get_trace(blank).items()}
        X = sites.pop("X")
        return jnp.where(hidden, jnp.nan, X.T if "factor_analysis" in name else X), sites

    def statistics(X, z):
        site = handlers.trace(handlers.substitute(template, z)).get_trace(X)["X"]
        fit = jnp.tanh(site["fn"].cell_log_prob(site["value"]) / 5).mean()
        Z, sizes = z["Z"], {k: jnp.arcsinh(abs(3.0 * z[k])) for k in sorted(z)}
        counts, means = Z.sum(0), jnp.stack([x.mean() for x in sizes.values()])
        used = (counts > 0).sum()
        held = Z * sizes.get("V", 1) @ sizes["A"]
        shapes = [fit, used, counts[0], counts[-1], (counts == 1).sum(), Z[0] @ Z[1], held.mean()]
        shapes += [(Z * jnp.tanh(z.get("V", 1.0))).sum(), sizes["A"].mean(1) @ counts]
        shapes += [jnp.tanh(z["A"][0] @ z["A"][1]) ** 2]  # correlated factors show here
        return jnp.concatenate([jnp.array(shapes), means, means**2, means * used])

    # The sticks are drawn with neither Z nor α here, so they need time to be forgotten.
    burn = 8 * steps if "sticks" in name else 0
    return worst_joint_z(kernel, state, simulate, statistics, chains=chains, steps=steps, burn=burn)


MARKS = (
    {"sparse_coding": []}
    | dict.fromkeys(
        ["shared noise", "large counts", "ratings with sticks", "unweighted counts"], slow
    )
    | dict.fromkeys(
        [
            "uncorrelated factor_analysis",
            "signed parts",
            "robust weights",
            "robust factor_analysis",
            "robust counts",
            "depths",
            "overdispersed with all",
        ],
        slow,
    )
    | {f"markov {k}": slow for k in ("parts", "robust", "ratings", "robust counts")}
    | dict.fromkeys(set(LAYOUTS) - {"views"}, slow)
    | {f"{k} with covariates": slow for k in ("robust", "factor_analysis", "binary", "ratings")}
)


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=MARKS.get(k, pytest.mark.exact)) for k in TEMPLATES]
)
def test_joint_distribution(name):
    assert joint_z(name) < MAX_Z


@slow
def test_it_catches_a_rescaling_without_its_jacobian(monkeypatch):
    right = rescale.step
    monkeypatch.setattr(rescale, "step", lambda seed, n, costs: right(seed, 0 * n, costs))
    assert joint_z("sparse_coding") > MAX_Z


@slow
def test_it_catches_a_gain_that_is_a_fifth_of_a_nat_too_high(monkeypatch):
    right = conjugate.Normal.slab
    monkeypatch.setattr(conjugate.Normal, "slab", lambda *a: (right(*a)[0] + 0.2, right(*a)[1]))
    assert joint_z("binary") > MAX_Z


@slow
def test_it_catches_a_slot_that_is_redrawn_under_the_wrong_likelihood(monkeypatch):
    right = LatentGaussian._by_row
    monkeypatch.setattr(LatentGaussian, "_by_row", lambda *args: right(*args) / 2)
    assert joint_z("binary") > MAX_Z


@slow
def test_it_catches_positive_weights_whose_prior_is_not_normalised(monkeypatch):
    monkeypatch.setattr(conjugate.PositiveNormal, "change", conjugate.Normal.change)
    assert joint_z("parts") > MAX_Z


@slow
def test_joint_distribution_of_strongly_correlated_factors(monkeypatch):
    monkeypatch.setattr(correlated, "STRENGTHS", np.array([3.0, 6.0]))
    assert joint_z("factor_analysis") < MAX_Z


@slow
def test_it_catches_empty_factors_that_ignore_the_others(monkeypatch):
    monkeypatch.setattr(correlated, "STRENGTHS", np.array([3.0, 6.0]))  # so that five rows can tell
    right = correlated.Regressions.complete

    def wrong(self, seed, A):
        return jnp.where(self.used[:, None], A, right(self, seed, 0 * A))

    monkeypatch.setattr(correlated.Regressions, "complete", wrong)
    assert joint_z("factor_analysis") > MAX_Z


@slow
def test_it_catches_paths_that_are_born_at_the_wrong_odds(monkeypatch):
    monkeypatch.setattr(pairs, "log_births", lambda *_: jnp.zeros(()))
    assert joint_z("markov") > MAX_Z


@slow
def test_it_catches_a_wrong_proposal_density(monkeypatch):
    right = poisson.gamma_log_pdf
    monkeypatch.setattr(poisson, "gamma_log_pdf", lambda a, y: right(a, y) - 0.1 * jnp.log(y))
    assert joint_z("poisson") > MAX_Z


@slow
def test_it_catches_effects_that_count_the_missing_cells(monkeypatch):
    right = rate_ratios.Ratios.observed_rates
    monkeypatch.setattr(rate_ratios.Ratios, "observed_rates", lambda x, _, *a: right(x, None, *a))
    assert joint_z("depths with covariates") > MAX_Z


@slow
def test_it_catches_cell_precisions_that_ignore_gross_errors(monkeypatch):
    right = robust.draw_precisions
    monkeypatch.setattr(robust, "draw_precisions", lambda *a: right(*a[:3], jnp.array(1e-9)))
    assert joint_z("robust weights") > MAX_Z


@slow
def test_it_catches_nominal_values_that_are_drawn_for_the_wrong_gaps(monkeypatch):
    right = nominal.draw
    monkeypatch.setattr(nominal, "draw", lambda s, x, y, groups: right(s, x, y / 2, groups) + y / 2)
    assert joint_z("nominal") > MAX_Z


@slow
def test_joint_distribution_where_alpha_sets_how_many_slots_are_open(monkeypatch):
    monkeypatch.setattr(slots, "_SPARE", 0.2)
    monkeypatch.setattr(slots, "_MOST_OPEN", 1.0)
    assert joint_z("sparse_coding") < MAX_Z


@slow
def test_it_catches_slots_that_are_open_more_often_than_births_allow_for(monkeypatch):
    monkeypatch.setattr(slots, "open_slots", lambda seed, counts, *_: counts >= 0)
    assert joint_z("sparse_coding") > MAX_Z


@pytest.mark.exact
@pytest.mark.parametrize("name", ["ratings", "overdispersed", "depths with covariates"])
def test_sparse_and_dense_layouts_take_the_same_step_at_the_templates_density(name, monkeypatch):
    """The joint test traces the data, and so reaches only the dense layout."""
    rng = np.random.default_rng(0)
    X = rng.poisson(0.7, (70, 20)) * 1.0
    X[rng.random(X.shape) < (0.5 if name == "ratings" else 0.01)] = np.nan
    X[3] = np.nan if name == "ratings" else 0
    seen = np.nonzero(X == X if name == "ratings" else X != 0)
    stored = sparse.csr_array((X[seen], seen), X.shape)
    options = (
        {"column_rates": np.ones(20), "overdispersed": name == "overdispersed"}
        if name != "ratings"
        else UNIT
    )
    options = options | (
        {"depths": True, "covariates": np.eye(3)[np.arange(70) % 3, 1:]} if "depths" in name else {}
    )
    template = partial(TEMPLATES[name].func, truncation=SLOTS, **options)
    monkeypatch.setattr(cells, "_DENSE_ABOVE", 1.0)
    monkeypatch.setattr(families.poisson, "_SMALL", 0)  # traced counts are never split

    kernel = IBPGibbs(template, search=False)
    state = kernel.init(jax.random.key(0), 0, {"Z": rng.random((70, SLOTS)) < 0.4}, (X,), {})
    dense = jax.jit(lambda X: kernel.sample(state, (X,), {}))(X)
    lines = jax.jit(lambda: kernel.sample(state, (stored,), {}))()
    for site, value in dense.z.items():
        np.testing.assert_allclose(lines.z[site], value, rtol=2e-3, atol=1e-3, err_msg=site)
    for data in (X, stored):
        expected = jax.jit(lambda data=data: log_density(template, (data,), {}, lines.z)[0])()
        np.testing.assert_allclose(lines.log_density, expected, rtol=1e-4)
