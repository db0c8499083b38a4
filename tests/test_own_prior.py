"""A matrix prior added in one file, by public names: each slot is rare or common."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_ibp import IBP, BinaryMatrix, FiniteIBP, Fit, IBPGibbs, SlotOdds, fit, models
from tests import cases
from tests.infer import test_tuned_exact
from tests.monte_carlo import MAX_Z
from tests.oracles import all_matrices


class RareOrCommon(BinaryMatrix):
    """A slot's weight is 0.4 with probability `share`, and else `rare`."""

    pytree_data_fields = ("share", "rare")

    def __init__(self, share, rare, num_rows, truncation):
        self.share, self.rare = share, rare
        super().__init__((), num_rows, truncation)

    def _joint(self, counts):
        """The two weights, and the log probability of each together with a slot's rows."""
        weights, m = jnp.array([0.4, self.rare]), counts[..., None]
        rows = m * jnp.log(weights) + (self.num_rows - m) * jnp.log1p(-weights)
        return weights, jnp.log(jnp.array([self.share, 1 - self.share])) + rows

    def _slot(self, counts):
        return jax.nn.logsumexp(self._joint(counts)[1], -1)

    def log_prob_of_counts(self, counts):
        return self._slot(counts).sum(-1)

    def slot_odds(self, key, counts):
        weights, joint = self._joint(jnp.maximum(counts, 1))
        logits = jax.scipy.special.logit(weights[jax.random.categorical(key, joint)])
        return SlotOdds(logits, birth=self._slot(0 * counts + 1) - self._slot(0 * counts))

    def next_row(self, counts):
        weights, joint = self._joint(counts)
        probs = jax.nn.softmax(joint) @ weights
        return probs, (probs * (counts == 0)).sum()


def rare_or_common(rows, slots):
    # The site has the name of a part of other templates, which this one lacks.
    return RareOrCommon(numpyro.sample("V", dist.Beta(1.0, 3.0)), 0.01 / rows, rows, slots)


class Wrong(RareOrCommon):
    def slot_odds(self, key, counts):
        odds = super().slot_odds(key, counts)
        return odds._replace(birth=odds.birth + 0.1)


@pytest.mark.parametrize("prior", [RareOrCommon, Wrong])
def test_the_tuned_sampler_is_exact_under_it_unless_its_odds_are_wrong(prior, monkeypatch):
    fn = prior(0.5, 0.05, 3, 3)
    assert jnp.exp(fn.log_prob(all_matrices(3, 3))).sum() == pytest.approx(1, abs=1e-5)
    monkeypatch.setitem(test_tuned_exact.PRIORS, "own", lambda: fn)
    z = test_tuned_exact.enumeration_z("own", test_tuned_exact.COMPLETE, False)
    assert (z < MAX_Z) == (prior is RareOrCommon)


class Hungry(RareOrCommon):
    def tail_mass(self):
        return jnp.array(1.0 * (self.truncation < 40))


def test_it_grows_predicts_and_is_saved(tmp_path):
    def prior(rows, slots):
        fn = rare_or_common(rows, slots)
        return Hungry(fn.share, fn.rare, rows, slots)

    case, new = cases.blocks(0), cases.blocks(1)
    X, hidden = cases.hide(case.X, 0.1)
    result = fit(X, prior=prior, num_chains=2, progress_bar=False)
    assert case.found(result.features).all() and result.num_features == 4
    assert result.truncation == 48
    # Four common slots of 48 make the share Beta(5, 47).
    assert result.traces["V"].mean() == pytest.approx(5 / 52, abs=0.01)
    # Both priors leave the four features to the data, so they must fill the cells in alike.
    usual = fit(X, num_chains=2, progress_bar=False)
    assert (result.impute() - usual.impute())[hidden].std() < cases.NOISE / 10
    assert (result.transform(new.X) @ result.features + result.offset - new.Z @ new.A).std() < 0.2
    assert result.score(new.X).mean() > result.score(new.X[:, ::-1]).mean() + 3

    result.save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.score(new.X), result.score(new.X))
    more = loaded.resume(3, prior=prior, progress_bar=False), result.resume(3, progress_bar=False)
    np.testing.assert_array_equal(*(each.traces["V"] for each in more))


@pytest.mark.slow
def test_it_runs_under_svi():
    case = cases.blocks(0)
    result = fit(case.X, method="svi", prior=rare_or_common, num_chains=1, progress_bar=False)
    assert case.found(result.features).all() and result.num_features == 4


def test_its_sites_may_have_any_names_and_a_checkpoint_keeps_them_apart(tmp_path):
    names = ["V", "Y", "spread", "row_offset", "dispersion", "site V", "weight_scale"]

    def prior(rows, slots):
        alpha = sum(numpyro.sample(name, dist.Gamma(1.0, 7.0)) for name in names)
        return IBP(alpha, num_rows=rows, truncation=slots)

    options = {"prior": prior, "num_chains": 1, "num_warmup": 50, "num_samples": 200}
    options |= {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0, "progress_bar": False}
    first, again = (fit(cases.blocks(0).X, **options) for _ in range(2))
    assert first.num_features == 4
    more = [each.resume(3, progress_bar=False).traces for each in (first, again)]
    for name in names:
        np.testing.assert_array_equal(more[0][name], more[1][name])


class Tilt:
    def log_prob_of_counts(self, counts):
        return super().log_prob_of_counts(counts) - 0.1 * counts.sum(-1)


class Tilted(Tilt, IBP):
    pass


class Rescored(FiniteIBP):
    def log_prob(self, value):
        return super().log_prob(value) - 0.1 * value.sum((-2, -1))


class Renamed(IBP):
    pass


@pytest.mark.parametrize("kind", [Tilted, Rescored, Renamed])
def test_a_subclass_inherits_the_odds_only_with_the_density(kind):
    def prior(rows, slots):
        return kind(1.0, num_rows=rows, truncation=slots)

    plan = IBPGibbs(models.gaussian).explain(np.eye(3), prior=prior, truncation=2)
    assert (plan.name == "tuned") == (kind is Renamed)
    if kind is not Renamed:
        with pytest.raises(ValueError, match="slot_odds and next_row"):
            fit(np.eye(3), prior=prior)
