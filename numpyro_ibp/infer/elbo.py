"""`IBP_ELBO`: the evidence lower bound, with a low-noise gradient for discrete sites.

Let f be log p − log q, and z a draw. For one entry with law q, the gradient of the bound is the
mean of Σ ∇q(v) (f(z with the entry set to v) − f(z)) over the entry's other values v. The
difference holds only the terms that the entry touches, so its noise does not grow with the rows.
Where rows touch their own terms alone, one run of the model gives it for a whole slot.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to
from numpyro.infer import ELBO

from numpyro_ibp.core.checks import check_count
from numpyro_ibp.distributions import BernoulliProcess, BinaryMatrix
from numpyro_ibp.distributions.network import NetworkLinks
from numpyro_ibp.distributions.supports import StickLogitsTransform
from numpyro_ibp.infer import binding
from numpyro_ibp.infer.guide_families import Entries
from numpyro_ibp.infer.guide_layout import DEPENDENTS, Dependents
from numpyro_ibp.infer.guide_moves import Training
from numpyro_ibp.plans.starts import can_call_back
from numpyro_ibp.tracing.handlers import ForInference
from numpyro_ibp.tracing.program import Model, Program, Site, Trace, Values
from numpyro_ibp.tracing.sites import entry_support, is_latent, log_prob, unwrap
from numpyro_ibp.tracing.terms import Owners, all_terms, site_terms

# An impossible value must push its probability down without making the gradient infinite.
_LARGEST_CHANGE = 1e12


class IBP_ELBO(ELBO):
    """The loss that trains `AutoIBP`. Its value is unbiased.

    So is its gradient, if the probes of the model found every coupling between rows or `coupled`
    is true, and but for one term: a row that is alone in a slot also pays for the slot's feature,
    as it would if the features of empty slots followed their prior.

    A rare draw of Z may put a rate at 0 or a probability at 1, so a derivative that is not finite
    counts as zero. If most steps have one, it warns.

    :param num_particles: draws of the guide in each step.
    :param slots_per_step: how many slots of each matrix get a gradient in a step, chosen at
        random. Each costs one run of the model, or one for every row if rows are coupled.
    :param coupled: treat all rows as coupled, whatever the probes of the model found.

    >>> IBP_ELBO(slots_per_step=8).slots_per_step
    8
    """

    can_infer_discrete = True

    def __init__(
        self, num_particles: int = 1, *, slots_per_step: int = 4, coupled: bool = False
    ) -> None:
        self.slots_per_step = check_count("slots_per_step", slots_per_step)
        self.coupled = coupled
        super().__init__(check_count("num_particles", num_particles))

    def loss(
        self,
        rng_key: Array,
        param_map: Values,
        model: Model,
        guide: Model,
        *args: Any,
        **kwargs: Any,
    ) -> Array:
        found = self.loss_with_mutable_state(rng_key, param_map, model, guide, *args, **kwargs)
        return found["loss"]

    def loss_with_mutable_state(
        self,
        rng_key: Array,
        param_map: Values,
        model: Model,
        guide: Model,
        *args: Any,
        **kwargs: Any,
    ) -> dict:
        """Of several particles, the first one's state is kept."""
        name = next((k for k, x in param_map.items() if isinstance(x, Training)), None)
        params = lax.stop_gradient({k: x for k, x in param_map.items() if k != name})
        gradient = partial(self.gradient, Program(model, args, kwargs), guide)
        if name is None:
            loss, slopes, state, _ = gradient(rng_key, params)
        else:
            training = cast(Training, param_map[name]).tried(
                jax.random.fold_in(rng_key, 1),
                lambda key, own, first: gradient(key, params | own, first)[:2],
                params,
            )
            loss, slopes, state, failed = gradient(rng_key, training.ahead(params))
            training, slopes = training.pulled(params, slopes)
            failures = binding.watched_gradient(training.failures, failed)
            state[name] = replace(training, failures=failures)
            if not can_call_back():  # nothing else can tell the user
                loss = jnp.where(failures > binding.MOSTLY, jnp.nan, loss)
        # This adds nothing to the loss, and gives it those slopes.
        terms = jax.tree.map(
            lambda slope, x: (slope * (x - lax.stop_gradient(x))).sum(),
            slopes,
            {k: param_map[k] for k in slopes},
        )
        return {"loss": loss + sum(jax.tree.leaves(terms)), "mutable_state": state or None}

    def gradient(
        self,
        program: Program,
        guide: Model,
        key: Array,
        params: Values,
        first: Values | None = None,
    ) -> tuple[Array, Values, dict[str, object], Values]:
        """The loss, its finite slopes, the mutable state, and which slopes were not all finite.

        :param first: for some matrices, a priority for each slot, in place of a random choice.
        """
        real = {
            name: x
            for name, x in params.items()
            if all(jnp.issubdtype(jnp.result_type(y), jnp.inexact) for y in jax.tree.leaves(x))
        }
        (loss, state), slopes = jax.value_and_grad(
            lambda x: self._loss(program, guide, key, params | x, first or {}), has_aux=True
        )(real)
        failed = {name: ~jnp.isfinite(ravel_pytree(x)[0]).all() for name, x in slopes.items()}
        return loss, jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), slopes), state, failed

    def _loss(
        self, program: Program, guide: Model, rng_key: Array, param_map: Values, first: Values
    ) -> tuple[Array, Values]:
        model = ForInference(program.model)

        def traced(fn: Model, values: Values, key: Array) -> Trace:
            # Each run gets its own containers, since it changes mutable state in place.
            seeded = handlers.seed(handlers.substitute(fn, jax.tree.map(lambda x: x, values)), key)
            return handlers.trace(seeded).get_trace(*program.args, **program.kwargs)

        def particle(key: Array) -> tuple[Array, Values]:
            guide_key, model_key, key = jax.random.split(key, 3)
            draws = traced(guide, param_map, guide_key)
            values = param_map | {
                k: s["value"] for k, s in draws.items() if is_latent(s) or s["type"] == "plate"
            }
            trace = traced(model, values, model_key)
            state = {k: s["value"] for k, s in (draws | trace).items() if s["type"] == "mutable"}
            run = partial(traced, model, key=model_key)
            return self._bound(key, run, values, trace, draws, first), state

        if self.num_particles == 1:
            bound, state = particle(rng_key)
        else:
            bounds, states = jax.vmap(particle)(jax.random.split(rng_key, self.num_particles))
            bound = bounds.mean()
            state = jax.tree.map(lambda x: x[0], states)
        return -bound, state

    def _bound(
        self,
        key: Array,
        run: Callable[[Values], Trace],
        values: Values,
        trace: Trace,
        draws: Trace,
        first: Values,
    ) -> Array:
        _check_match(trace, draws)
        discrete = [
            k for k, site in draws.items() if is_latent(site) and DEPENDENTS in site["infer"]
        ]
        total = jnp.zeros(())
        for sign, sites in ((1, trace), (-1, draws)):
            for name, site in sites.items():
                if site["type"] == "sample" and name not in discrete:
                    total += sign * log_prob(site)

        fixed = lax.stop_gradient(values)
        for name, site_key in zip(discrete, jax.random.split(key, len(discrete)), strict=True):
            stick_key, other_key, slot_key = jax.random.split(site_key, 3)
            site = trace[name]
            draw = draws[name]
            law = draw["fn"]
            value = draw["value"]
            prior, prior_terms = _prior(stick_key, site, draw)
            log_q = lax.stop_gradient(_scaled(draw, law.entry_log_probs(value)))
            total += prior_terms - log_q.sum()

            other, choices = law.alternative(other_key, value)
            other_log_probs = law.entry_log_probs(other)
            # Inside a scan, an entry may also bear on the site's later ones.
            chained = name in cast(Dependents, draw["infer"][DEPENDENTS]).site.terms
            own = None if chained else _own_change(prior, value, other)
            change, weight = self._rest_change(
                slot_key, run, fixed, draw, other, own is None, first.get(name)
            )
            change += weight * (log_q - _scaled(draw, other_log_probs))
            if own is not None:
                change += weight * _scaled(site, own)
            change -= weight * _feature_change(trace, draws, name)
            change = jnp.clip(jnp.nan_to_num(change), -_LARGEST_CHANGE, _LARGEST_CHANGE)
            probs = jnp.exp(other_log_probs)
            total += (
                choices * ((probs - lax.stop_gradient(probs)) * lax.stop_gradient(change)).sum()
            )
        return total

    def _rest_change(
        self,
        key: Array,
        run: Callable[[Values], Trace],
        values: Values,
        draw: Site,
        other: Array,
        with_own: bool,
        priority: Array | None,
    ) -> tuple[Array, Array]:
        """For each entry, an unbiased estimate of how the other sites change if it alone does.

        Most estimates are zero, for slots or rows that this step leaves out. The second result
        is a weight of mean 1 that is zero in the same places. With it on the entry's own terms
        too, the two cancel at the optimum in every step, and not only on average.
        """
        name = draw["name"]
        value = draw["value"]
        site = cast(Dependents, draw["infer"][DEPENDENTS]).site
        sites = tuple(dict.fromkeys([*site.terms, *[name] * with_own]))
        axes = site.row_axes
        trace = run(values)
        # A network's rows are coupled, but its law knows what each one's change would do alone.
        linked = [k for k in sites if _links(trace[k], trace[name]["value"])]
        axes = axes or {}
        apart = (
            bool(axes or linked)
            and not self.coupled
            and all(k in axes or k in linked for k in sites)
        )
        old, new = (site.matrix(x) if apart else x.reshape(1, -1) for x in (value, other))
        rows, count = old.shape
        slots = site.matrix(value).shape[1] if site.along else (value.shape or (1,))[-1]
        share = min(self.slots_per_step / slots, 1) if value.ndim > 1 else 1
        order = jax.random.permutation(key, count)
        if priority is not None:
            order = order[jnp.argsort(-priority[order % slots])]
        chosen = order[: math.ceil(share * count)]
        plain = {k: x for k in sites if apart and isinstance(x := axes.get(k), int)}
        index = {k: _row_index(trace, k, axis, rows) for k, axis in plain.items()}

        def shaped(Z: Array) -> Array:
            return site.value(Z, value) if apart else Z.reshape(value.shape)

        def change(slot: Array) -> Array:
            moved = run(values | {name: shaped(jnp.where(jnp.arange(count) == slot, new, old))})
            if not apart:
                return (all_terms(moved, sites) - all_terms(trace, sites)).sum(keepdims=True)
            total = jnp.zeros(rows)
            for k in sites:
                if k in linked:
                    total += trace[k]["fn"].row_changes(trace[k]["value"], moved[k]["fn"])
                    continue
                axis = plain.get(k, 0)
                terms = site_terms(moved[k], axis) - site_terms(trace[k], axis)
                if isinstance(owners := axes[k], Owners):
                    total += _in_minibatch(trace, k, owners).sum(terms)
                    continue
                sums = terms.sum([each for each in range(terms.ndim) if each != axis])
                total = total + sums if index[k] is None else total.at[index[k]].add(sums)
            return total

        slot_weight = count / len(chosen)
        changes = jnp.zeros(old.shape).at[:, chosen].set(slot_weight * lax.map(change, chosen).T)
        weight = jnp.zeros(old.shape).at[:, chosen].set(slot_weight)
        if index and (batch := index.get(sites[0])) is not None:
            weight *= jnp.zeros((rows, 1)).at[batch].add(rows / len(batch))
        return shaped(changes), shaped(weight)


