"""Calling the warm-up search from JAX, and checking the initial values that a user gives."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.checks import is_traced
from numpyro_ibp.infer.program import Program, Values, is_latent, neutral_value
from numpyro_ibp.search import find_starts


def search_slots(key: Array, X: Array, slots: int, offset: bool) -> tuple[Array, Array, Array]:
    """Z, A and the offset from the linear-Gaussian search, with the features in the first slots."""
    rows, columns = X.shape
    shapes = (
        jax.ShapeDtypeStruct((rows, slots), jnp.int32),
        jax.ShapeDtypeStruct((slots, columns), X.dtype),
        jax.ShapeDtypeStruct((columns,), X.dtype),
    )

    def on_host(words: Any, X: Any) -> tuple[np.ndarray, ...]:
        generator = np.random.default_rng(np.asarray(words))
        (start,) = find_starts(generator, np.asarray(X), 1, offset=offset, max_features=slots)
        values = (*start.in_slots(slots), start.offset)
        return tuple(np.asarray(v, shape.dtype) for v, shape in zip(values, shapes, strict=True))

    return jax.pure_callback(on_host, shapes, jax.random.key_data(key), X, vmap_method="sequential")


def checked_values(program: Program, given: Mapping[str, Any] | None) -> Values:
    """`init_params` in each site's own type, or an error that names the one at fault."""
    if not given:
        return {}
    shapes = program.shapes()
    for name, value in given.items():
        if name not in shapes:
            raise ValueError(f"init_params has {name!r}, but the latent sites are {list(shapes)}.")
        if np.shape(value) != shapes[name].shape:
            raise ValueError(
                f"init_params[{name!r}] must have shape {shapes[name].shape}, but has shape "
                f"{np.shape(value)}."
            )

    def checked(site: dict[str, Any]) -> Array:
        name = site["name"]
        if name not in given:
            return neutral_value(site, jnp.zeros(()))
        inside = site["fn"].support(jnp.asarray(given[name], float))
        if not is_traced(inside) and not np.all(inside):
            raise ValueError(
                f"init_params[{name!r}] lies outside the site's support, {site['fn'].support}. "
                "Give each value as the model sees it, not on NUTS's unconstrained scale."
            )
        return jnp.asarray(given[name]).astype(shapes[name].dtype)

    trace = program.trace({}, checked)
    return {k: site["value"] for k, site in trace.items() if is_latent(site) and k in given}
