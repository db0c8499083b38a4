"""A network that gives each row's log odds of Z, in place of parameters for every row."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.tracing.program import Args

_BATCHES = 1000, 128  # steps and rows of Adam at its usual scale. SVI refines the result
_DOUBT = 0.02  # of the search's Z. Sure odds would get no gradient from the bound


class Encoder(Protocol):
    """A module of Flax's Linen has these."""

    def init(self, key: Array, rows: Array, /) -> object: ...

    def apply(self, variables: object, rows: Array, /) -> Array: ...


def checked(encoder: Encoder | None) -> Encoder | None:
    if encoder is not None and not (hasattr(encoder, "init") and hasattr(encoder, "apply")):
        raise TypeError(
            f"encoder must be a flax.linen module, but got {encoder!r}. Wrap a module of NNX with "
            "flax.nnx.bridge.to_linen."
        )
    return encoder


def rows_of(args: Args) -> Array:
    if not args or not np.ndim(args[0]):
        raise ValueError("The encoder reads the model's first argument. Pass the data there.")
    if not is_traced(args[0]) and not np.isfinite(np.asarray(args[0], float)).all():
        raise ValueError("The encoder's rows must be finite. Replace NaN with 0, and mask it.")
    return jnp.asarray(args[0], float)


def taught(key: Array, encoder: Encoder, X: Array, Z: Array) -> object:
    """The encoder's variables, once it has learned to give this Z."""
    import optax  # it would double this package's import time

    variables = encoder.init(key, X[:2])
    adam = optax.adam(3e-3)
    shape = len(X), *encoder.apply(variables, X[:2]).shape[1:]
    if shape != Z.shape:
        raise ValueError(
            f"On the model's first argument the encoder must give log odds of Z's shape, "
            f"{Z.shape}, but gives {shape}."
        )

    def loss(variables: object, rows: Array) -> Array:
        wanted = jnp.clip(1.0 * Z[rows], _DOUBT, 1 - _DOUBT)
        return optax.sigmoid_binary_cross_entropy(encoder.apply(variables, X[rows]), wanted).mean()

    def step(carry: tuple, rows: Array) -> tuple[tuple, None]:
        change, state = adam.update(jax.grad(loss)(carry[0], rows), carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    batches = jax.random.randint(key, _BATCHES, 0, len(X))
    return lax.scan(step, (variables, adam.init(variables)), batches)[0][0]
