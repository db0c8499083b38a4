"""The state of `IBPGibbs`."""

from typing import Generic, NamedTuple

from jax import Array

from numpyro_ibp.core.axes import T


class IBPGibbsState(NamedTuple, Generic[T]):
    """Any field can be named in `MCMC.run(..., extra_fields=...)`."""

    z: dict[str, Array]  # every latent site, on its own support
    rng_key: Array
    auxiliary: T  # what the plan carries besides the sites
    num_features: Array  # slots in use
    log_density: Array
    log_likelihood: Array  # of the observed sites
    flip_rate: Array  # the share of Z's entries that the iteration changed
    tail_mass: Array  # the prior probability that more slots are needed
    diverging: Array  # of the HMC step; False without one
    accept_prob: Array  # of the HMC step; 1 without one
    binding: Array | None = None  # what `infer.binding` keeps, to warn once that the slots are full
