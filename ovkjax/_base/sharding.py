"""Splitting the rows of a computation over devices, and running inside a caller's own mesh."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from . import loops
from .devices import is_committed
from .pytree import with_leaves
from .tiles import length, split

# Under jit, automatic axes do not show what they split. One of this name is taken to split rows.
_AXIS = "rows"
_ALL = PartitionSpec()


def read_mesh(mesh: Any) -> Mesh | None:
    """The mesh's devices on one automatic axis, whatever axes it had."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh; got {mesh!r}.")
    return Mesh(mesh.devices.reshape(-1), (_AXIS,), axis_types=(AxisType.Auto,))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Shards:
    """Rows dealt out along these axes of a mesh. Without a mesh, one device has them all.

    Arguments and results of the methods are whole arrays, which XLA places as it needs.
    """

    mesh: Mesh | AbstractMesh | None = None
    axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, *arrays: Any, mesh: Mesh | None = None) -> "Shards":
        """Over all of `mesh`, or else as the first array is whose rows the caller has split."""
        if mesh is not None:
            context = jax.sharding.get_abstract_mesh()
            if context.manual_axes or (not context.empty and context.size != mesh.size):
                raise ValueError(
                    f"The solver's mesh of {mesh.size} devices cannot be used inside shard_map, or "
                    "under a jax.set_mesh of other devices. Leave out mesh=."
                )
            return cls(mesh, (_AXIS,))
        for array in arrays:
            if not isinstance(array, jax.Array):
                continue
            traced = isinstance(array, jax.core.Tracer)
            placed = jax.typeof(array).sharding if traced else array.sharding
            if not isinstance(placed, NamedSharding) or placed.mesh.size <= 1:
                continue
            axes = (*placed.spec, None)[0] or tuple({_AXIS} & set(placed.mesh.auto_axes))
            if axes and not placed.mesh.manual_axes:
                return cls(placed.mesh.abstract_mesh, (axes,) if isinstance(axes, str) else axes)
        return cls()

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[a] for a in self.axes)

    def _in_force(self) -> tuple[Any, tuple[str, ...]]:
        """JAX allows only the mesh that is set, if one is. It may name the devices differently."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty:
            return self.mesh, self.axes
        named = set(self.axes) <= set(context.axis_names)
        return context, self.axes if named else context.axis_names

    def place(self, array: Array, axis: int = 0) -> Array:
        """The array, of which each device keeps only its share along this axis."""
        if self.mesh is None:
            return array
        mesh, axes = self._in_force()
        spec = PartitionSpec(*[None] * axis, axes)
        return lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def everywhere(self, function: Callable[[Any], Any], whole: Any) -> Any:
        """`function(whole)` on each device, for what XLA should not try to split."""
        if self.mesh is None:
            return function(whole)
        return self._each(function, _ALL, _ALL)(whole)

    def _each(self, function: Callable[..., Any], given: Any, result: PartitionSpec) -> Any:
        mesh = self._in_force()[0]
        return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)

    def _deal(self, rows: Any, mode: str = "edge") -> Any:
        blocks = split(rows, mode=mode, blocks=self.count)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), blocks)

    def keep(self, function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
        """`function(shared, rows)`, for a function that treats each row on its own. The result
        stays where it was computed, and so has the padding that made the shares equal."""
        if self.mesh is None:
            return function(shared, rows)
        own = PartitionSpec(self._in_force()[1])
        return self._each(function, (_ALL, own), own)(shared, self._deal(rows))

    def map(self, function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Array:
        """The same without the padding."""
        return self.keep(function, shared, rows)[: length(rows)]

    def sum(self, function: Callable[..., Any], shared: Any, rows: Any, values: Any) -> Any:
        """`function(shared, rows, values)`, a sum over rows to which zero values add nothing."""
        if self.mesh is None:
            return function(shared, rows, values)
        axes = self._in_force()[1]
        given = _ALL, PartitionSpec(axes)
        total = self._each(lambda s, block: lax.psum(function(s, *block), axes), given, _ALL)
        return total(shared, (self._deal(rows), self._deal(values, "constant")))


WHOLE = Shards()


def on_any_mesh(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """Call a function that was written for whole arrays, however the caller has placed them.

    Inside `shard_map`, every argument is made to vary over the axes that any does. Explicit axes
    are made automatic for the length of the call, and the results are replicated over them.
    """
    leaves = jax.tree.leaves((arguments, keywords))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def call(arrays: dict[int, Array]) -> Any:
        given, named = with_leaves((arguments, keywords), arrays)
        return function(*given, **named)

    arrays = loops.vary(arrays, like=arrays)
    context = jax.sharding.get_abstract_mesh()
    meshes = [context, *(jax.typeof(array).sharding.mesh for array in arrays.values())]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return call(arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=_ALL)(arrays)


def pinned(tree: Any) -> Any:
    """The same values. Under explicit axes, an eager gradient then comes back on those axes, and
    not on the automatic ones of `on_any_mesh`."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree

    def pin(leaf: Any) -> Any:
        traced = isinstance(leaf, jax.core.Tracer)
        return jax.sharding.reshard(leaf, jax.typeof(leaf).sharding.spec) if traced else leaf

    return jax.tree.map(pin, tree)


def replicated(array: Any) -> Any:
    """An array that explicit axes split, whole on each device, for operations that refuse it."""
    mesh = jax.typeof(array).sharding.mesh if isinstance(array, jax.Array) else None
    if mesh is None or not mesh.explicit_axes:
        return array
    whole = mesh if isinstance(array, jax.core.Tracer) else array.sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(whole, _ALL))


def _whole(sharding: Any) -> Any:
    """The same devices, each with all of an array."""
    return NamedSharding(sharding.mesh, _ALL) if isinstance(sharding, NamedSharding) else sharding


def put_beside(values: Any, like: Any) -> Array:
    """The values as an array, on the devices that `like` is committed to, if any."""
    return jax.device_put(values, _whole(like.sharding) if is_committed(like) else None)


def colocated(tree: Any) -> Any:
    """The tree, with arrays that are committed to different devices moved to the same ones: a
    solver's mesh, or else those of the widest and largest array."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Shards))
    places = [
        NamedSharding(s.mesh, _ALL)
        for s in nodes
        if isinstance(s, Shards) and isinstance(s.mesh, Mesh)
    ]
    fixed = sorted(
        filter(is_committed, nodes), key=lambda a: (-len(a.sharding.device_set), -a.size)
    )
    places += [array.sharding for array in fixed]
    if not places:
        return tree
    target = _whole(places[0])

    def move(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):  # an eager gradient does not show where it is
            return jax.device_put(leaf, target) if len(target.device_set) == 1 else leaf
        apart = is_committed(leaf) and leaf.sharding.device_set != target.device_set
        return jax.device_put(leaf, target) if apart else leaf

    return jax.tree.map(move, tree)
