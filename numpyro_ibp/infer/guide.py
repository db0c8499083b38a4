"""`AutoIBP`: a mean-field guide that keeps Z binary."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide
from numpyro.primitives import Messenger, mutable

from numpyro_ibp.core.checks import check_between, check_positive, is_traced
from numpyro_ibp.infer import binding
from numpyro_ibp.infer import encoder as encoding
from numpyro_ibp.infer.elbo import IBP_ELBO
from numpyro_ibp.infer.guide_families import Bits, Entries, Levels, log_odds
from numpyro_ibp.infer.guide_layout import (
    DEPENDENTS,
    PARAMETERS,
    Layout,
    check_same_rows,
    label,
    read_layout,
)
from numpyro_ibp.infer.guide_moves import Matrix, Training
from numpyro_ibp.infer.guide_start import initial_parameters
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import (
    Args,
    Kwargs,
    Model,
    Site,
    Values,
    WholePlates,
    check_model,
    whole,
    with_params,
)


def _is_starting_svi() -> bool:
    """Whether `SVI.init` is calling, for `IBP_ELBO`. Only the caller shows the loss.

    Some others fail on mutable state before the guide could name the fix.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not SVI.init.__code__:
        frame = frame.f_back
    return frame is not None and isinstance(frame.f_locals["self"].loss, IBP_ELBO)


def _has_data(args: Args, kwargs: Kwargs) -> bool:
    return any(getattr(x, "shape", ()) for x in jax.tree.leaves((args, kwargs)))


class _MeanField(Messenger):
    """Runs the model with the guide's law at each latent site.

    So the guide has the model's own plates and supports, whatever the arguments make them.
    """

    def __init__(
        self,
        layout: Layout,
        parameters: dict[str, Values],
        encode: Callable[[int], Array] | None,
        *,
        hide: bool,
        level: float | None = None,
    ) -> None:
        """`encode(event_dim)` gives the log odds of the rows. A `level` asks for quantiles."""
        self.layout = layout
        self.parameters = parameters
        self.encode = encode
        self.hide = hide
        self.level = level
        self.sizes: dict[str, int] = {}
        self.values: Values = {}
        super().__init__()

    def run(self, model: Model, args: Args, kwargs: Kwargs) -> Values:
        with self:
            # No handler reaches into a scan, so its sites are drawn first and handed to it.
            scanned = {name: numpyro.sample(name, fn) for name, fn in self.layout.scanned.items()}
            handlers.substitute(model, scanned)(*args, **kwargs)
        return self.values

    def process_message(self, msg: Site) -> None:
        drawn = msg.get("name") in self.values
        if msg["type"] == "plate":
            self.sizes[msg["name"]] = msg["args"][0]
        elif sites.is_latent(msg) and msg["name"] in self.parameters and not drawn:
            self._replace(msg)
        elif msg["type"] in ("sample", "deterministic", "control_flow") and self.hide:
            msg["stop"] = True
            if msg["value"] is None:
                msg["kwargs"]["rng_key"] = numpyro.prng_key()

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "deterministic" or msg.get("name") in self.parameters:
            self.values[msg["name"]] = msg["value"]

    def _replace(self, msg: Site) -> None:
        name = msg["name"]
        fn = msg["fn"]
        kind = self.layout.kinds[name]
        shape = sites.free_shape(msg)
        batch_ndim = len(fn.batch_shape) + len(msg["kwargs"]["sample_shape"])
        own = {
            role: numpyro.subsample(value, jnp.ndim(value) - batch_ndim)
            for role, value in self.parameters[name].items()
            if role != "encoder"
        }
        if self.encode and name == self.layout.matrix:
            own["odds"] = jnp.arcsinh(self.encode(2 - batch_ndim))
        found = jnp.shape(own["loc" if kind == "continuous" else "odds"])
        if found[: len(shape)] != shape:
            raise ValueError(
                f"AutoIBP's parameters for {name!r} have shape {found}, but the model now needs "
                f"{shape}. The guide holds the training rows alone: pass the training data, or "
                "train again with the new rows added."
            )
        law: Distribution
        if kind == "continuous":
            law = dist.Normal(own["loc"], own["scale"]).to_event(len(shape) - batch_ndim)
            law = dist.TransformedDistribution(law, biject_to(fn.support))
        else:
            law = _discrete_law(msg, kind, own)
            msg["infer"] = msg["infer"] | {DEPENDENTS: self.layout.dependents[name]}
        if self.level is not None and isinstance(law, Entries):
            msg["value"] = law.quantile(self.level)
        elif self.level is not None:
            msg["value"] = sites.neutral_value(msg, own["loc"] + own["scale"] * ndtri(self.level))
        # A minibatch scales the guide's terms too. Any other scale is the model's alone.
        factor = math.prod(self.sizes[f.name] / f.size for f in msg["cond_indep_stack"])
        msg["fn"] = law
        msg["scale"] = None if factor == 1 else factor
        msg["kwargs"]["sample_shape"] = ()


