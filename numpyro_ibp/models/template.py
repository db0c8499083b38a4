"""`Template`: all that `fit` needs to know of a model."""

from collections.abc import Sequence

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.pickling import ByName
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels, Table, read_table
from numpyro_ibp.families import FAMILIES
from numpyro_ibp.families.base import Family
from numpyro_ibp.models.scaling import SCALINGS, Scaling
from numpyro_ibp.tracing.program import Kwargs, Model, check_model


class Template(ByName):
    """A model function with its family and scaling, for `fit(X, model=template)`.

    :param model: `model(X, prior, truncation)`, which takes Z's law from `prior(rows, truncation)`
        and observes X unchanged. Its priors may depend on X's shape, but not on its values.
    :param family: a `LatentGaussian`; or "gaussian" or "weighted" for `GaussianFactors` without or
        with weights; or "poisson" for `PoissonFactors`.
    :param scaling: "none"; or "standard", under which the model sees X with its columns centred
        and a standard deviation of 1 over all cells. Results are in X's units either way.
    :param options: further keywords of the model that `fit` passes on.

    >>> from numpyro_ibp import models
    >>> Template(models.sparse_coding, "weighted", scaling="standard", options=["noise"]).name
    'sparse_coding'
    """

    robust: "Template | None" = None  # the same under noise="robust", in our own templates
    reads_matrix = True  # whether the model's X is the user's, cell for cell

    def __init__(
        self,
        model: Model,
        family: str | Family,
        *,
        scaling: str | Scaling = "none",
        options: Sequence[str] = (),
    ) -> None:
        if not isinstance(family, Family) and family not in [*FAMILIES]:
            raise ValueError(
                f"family must be an instance of a LatentGaussian, or one of {list(FAMILIES)}, but "
                f"got {family!r}."
            )
        if not callable(scaling) and scaling not in [*SCALINGS]:
            raise ValueError(f"scaling must be one of {list(SCALINGS)}, but got {scaling!r}.")
        self.model = check_model(model)
        self.name = getattr(model, "__name__", "model")
        self.family = family if isinstance(family, Family) else FAMILIES[family]
        self.scaling = scaling if callable(scaling) else SCALINGS[scaling]
        self.options = (options,) if isinstance(options, str) else tuple(options)

    def defaults(self, X: Table, options: Kwargs) -> Kwargs:
        """The options, with any that X's container settles."""
        return options

    def table(
        self, X: Table, layer: str | None, options: Kwargs, max_memory: float | None = None
    ) -> tuple[Table, Labels]:
        """X's numbers and its labels."""
        return read_table("X", X, self.family.absent, layer)

    def scaled(
        self, observed: Observed, labels: Labels, gather: Gather
    ) -> tuple[Matrix, Units, Kwargs]:
        return self.scaling(observed, gather)


def with_robust(template: Template, family: Family, scaling: Scaling) -> Template:
    template.robust = Template(template.model, family, scaling=scaling, options=template.options)
    return template


def variant(template: Template, noise: object) -> Template:
    return template.robust if template.robust and noise == "robust" else template