def _links(site: Site, Z: Array) -> bool:
    return type(site["fn"]) is NetworkLinks and site["fn"].Z is Z and site["scale"] is None


def _check_match(trace: Trace, draws: Trace) -> None:
    for name, site in trace.items():
        if not is_latent(site):
            continue
        if name not in draws:
            raise ValueError(
                f"The guide has no site {name!r}. Give SVI and AutoIBP the same model."
            )
        if site["fn"].support.is_discrete and not isinstance(draws[name]["fn"], Entries):
            raise ValueError(
                f"IBP_ELBO trains the discrete site {name!r} only under AutoIBP(model). Use that "
                "guide, or TraceGraph_ELBO with your own."
            )
    for name, site in draws.items():
        unknown = is_latent(site) and not (name in trace and is_latent(trace[name]))
        if unknown and not site["infer"].get("is_auxiliary"):
            raise ValueError(
                f"The model has no latent site {name!r}. Give SVI and AutoIBP the same model."
            )


def _scaled(site: Site, terms: Array, event_dim: int | None = None) -> Array:
    """Terms with this many axes beyond the site's batch, times the site's scale."""
    if site["scale"] is None:
        return terms
    event_dim = site["fn"].event_dim if event_dim is None else event_dim
    return terms * jnp.reshape(site["scale"], jnp.shape(site["scale"]) + (1,) * event_dim)


