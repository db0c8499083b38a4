"""Scalar sites that set the shape of the likelihood, such as a concentration.

A derivative by one takes the digamma function of every cell, which makes each step of HMC several
times as costly, and as slow to compile. So they are slice-sampled instead.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_ibp.core import shrinkage
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Values
from numpyro_ibp.tracing.structure import Structure
from numpyro_ibp.tracing.terms import all_terms, parents


def find(program: Program, structure: Structure) -> tuple[str, ...]:
    shapes = program.shapes()
    sources = parents(program)
    observed = program.read(lambda trace: list(sites.observed_sites(trace)))

    def is_costly(name: str) -> bool:
        def likelihood(x: Array, values: Values) -> Array:
            return all_terms(program.trace(values | {name: x}), observed).sum()

        return "digamma" in str(jax.make_jaxpr(jax.grad(likelihood))(shapes[name], shapes))

    scalars = [name for name in structure.continuous if not shapes[name].shape]
    alone = [k for k in scalars if {c for c in sources if k in sources[c]} <= set(observed)]
    return tuple(filter(is_costly, alone))


def step(seed: Array, program: Program, values: Values, names: tuple[str, ...]) -> Values:
    trace = program.trace(values)
    touched = [*names, *sites.observed_sites(trace)]
    start, unravel = ravel_pytree({name: sites.unconstrain(trace[name]) for name in names})
    before = all_terms(trace, touched)

    def log_density(x: Array) -> Array:
        trace, jacobian = program.constrain(values, unravel(x))
        return jacobian + jnp.sum(all_terms(trace, touched) - before)

    new = shrinkage.sweep(seed, log_density, start, batched=False)
    return sites.latent_values(program.constrain(values, unravel(new))[0])
