"""Array types with named axes. The tests check them at run time; a user's program does not."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Integer, Real, Shaped, UInt32
from scipy import sparse

AnyArray = Array | np.ndarray  # traced or not
# Data may stay in NumPy. JAX's functions take it as an `Array`, which mypy cannot tell.
Operand = Array
if not TYPE_CHECKING:
    Operand = AnyArray

Scalar = Real[Array, ""] | float
ByCell = Real[Operand, "rows columns"]
ByEntry = Shaped[Array, "rows slots"]  # Z or V
Features = Float[Array, "slots columns"]
ByRow = Shaped[Array, " rows"]
ByColumn = Float[Array, " columns"]
BySlot = Shaped[Array, " slots"]

# The process takes batches, whose leading axes broadcast.
Num = Real[ArrayLike, "*#batch"]
Counts = Shaped[Array, "*#batch slots"]
Weights = Shaped[Array, "*#batch #slots"]
Matrices = Shaped[Array, "*#batch rows slots"]

Seed = UInt32[Array, "2"]
Size = Integer[Array, ""] | int  # `jit` traces it
Shape = tuple[int, ...]
Matrix = AnyArray | sparse.sparray | sparse.spmatrix  # data, with NaN where it is missing
Numbers = AnyArray | np.floating | float  # as a user gave them

Pair = tuple[Array, Array]
Arrays = tuple[Array, ...]
Fn = Callable[[Array], Array]
T = TypeVar("T")
U = TypeVar("U")