def _discrete_law(site: Site, kind: str, own: Values) -> Entries:
    logits = log_odds(own["odds"])
    event_dim = site["fn"].event_dim
    if kind == "levels":
        support = sites.entry_support(site)
        span = jnp.asarray(getattr(support, "upper_bound", jnp.inf) - support.lower_bound)
        allowed = jnp.arange(logits.shape[-1]) <= span[..., None]
        return Levels(jnp.where(allowed, logits, -1e30), event_dim, support.lower_bound)
    sticks = dist.Normal(own["loc"], own["scale"]).to_event(1) if kind == "sticks" else None
    return Bits(logits, event_dim, sticks)


class AutoIBP(AutoGuide):
    """A guide for a model with binary matrix sites. Train it with `IBP_ELBO`.

    Each entry of a discrete site is independent, and each continuous site is a diagonal Normal
    on its unconstrained scale. Training starts from a search for the features, and now and then
    tries the birth, the merger and the death of one.

    :param model: a NumPyro model.
    :param prefix: goes into the name of each parameter.
    :param init_values: where to start any of the latent sites, as the model sees them. A matrix
        that is given is not searched for.
    :param init_scale: the initial standard deviation of the Normals.
    :param encoder: a `flax.linen` module that maps rows of the model's first argument to the log
        odds of their rows of Z. The guide then holds the module's weights instead of those odds.

    >>> from numpyro_ibp import IBP_ELBO, models
    >>> guide = AutoIBP(models.gaussian)
    >>> svi = numpyro.infer.SVI(models.gaussian, guide, numpyro.optim.Adam(0.01), IBP_ELBO())
    >>> params = svi.get_params(svi.init(jax.random.key(0), jnp.eye(3), truncation=2))
    >>> guide.median(params)["Z"].shape
    (3, 2)
    """

    def __init__(
        self,
        model: Model,
        *,
        prefix: str = "auto",
        init_values: Mapping[str, ArrayLike] | None = None,
        init_scale: float = 0.1,
        encoder: encoding.Encoder | None = None,
    ) -> None:
        check_positive("init_scale", init_scale)
        super().__init__(check_model(model), prefix=prefix)
        self._init_values = dict(init_values or {})
        self._init_scale = init_scale
        self._encoder = encoding.checked(encoder)
        self._layout: Layout | None = None
        self._arguments: tuple[Args, Kwargs] = ((), {})

    def _read(self, args: Args, kwargs: Kwargs) -> Layout:
        with handlers.block():
            self._layout = read_layout(self.model, args, kwargs)
            self._arguments = (args, kwargs)
        return self._layout

    def _parameters(
        self, layout: Layout, get: Callable[[str, str, str], Array]
    ) -> dict[str, Values]:
        def roles(name: str, kind: str) -> list[str]:
            encoded = self._encoder is not None and name == layout.matrix
            return ["encoder" if encoded and x == "odds" else x for x in PARAMETERS[kind]]

        return {
            name: {role: get(label(name, self.prefix, role), name, role) for role in roles(name, k)}
            for name, k in layout.kinds.items()
        }

    def _encode(
        self, layout: Layout, parameters: dict[str, Values], args: Args, kwargs: Kwargs
    ) -> Callable[[int], Array] | None:
        if self._encoder is None or layout.by_row:
            check_same_rows(layout, args, kwargs)
        if (encoder := self._encoder) is None:
            return None

        def encode(event_dim: int) -> Array:
            X = encoding.rows_of(args)
            rows = numpyro.subsample(jnp.arange(len(X))[:, None], event_dim)[:, 0]
            return encoder.apply(parameters[layout.matrix]["encoder"], X[rows])

        return encode

    def _declare(self, layout: Layout, initial: dict[str, Values]) -> dict[str, Values]:
        def declare(param: str, name: str, role: str) -> Array:
            constraint = constraints.positive if role == "scale" else constraints.real
            return numpyro.param(param, initial.get(name, {}).get(role), constraint=constraint)

        return self._parameters(layout, declare)

    def _training(self, layout: Layout, parameters: dict[str, Values]) -> Training:
        def normal(name: str) -> tuple[str, str]:
            return label(name, self.prefix, "loc"), label(name, self.prefix, "scale")

        odds = {k: label(k, self.prefix, "odds") for k, own in parameters.items() if "odds" in own}
        matrices = tuple(
            Matrix(name, odds[name], tuple((*normal(k), axis) for k, axis in axes))
            for name, axes in layout.slots.items()
            if name in odds
        )
        normals = tuple(normal(name) for name, own in parameters.items() if "loc" in own)
        targets = {param: parameters[name]["odds"] for name, param in odds.items()}
        return Training(jnp.array(0), jnp.zeros(()), jnp.array(False), targets, matrices, normals)

    def __call__(self, *args: Any, **kwargs: Any) -> Values:
        starting = _is_starting_svi()
        left_out = _has_data(*self._arguments) and not _has_data(args, kwargs) and not starting
        if left_out or not (args or kwargs):
            args = self._arguments[0]
            kwargs = dict(self._arguments[1])
        known = self._layout
        layout = known or self._read(args, kwargs)
        parameters = self._declare(layout, {})
        if any(value is None for own in parameters.values() for value in own.values()):
            # Nothing supplied the parameters, so a training run is beginning.
            layout = self._read(args, kwargs) if known else layout
            key = numpyro.prng_key()
            program = whole(self.model, args, kwargs)
            if key is None:
                raise ValueError("AutoIBP needs a seed. Pass it to SVI, or use handlers.seed.")
            with handlers.block():
                initial = initial_parameters(
                    key, program, layout.kinds, self._init_values, self._init_scale
                )
            if self._encoder is not None:
                own = initial[layout.matrix]
                taught = encoding.taught(
                    key, self._encoder, encoding.rows_of(args), own["odds"] > 0
                )
                own["encoder"] = cast(Array, taught)
            parameters = self._declare(layout, initial)
        if starting:
            mutable(f"{self.prefix}_training", self._training(layout, parameters))
        encode = self._encode(layout, parameters, args, kwargs)
        values = _MeanField(layout, parameters, encode, hide=True).run(self.model, args, kwargs)
        return {name: values[name] for name in parameters}

    def _run(
        self, key: Array, params: Values, args: Args, kwargs: Kwargs, level: float | None = None
    ) -> Values:
        if not args and not kwargs:
            if self._layout is None:
                raise RuntimeError("This AutoIBP has not seen its data. Train it with SVI first.")
            args, kwargs = self._arguments
        layout = self._layout or self._read(args, kwargs)
        parameters = self._parameters(layout, lambda param, *_: params[param])
        for name, own in parameters.items():
            if not is_traced(own) and not all(np.isfinite(x).all() for x in jax.tree.leaves(own)):
                raise ValueError(
                    f"AutoIBP's parameters for {name!r} are not finite, so training diverged. "
                    "Lower the optimiser's step size, and train again."
                )
        encode = self._encode(layout, parameters, args, kwargs)
        mean_field = _MeanField(layout, parameters, encode, hide=False, level=level)
        with handlers.block(), handlers.seed(rng_seed=key):
            return mean_field.run(WholePlates(with_params(self.model, params)), args, kwargs)

    def sample_posterior(
        self,
        rng_key: Array,
        params: Values,
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> Values:
        """Draws of the latent and deterministic sites, for all rows. Z is int32.

        The model's arguments default to those of the training run.
        """
        if self._layout is None and (args or kwargs):
            self._read(args, kwargs)
        keys = jax.random.split(rng_key, math.prod(sample_shape))
        draws = jax.lax.map(lambda key: self._run(key, params, args, kwargs), keys)
        return {name: x.reshape((*sample_shape, *x.shape[1:])) for name, x in draws.items()}

    def median(self, params: Values) -> Values:
        """Each latent site's median, and the deterministic sites there. Z is int32."""
        values = self._run(jax.random.key(0), params, (), {}, 0.5)
        with handlers.block():
            binding.warn_if_full(
                whole(with_params(self.model, params), *self._arguments).trace(values)
            )
        return values

    def quantiles(self, params: Values, quantiles: ArrayLike) -> Values:
        """Each latent site's quantiles, entry by entry, along a new first axis."""
        check_between("quantiles", quantiles, 0, 1)
        each = [self._run(jax.random.key(0), params, (), {}, x) for x in np.ravel(quantiles)]
        shape = np.shape(quantiles)
        names = cast(Layout, self._layout).kinds
        stacked = {name: jnp.stack([x[name] for x in each]) for name in names}
        return {name: x.reshape(shape + x.shape[1:]) for name, x in stacked.items()}

    def encode(self, params: Values, X_new: ArrayLike) -> Array:
        """(rows, slots): the encoder's probability that each row holds each slot."""
        if self._encoder is None or self._layout is None:
            raise ValueError("encode needs AutoIBP(model, encoder=...), trained with SVI.")
        variables = params[label(self._layout.matrix, self.prefix, "encoder")]
        return jax.nn.sigmoid(self._encoder.apply(variables, encoding.rows_of((X_new,))))
