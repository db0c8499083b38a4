"""Where the rows live: on one device, or in shards over the devices of one or more processes.

Every shard has the same length, so the shorter ones are padded with rows that hold nothing.
"""

import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scipy import sparse

from numpyro_ibp.core.checks import check_count
from numpyro_ibp.core.parts import BY_ROW, Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.likelihoods.cells import Lines
from numpyro_ibp.plans.tuned import ShardStep, Swept, TunedPlan, in_one_piece
from numpyro_ibp.results import archive

Devices = int | str | Sequence[object] | None
_ROWS = PartitionSpec("rows")
_EVERYWHERE = PartitionSpec()


@dataclass(frozen=True)
class Placement:
    """All the rows on JAX's default device."""

    num_rows: int

    @property
    def distributed(self) -> bool:
        return False

    def gather(self, value: object) -> list:
        """Every process's value."""
        return [value]

    def put_data(self, plan: TunedPlan, observed: Observed) -> object:
        return jax.device_put(plan.prepare(observed))

    def put(self, value: np.ndarray, by_row: bool = False) -> Array | np.ndarray:
        return value

    def get_rows(self, value: Array) -> np.ndarray:
        """This process's rows of an array that `put` laid out."""
        return np.asarray(value)

    def on_shards(self, step: ShardStep, data: object, parts: Parts[Array], shared: tuple) -> Swept:
        return in_one_piece(step, data, parts, shared)


def _gather(value: object) -> list:
    message = io.BytesIO()
    archive.dump(message, "message", value)
    own = np.frombuffer(message.getvalue(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(own)))
    # A power of two keeps down the number of lengths for which the exchange is compiled.
    room = 1 << int(sizes.max()).bit_length()
    parts = multihost_utils.process_allgather(np.pad(own, (0, room - len(own))))
    files = (io.BytesIO(part[:size].tobytes()) for part, size in zip(parts, sizes, strict=True))
    return [archive.load(file, "A message", "message", lambda content: content) for file in files]


def _pad_chunks(lines: Lines, chunks: int) -> Lines:
    spare = (0, chunks - len(lines.owner))
    padded = jax.tree.map(lambda x: np.pad(x, ((0, 0), spare)) if x.ndim == 2 else x, lines)
    return replace(padded, owner=np.pad(lines.owner, spare, mode="edge"))


def alike(datasets: list[object]) -> list[object]:
    """Prepared data whose sparse lines are padded to one length, so all share compiled code."""
    flat = [jax.tree.flatten(x, is_leaf=lambda node: isinstance(node, Lines)) for x in datasets]
    if len({tree for _, tree in flat}) > 1:
        return datasets

    def padded(nodes: tuple) -> Sequence[object]:
        if not isinstance(nodes[0], Lines):
            return nodes
        return [_pad_chunks(x, max(len(each.owner) for each in nodes)) for x in nodes]

    columns = map(padded, zip(*(leaves for leaves, _ in flat), strict=True))
    return [jax.tree.unflatten(flat[0][1], leaves) for leaves in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Sharded(Placement):
    mesh: Mesh
    sizes: tuple[int, ...]  # the real rows of each shard

    @property
    def distributed(self) -> bool:
        return self.mesh.is_multi_process

    @property
    def _own(self) -> list[slice]:
        """The part of this process's rows that each of its devices holds."""
        local = set(self.mesh.local_devices)
        sizes = [
            n for n, device in zip(self.sizes, self.mesh.devices, strict=True) if device in local
        ]
        return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def gather(self, value: object) -> list:
        return _gather(value) if self.distributed else [value]

    def _join(self, blocks: Sequence[np.ndarray], spec: PartitionSpec = _ROWS) -> Array:
        parts = list(map(jax.device_put, blocks, self.mesh.local_devices))
        shape = parts[0].shape
        shape = (len(self.sizes) * shape[0], *shape[1:]) if spec == _ROWS else shape
        return jax.make_array_from_single_device_arrays(
            shape, NamedSharding(self.mesh, spec), parts
        )

    def put(self, value: np.ndarray, by_row: bool = False) -> Array:
        if not by_row:
            return self._join([value] * len(self._own), _EVERYWHERE)
        parts = [value[rows] for rows in self._own]
        length = max(self.sizes)
        padding = int(value.dtype.kind == "f")  # a row holds no feature, and its factors are 1
        return self._join(
            [np.pad(x, ((0, length - len(x)), (0, 0)), constant_values=padding) for x in parts]
        )

    def get_rows(self, value: Array) -> np.ndarray:
        shards = sorted(value.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        pairs = zip(shards, self._own, strict=True)
        return np.concatenate([np.asarray(x.data)[: rows.stop - rows.start] for x, rows in pairs])

    def put_data(self, plan: TunedPlan, observed: Observed) -> object:
        """Each shard's own prepared data, along a new first axis."""
        X = observed.X
        length = max(self.sizes)
        complete = all(self.gather(not np.isnan(X.data if sparse.issparse(X) else X).any()))

        def equalise(*nodes: object) -> object:
            if lines := [node for node in nodes if isinstance(node, Lines)]:
                chunks = max(self.gather(max(len(each.owner) for each in lines)))
                nodes = tuple(_pad_chunks(each, chunks) for each in lines)
            return jax.tree.map(lambda *x: self._join([np.asarray(y)[None] for y in x]), *nodes)

        blocks = [plan.prepare(observed.take(x).padded(length), complete) for x in self._own]
        return jax.tree.map(equalise, *blocks, is_leaf=lambda node: isinstance(node, Lines))

    def on_shards(self, step: ShardStep, data: object, parts: Parts[Array], shared: tuple) -> Swept:
        leaves, tree = jax.tree.flatten(shared)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array)}

        def run(data: object, parts: Parts[Array], arrays: dict[int, Array]) -> Swept:
            shared = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
            size = jnp.array(self.sizes)[jax.lax.axis_index("rows")]
            own = jax.tree.map(lambda x: x[0], data)
            return step(own, parts, shared, Shard(self.num_rows, "rows", size))

        specs = parts.map(lambda part, _: _ROWS if part in BY_ROW else _EVERYWHERE)
        return jax.shard_map(
            run,
            mesh=self.mesh,
            in_specs=(_ROWS, specs, _EVERYWHERE),
            out_specs=(specs, _EVERYWHERE),
            check_vma=False,
        )(data, parts, arrays)


