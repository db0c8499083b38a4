"""What all templates do with their site `X`: score it cell by cell, or draw it if X is None."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numpyro.primitives import Messenger

from numpyro_ibp.core.axes import Shape
from numpyro_ibp.core.checks import check_count
from numpyro_ibp.data.tables import Table
from numpyro_ibp.distributions.pointwise import Pointwise
from numpyro_ibp.tracing.handlers import outer_data
from numpyro_ibp.tracing.program import Model, Site


class _Observing(Messenger):
    def __init__(self, model: Model, observed: bool) -> None:
        super().__init__(model)
        self._observed = observed

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["name"] == "X":
            msg["fn"] = Pointwise(msg["fn"])
            if not self._observed:
                msg.update(value=None, is_observed=False)  # type: ignore[call-arg]


def _given_shape(name: str) -> Shape:
    """Of the value that `Predictive` or another handler holds for a site; () if none does."""
    site = {"type": "sample", "name": name, "is_observed": True, "value": None}
    for kind, data in outer_data():
        if kind in ("substitute", "condition"):
            value = data.get(name) if isinstance(data, Mapping) else data(site)  # type: ignore[operator]
            if value is not None:
                return np.shape(value)
    return ()


def _checked(shape: object) -> Shape:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(
            f"X is None, so shape must be (rows, columns), but it is {shape!r}. Pass that, or "
            "like=X, or give Predictive the draws of a posterior."
        )
    return tuple(check_count("shape", size) for size in shape)


def template(
    shape_of: Callable[[int, int], Shape] = lambda rows, columns: (rows, columns),
    needs: Sequence[str] = (),
    **neutral: float,
) -> Callable[[Model], Model]:
    """Give a model of X the arguments `shape` and `like`, as `numpyro_ibp.models` describes.

    :param shape_of: X's shape, from the rows of Z and the columns of A.
    :param needs: arguments that only X or `like` could otherwise supply.
    :param neutral: those that set only the priors' units, for want of data.
    """

    def decorate(model: Model) -> Model:
        @wraps(model)
        def run(
            X: "Table | None" = None,
            *,
            shape: Shape | None = None,
            like: "Table | None" = None,
            **kwargs: Any,
        ) -> None:
            if sum(x is not None for x in (X, shape, like)) > 1:
                raise ValueError("shape and like stand in for X. Pass only one of the three.")
            if X is not None:
                _Observing(model, True)(X, **kwargs)
                return
            Z = _given_shape("Z")
            A = _given_shape("A")
            kwargs = ({"truncation": Z[-1]} if Z else {}) | kwargs
            if like is None:
                if lacking := [name for name in needs if kwargs.get(name) is None]:
                    raise ValueError(
                        f"X is None, so {model.__name__} cannot read {lacking} from it. Pass data "
                        "of the same kind as like=X."
                    )
                shape = shape_of(Z[-2], A[-1]) if shape is None and Z and A else shape
                like = np.broadcast_to(np.nan, _checked(shape))
                kwargs = neutral | {k: x for k, x in kwargs.items() if x is not None}
            _Observing(model, False)(like, **kwargs)

        return run

    return decorate
