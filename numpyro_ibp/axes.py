"""Array types with named axes. The tests check them at run time; a user's program does not."""

import numpy as np
from jax import Array
from jaxtyping import Float, Real, Shaped
from scipy import sparse

Scalar = Real[Array, ""] | float
ByCell = Float[Array, "rows columns"]
ByEntry = Shaped[Array, "rows slots"]  # Z or V
Features = Float[Array, "slots columns"]
ByRow = Shaped[Array, " rows"]
ByColumn = Float[Array, " columns"]
BySlot = Shaped[Array, " slots"]

Shape = tuple[int, ...]
AnyArray = Array | np.ndarray  # traced or not
Matrix = Array | np.ndarray | sparse.sparray | sparse.spmatrix  # data, with NaN where it is missing