def _devices(devices: Devices) -> list:
    if isinstance(devices, str) and devices == "all":
        return jax.devices()
    if isinstance(devices, list | tuple) and all(isinstance(d, jax.Device) for d in devices):
        if len(set(devices)) != len(devices) or not devices:
            raise ValueError(f"devices must list each device once, but got {devices}.")
        return list(devices)
    if not isinstance(devices, int | np.integer):
        raise TypeError(f'devices must be "all", a number or a list of devices, not {devices!r}.')
    if check_count("devices", devices) > jax.local_device_count():
        raise ValueError(
            f"devices is {devices}, but this process has {jax.local_device_count()}. For more CPU "
            "devices, set the environment variable JAX_NUM_CPU_DEVICES before Python starts."
        )
    return jax.local_devices()[:devices]


def check_shardable(devices: Devices, method: str, plan: TunedPlan) -> None:
    if devices is not None and plan.ordered:
        raise ValueError(
            "A Markov prior couples the rows, so they cannot be sharded. Drop devices."
        )
    if devices is not None and plan.family.coupled:
        raise ValueError("A network's nodes are coupled, so they cannot be sharded. Drop devices.")
    if devices is not None and (method != "gibbs" or plan.transposed or plan.roles.row_offset):
        raise ValueError(
            'devices needs method="gibbs", and a model with no offset or noise for each row, which '
            'rules out "factor_analysis" and "ratings".'
        )


def place(devices: Devices, shape: tuple[int, ...]) -> Placement:
    """The placement that `fit`'s `devices` asks for, given the shape of this process's rows."""
    if devices is None:
        return Placement(shape[0])
    chosen = sorted(_devices(devices), key=lambda device: device.process_index)
    owners = [device.process_index for device in chosen]
    if set(owners) == {jax.process_index()}:
        shapes = {owners[0]: shape}
    elif len(set(owners)) == jax.process_count():
        shapes = dict(enumerate(_gather(shape)))
    else:
        raise ValueError("devices must all belong to this process, or include every process.")
    if len(widths := [each[1] for each in shapes.values()]) != widths.count(widths[0]):
        raise ValueError(f"X must have the same columns in every process, but has {widths}.")
    sizes: list[int] = []
    for process, (rows, _) in shapes.items():
        count = owners.count(process)
        sizes += [(rows + count - 1 - i) // count for i in range(count)]
    return Sharded(sum(sizes), Mesh(np.array(chosen), ("rows",)), tuple(sizes))
