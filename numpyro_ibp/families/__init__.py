"""One likelihood a file, as one object: its cell law, data, search, sweep and new rows."""

from numpyro_ibp.families.base import Family
from numpyro_ibp.families.gaussian import GAUSSIAN
from numpyro_ibp.families.poisson import POISSON
from numpyro_ibp.families.weighted import RATINGS, WEIGHTED

# Those that a model selects by the class of its likelihood. Any other's likelihood carries it.
FAMILIES: dict[str, Family] = {
    "gaussian": GAUSSIAN,
    "weighted": WEIGHTED,
    "poisson": POISSON,
    "ratings": RATINGS,
}
