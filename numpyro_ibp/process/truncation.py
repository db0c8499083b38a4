"""What a fixed number of slots costs, and how many slots a tolerance needs.

Every error here bounds the same thing: the total variation distance between a construction and
the infinite process, as laws of the left-ordered matrix.
"""

import bisect
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Num, Size
from numpyro_ibp.core.checks import check_count, check_process, is_traced
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.process.special import as_floats, log_rising_ratio

_MOST_SLOTS = 2**30  # the largest power of two in int32


@jax.jit
def ibp_tail_mass(num_rows: Size, truncation: Size, alpha: Num, beta: Num, discount: Num) -> Array:
    """P(Poisson(λ) > K), the mass that `IBP` conditions away. This is the distance exactly."""
    rate = feature_rate(num_rows, alpha, beta, discount)
    return gammainc(jnp.asarray(truncation, dtype=float) + 1, rate)


@jax.jit
def stick_breaking_error(num_rows: Size, truncation: Size, alpha: Num) -> Array:
    """A bound on the probability that some row holds a feature beyond the first K sticks.

    Given π_K, the number of such features is Poisson with mean at most N α π_K. Jensen's
    inequality then puts E π_K = (α / (1 + α))^K in its place.
    """
    (alpha,) = as_floats(alpha)
    return -jnp.expm1(-num_rows * alpha * jnp.exp(-truncation * jnp.log1p(1 / alpha)))


@jax.jit
def finite_error(num_rows: Size, truncation: Size, alpha: Num, beta: Num) -> Array:
    """A bound on the distance for K independent Beta(αβ / K, β) weights. It falls as 1/K.

    Each slot is occupied with some probability q. Making the Binomial(K, q) number of features
    Poisson costs at most q. Two Poisson processes of patterns remain, and they differ by at most
    1 − exp(−(λ − s)), where λ is the larger total rate and s is any rate that they share.
    """
    alpha, beta = as_floats(alpha, beta)
    a = alpha * beta / truncation
    log_empty = -log_rising_ratio(beta, a, num_rows)
    occupied = -jnp.expm1(log_empty)
    # A pattern's rate over its rate in the infinite process is largest when it is all ones.
    log_excess = jnp.maximum(log_rising_ratio(1.0, a, num_rows - 1) + log_empty, 0.0)
    shared = truncation * occupied * jnp.exp(-log_excess)
    unshared = jnp.maximum(feature_rate(num_rows, alpha, beta, 0.0) - shared, 0.0)
    return jnp.minimum(occupied - jnp.expm1(-unshared), 1.0)


def choose_truncation(
    alpha: ArrayLike,
    beta: ArrayLike = 1.0,
    *,
    discount: ArrayLike = 0.0,
    num_rows: int,
    tolerance: float = 1e-6,
    construction: Literal["ibp", "stick_breaking", "finite"] = "ibp",
) -> int:
    """The fewest slots at which `truncation_error()` is at most `tolerance`.

    `construction` selects `IBP`, `StickBreakingIBP` or `FiniteIBP`. The parameters must be
    concrete; for a batch of them, the result serves every member.

    >>> choose_truncation(10.0, num_rows=100)
    90
    """
    if is_traced(alpha, beta, discount, tolerance):
        raise ValueError(
            "A truncation sets an array's shape, so it cannot be chosen from parameters that are "
            "traced (sampled in a model, or under jit, vmap or grad). Pass a fixed one, such as "
            "truncation=choose_truncation(largest_plausible_alpha, num_rows=num_rows)."
        )
    check_process(alpha, beta, discount)
    rows = check_count("num_rows", num_rows)
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, but got {tolerance}.")
    alpha, beta, discount = (np.asarray(value, np.float64) for value in (alpha, beta, discount))

    errors: dict[str, Callable[[int], Array]] = {
        "ibp": lambda slots: ibp_tail_mass(rows, slots, alpha, beta, discount),
        "stick_breaking": lambda slots: stick_breaking_error(rows, slots, alpha),
        "finite": lambda slots: finite_error(rows, slots, alpha, beta),
    }
    if construction not in errors:
        raise ValueError(f"construction must be one of {list(errors)}, but got {construction!r}.")
    if construction != "ibp" and np.any(discount != 0):
        raise ValueError(f"construction={construction!r} has no discount. Use construction='ibp'.")
    if construction == "stick_breaking" and np.any(beta != 1):
        raise ValueError("construction='stick_breaking' needs beta=1. Use construction='ibp'.")

    # In float64, so that a model's shapes do not depend on the precision that it runs in.
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return _fewest_slots(
            lambda k: float(np.asarray(errors[construction](k)).max()) <= tolerance
        )


def _fewest_slots(enough: Callable[[int], bool]) -> int:
    slots = 1
    while not enough(slots):
        if slots >= _MOST_SLOTS:
            raise ValueError(
                f"No truncation up to {_MOST_SLOTS} meets the tolerance. Raise tolerance, or "
                "lower alpha. construction='ibp' needs the fewest slots."
            )
        slots *= 2
    return bisect.bisect_left(range(slots), True, lo=slots // 2 + 1, key=enough)