def _prior(key: Array, site: Site, draw: Site) -> tuple[Distribution, Array]:
    """The law of the site's entries, and its terms of the bound."""
    fn = unwrap(site["fn"])
    sticks = getattr(draw["fn"], "sticks", None)
    if sticks is None:
        return fn, log_prob(site)
    # Integrating the sticks out for every flip would be slow, so the guide holds them.
    transform = StickLogitsTransform()
    free = sticks.sample(key)
    logits = transform(free)
    given = BernoulliProcess(logits=logits, num_rows=fn.num_rows)
    weights = fn.weights_law()
    log_p = weights.log_prob(logits) + given.log_prob(site["value"])
    log_q = sticks.log_prob(free) - transform.log_abs_det_jacobian(free, logits)
    event_dim = site["fn"].event_dim - 2
    return given, (_scaled(site, log_p, event_dim) - _scaled(draw, log_q, event_dim)).sum()


def _own_change(fn: Distribution, value: Array, other: Array) -> Array | None:
    """How the site's own log density changes with each entry, where a formula gives it."""
    if not fn.event_shape:
        return fn.log_prob(jnp.where(fn.support(other), other, value)) - fn.log_prob(value)
    odds = fn.entry_odds(value) if isinstance(fn, BinaryMatrix) else None
    return None if odds is None else (other - value) * odds


