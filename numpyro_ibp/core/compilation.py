"""XLA's options for the programs that we compile. No global setting is changed."""

import math
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp

from numpyro_ibp.core.axes import T
from numpyro_ibp.core.checks import is_traced

# A sweep is hundreds of tiny kernels, and launching them singly takes longer than running them. By
# default XLA joins only runs of five or more into a CUDA graph.
_GRAPHS: dict[str, object] = {"xla_gpu_graph_min_graph_size": 1}
# Trying out kernels is most of the compilation, and pays only for products along a long axis.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_LONG_AXIS = 4096
# On a CPU, small data takes about as long to compile for as to sample. This saves up to half of
# that, and slows a sweep by at most a tenth.
_BRIEF: dict[str, object] = {"xla_backend_optimization_level": 1}
# This saves more, but would slow a sweep that takes logs of every cell by half or more.
_PLAIN = _BRIEF | {"xla_cpu_use_fusion_emitters": False}
_FEW_CELLS = 2**16
# Where a CPU has 512-bit vectors, they halve the cost of random draws.
_WIDE: dict[str, object] = {"xla_cpu_prefer_vector_width": 512}


def options(
    shape: tuple[int, ...], light: bool = True, stored: float = math.inf, arguments: object = ()
) -> dict[str, object]:
    """`compiler_options` for a sampler on data of this shape, whose sweep may be `light`.

    :param stored: how many of the cells hold data, if that is known.
    :param arguments: those of the sampler, which decide its device.
    """
    device = _device_of(arguments)
    wanted: dict[str, object] = {}
    if device.platform == "gpu":
        wanted = _GRAPHS | (_UNTUNED if max(shape) < _LONG_AXIS else {})
    elif device.platform == "cpu":
        wanted = _WIDE | (_BRIEF if stored < 2 * _FEW_CELLS else {})
        wanted = _PLAIN if light and math.prod(shape) < _FEW_CELLS else wanted
    return {name: value for name, value in wanted.items() if _is_known(name, value)}


def _device_of(arguments: object) -> jax.Device:
    """Where JAX would compute on them: with any that were put on a device, or on its default."""
    leaves = jax.tree.leaves(arguments)
    placed = [x for x in leaves if isinstance(x, jax.Array) and not is_traced(x) and x.committed]
    with jax.ensure_compile_time_eval():
        return next(iter((placed[0] if placed else jnp.asarray(0)).devices()))


def jit_for(arguments: object, function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, with the options for a model of these arguments. Inside a jit it can have none."""
    cells = max((math.prod(getattr(x, "shape", ())) for x in jax.tree.leaves(arguments)), default=0)
    inner = jax.jit(function)
    outermost = jax.jit(function, compiler_options=options((cells,), arguments=arguments))
    return lambda *args: (inner if is_traced(jnp.zeros(1)) else outermost)(*args)


@cache
def _is_known(name: str, value: object) -> bool:
    """XLA's options come and go between versions, and these affect only speed."""
    try:
        jax.jit(lambda x: x, compiler_options={name: value}).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
