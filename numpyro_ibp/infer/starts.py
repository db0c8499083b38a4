"""Calling the warm-up search from JAX, and checking the initial values that a user gives."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.checks import is_traced
from numpyro_ibp.infer.program import Program, Values, is_latent, neutral_value
from numpyro_ibp.search import linear, one_blas_thread


def on_host(
    key: Array, find: Callable[[np.random.Generator, Any], Values], inputs: Any, like: Values
) -> Values:
    """Run a NumPy search from traced code. The result has the shapes and types of `like`."""
    leaves, tree = jax.tree.flatten(inputs)
    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
    known = [np.asarray(x) if isinstance(x, Array) and not is_traced(x) else x for x in leaves]
    # The callback may run in a thread that has not enabled 64-bit types, and would narrow them.
    # So the results travel as bytes.
    shapes = {
        k: jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize), np.uint8) for k, x in like.items()
    }
    types = {k: x.dtype for k, x in like.items()}

    def run(words: Any, traced: dict[int, Any]) -> Values:
        given = [np.asarray(traced[i]) if i in traced else x for i, x in enumerate(known)]
        with one_blas_thread():
            found = find(np.random.default_rng(np.asarray(words)), jax.tree.unflatten(tree, given))
        typed = {k: np.ascontiguousarray(found[k], x) for k, x in types.items()}
        return {k: x.view(np.uint8).reshape(shapes[k].shape) for k, x in typed.items()}

    raw = jax.pure_callback(run, shapes, jax.random.key_data(key), traced, vmap_method="sequential")
    return {k: raw[k].view(x.dtype).reshape(x.shape) for k, x in like.items()}


def search_slots(key: Array, X: Array, slots: int, offset: bool) -> Array:
    """Z from the linear-Gaussian search, with the features in the first slots."""

    def find(generator: np.random.Generator, X: np.ndarray) -> Values:
        Z = linear.find(generator, X, offset, slots).Z
        return {"Z": np.pad(Z, ((0, 0), (0, slots - Z.shape[1])))}

    return on_host(key, find, X, {"Z": jax.ShapeDtypeStruct((len(X), slots), jnp.int32)})["Z"]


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