def _feature_change(trace: Trace, draws: Trace, name: str) -> Array | float:
    """What a slot's only row saves by leaving it, or its first row pays by taking it up.

    That is the divergence of the slot's feature from its prior. Mean field alone would hold the
    feature fixed, so one that has fitted a row's noise would keep that row for ever.
    """
    Z = draws[name]["value"]
    cost = jnp.zeros(())
    # In a minibatch of Z, a row may only seem to be alone.
    whole = all(trace[x.name]["args"][0] == x.size for x in trace[name]["cond_indep_stack"])
    for feature, axis in cast(Dependents, draws[name]["infer"][DEPENDENTS]).features:
        site = trace[feature]
        draw = draws[feature]
        if whole and not unwrap(site["fn"]).event_shape:
            transform = biject_to(entry_support(site))
            x = draw["value"]
            log_q = unwrap(draw["fn"].base_dist).log_prob(free := transform.inv(x))
            terms = _scaled(draw, log_q - transform.log_abs_det_jacobian(free, x)) - site_terms(
                site
            )
            cost += jnp.moveaxis(terms, axis, -1).reshape(-1, Z.shape[1]).sum(0)
    return jnp.where(Z.sum(0) == Z, (1 - 2 * Z) * cost, 0) if cost.ndim else 0.0


def _in_minibatch(trace: Trace, name: str, owners: Owners) -> Owners:
    """Those of the terms that the plates have drawn."""
    row = owners.row
    for axis, size in enumerate(row.shape):
        if size > 1 and (drawn := _row_index(trace, name, axis, size)) is not None:
            row = jnp.take(row, drawn, axis)
    return owners._replace(row=row)


def _row_index(trace: Trace, name: str, axis: int, rows: int) -> Array | None:
    """Which rows a site's terms belong to, if they are a minibatch."""
    site = trace[name]
    size = site_terms(site, axis).shape[axis]
    if size == rows:
        return None
    plates = [
        frame
        for frame in site["cond_indep_stack"]
        if frame.size == size and trace[frame.name]["args"][0] == rows
    ]
    if len(plates) > 1:
        plates = [frame for frame in plates if len(site["fn"].batch_shape) + frame.dim == axis]
    if not plates:
        raise ValueError(
            f"The site {name!r} has terms for {size} of {rows} rows, but is in no plate that "
            "draws them. Move it inside the plate that has the subsample_size, which also "
            "rescales it."
        )
    return trace[plates[0].name]["value"]
