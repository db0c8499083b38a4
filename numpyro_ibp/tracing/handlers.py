"""The form in which inference reads a model's laws, and the values that outer handlers hold."""

import contextlib

import jax
from numpyro.distributions import Distribution, LowRankMultivariateNormal
from numpyro.primitives import Messenger, apply_stack

from numpyro_ibp.distributions.low_rank import StableLowRank
from numpyro_ibp.distributions.pointwise import Pointwise
from numpyro_ibp.tracing.sites import Site, unmask


def _is_low_rank(fn: object) -> bool:
    return type(fn) is LowRankMultivariateNormal


def _stable(fn: Distribution) -> Distribution:
    return StableLowRank(fn.loc, fn.cov_factor, fn.cov_diag) if _is_low_rank(fn) else fn


class ForInference(Messenger):
    """The same laws: a template's likelihood as one event, and a low-rank Normal's made stable."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        if type(fn := msg["fn"]) is Pointwise:
            msg["fn"] = fn.base_dist
        elif _is_low_rank(unmask(fn)):
            msg["fn"] = jax.tree.map(_stable, fn, is_leaf=_is_low_rank)


def outer_data() -> list[tuple[str, object]]:
    """The kind of each handler that gives values to sites, and its dict or function."""
    # NumPyro's `scan` collects them with this message. A plate refuses it.
    found: list[tuple[str, object]] = []
    kwargs = {"substitute_stack": found, "rng_key": None}
    with contextlib.suppress(NotImplementedError):
        apply_stack({"type": "control_flow", "value": (), "args": (), "kwargs": kwargs})
    return found
