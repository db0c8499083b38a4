"""Telling one model from another by its log density, where a file cannot hold the user's code."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.fitting.job import Job
from numpyro_ibp.models import is_ours
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Values, full_precision

_SLOTS = 32  # the fewest that `fit` starts with
_ROWS = 64  # of X. With all of them, float32 would round away what a prior's parameter adds
_TOLERANCE = 1e-4  # far above the rounding of another device or version


def fingerprint(job: Job) -> list[float] | None:
    """The log density of each site at three fixed points. None if names say all of the model."""
    if isinstance(job.prior, str) and is_ours(job.template):
        return None
    Z = job.plan(_SLOTS).roles.Z
    X = job.plan(_SLOTS).X
    rows = slice(None) if job.template.family.coupled else slice(_ROWS)
    program = job.on(job.X[rows], {k: x[rows] for k, x in job.by_row.items()}).program(_SLOTS)
    shapes = program.shapes()
    free = jax.eval_shape(
        lambda values: {
            name: sites.unconstrain(site)
            for name, site in program.trace(values).items()
            if name in shapes and not site["fn"].support.is_discrete
        },
        shapes,
    )

    def densities(matrices: Values, free: Values) -> Array:
        trace = sites.sample_sites(program.constrain(matrices, free)[0])
        judged = (k for k in trace if k != X or not is_ours(job.template))
        return jnp.stack([sites.log_prob(trace[name]) for name in judged])

    def point(slots: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """From a formula, since a generator's stream may change between versions."""

        def wave(like: jax.ShapeDtypeStruct) -> np.ndarray:
            return np.sin(1.0 + slots + np.arange(like.size) ** 2).reshape(like.shape)

        matrices = {k: (wave(x) > 0.5).astype(x.dtype) for k, x in shapes.items() if k not in free}
        matrices[Z][:, slots:] = 0
        return matrices, {name: wave(like) for name, like in free.items()}

    with full_precision():
        at = jax.jit(densities)
        found = np.concatenate([at(*point(slots)) for slots in (0, 2, 7)])
    return np.nan_to_num(found, posinf=1e30, neginf=-1e30).tolist()


def same_model(saved: list[float] | None, found: list[float] | None, what: str) -> bool:
    if saved is None and found is not None:
        warnings.warn(
            f"{what} is of a format that does not record the log density of your prior or "
            "template, so they cannot be checked. Pass the ones that made it.",
            stacklevel=2,
        )
    if saved is None or found is None:
        return True
    return len(saved) == len(found) and np.allclose(saved, found, _TOLERANCE, _TOLERANCE)
