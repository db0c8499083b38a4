"""Calling the warm-up search from JAX, and checking the initial values that a user gives."""

from collections.abc import Callable, Mapping
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import T, U
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.compilation import jit_for
from numpyro_ibp.core.parts import Parts, in_slots
from numpyro_ibp.search import linear, one_blas_thread, series
from numpyro_ibp.tracing.program import Program, Site, Values
from numpyro_ibp.tracing.sites import is_latent, neutral_value


@cache
def can_call_back() -> bool:
    """Whether compiled code can call Python. It needs a CPU, which `JAX_PLATFORMS` may omit."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def compiled(program: Program, start: Callable[..., T]) -> Callable[..., T]:
    """A start that calls `on_host`, compiled whole if it can be. Else Python drives its stages."""
    return jit_for((program.args, program.kwargs), start) if can_call_back() else start


def repeat(going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` for a step that calls `on_host`. Outside `jit` the loop is Python's."""
    if is_traced(jnp.zeros(1)):
        return lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def on_host(key: Array, find: Callable[[np.random.Generator, T], object], inputs: T, like: U) -> U:
    """Run a NumPy search, from traced code too. The result has the shapes and types of `like`.

    If that is `Parts`, the search may find more parts than it has.
    """
    leaves, tree = jax.tree.flatten(inputs)
    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
    known = [np.asarray(x) if isinstance(x, Array) and not is_traced(x) else x for x in leaves]
    # The callback may run in a thread that has not enabled 64-bit types, and would narrow them.
    # So the results travel as bytes.
    types = jax.tree.map(lambda x: x.dtype, like)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize), np.uint8), like
    )

    def run(words: Array, traced: dict[int, Array]) -> object:
        given = [np.asarray(traced[i]) if i in traced else x for i, x in enumerate(known)]
        with one_blas_thread():
            found = find(np.random.default_rng(np.asarray(words)), jax.tree.unflatten(tree, given))
        if isinstance(types, Parts):
            found = types.map(lambda part, _: getattr(found, part))
        typed = jax.tree.map(lambda dtype, x: np.ascontiguousarray(x, dtype), types, found)
        return jax.tree.map(lambda x, raw: x.view(np.uint8).reshape(raw.shape), typed, shapes)

    words = jax.random.key_data(key)
    if not is_traced(words, traced):
        raw = jax.tree.map(jnp.asarray, run(words, traced))
    elif can_call_back():
        raw = jax.pure_callback(run, shapes, words, traced, vmap_method="sequential")
    else:
        raise ValueError(
            "Inside jit or parallel chains the search needs a CPU device, and JAX has none. Add "
            "cpu to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu, or start the chains in sequence."
        )
    return jax.tree.map(lambda x, y: x.view(y.dtype).reshape(y.shape), raw, like)


def search_slots(key: Array, X: Array, slots: int, offset: bool, ordered: bool) -> Array:
    """Z from the linear-Gaussian search, with the features in the first slots."""

    def find(generator: np.random.Generator, X: Array) -> Parts[np.ndarray]:
        if ordered and offset:
            return in_slots(series.find(generator, np.asarray(X), slots).parts(), slots)
        return in_slots(linear.find(generator, np.asarray(X), offset, slots).parts(), slots)

    like = Parts(jnp.zeros((len(X), slots), jnp.int32), jnp.zeros((slots, X.shape[1])))
    return on_host(key, find, X, like).Z


def checked_values(program: Program, given: Mapping[str, ArrayLike] | None) -> Values:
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

    def checked(site: Site) -> Array:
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
