"""Immutable dataclasses that are pytrees."""

import dataclasses
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .printing import describe

T = TypeVar("T")


_DOMAINS = ("positive", "nonnegative", "real", "semidefinite", "tree")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A hashable field that belongs to the pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


def parameter(domain: str = "positive", *, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of your own `ScalarKernel` that `tune` and `unconstrain` move.

    Args:
        domain: "positive", "nonnegative" or "real" for an array of such numbers, "semidefinite"
            for a matrix, or "tree" for any pytree of real arrays. It is checked at each use.
        default: the value if none is given.

    Example:
        >>> class Laplace(ovk.ScalarKernel):
        ...     rate: float = ovk.parameter("positive", default=1.0)
        ...
        ...     def pair(self, x, z):
        ...         return jnp.exp(-self.rate * jnp.abs(x - z).sum())
        >>> list(ovk.unconstrain(Laplace())[0])
        ['rate']
    """
    if not isinstance(domain, str) or domain not in (*_DOMAINS, "definite", "factor", "graph"):
        raise ValueError(f"domain must be one of {_DOMAINS}; got {domain!r}. A value is default=.")
    if isinstance(default, list) or hasattr(default, "__array__"):  # dataclasses refuse these
        return dataclasses.field(default_factory=lambda: default, metadata={"domain": domain})
    return dataclasses.field(default=default, metadata={"domain": domain})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, parameter))
class Node:
    """Subclasses are frozen dataclasses and pytrees.

    Unflattening bypasses `__init__`, unlike `jax.tree_util.register_dataclass`: a constructor's
    checks must not see gradients, batched leaves or JAX's placeholders.
    """

    def __init_subclass__(cls) -> None:
        init = "__init__" not in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=init)(cls)
        fields = fields_of(cls)
        fixed = tuple(f.name for f in fields if f.metadata.get("static"))
        dynamic = tuple(f.name for f in fields if f.name not in fixed)
        keys = tuple(jax.tree_util.GetAttrKey(name) for name in dynamic)

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(node)
            return [values[name] for name in dynamic], tuple(values[name] for name in fixed)

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Node:
            return assemble(cls, dict(zip(fixed + dynamic, (*structure, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __repr__(self) -> str:
        public = {f.name: getattr(self, f.name) for f in fields_of(self) if f.name[0] != "_"}
        return describe(type(self).__name__, public)

    def _replace(self, **changes: Any) -> Self:
        return assemble(type(self), vars(self) | changes)


def fields_of(node: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(node)


def assemble(cls: type[T], values: dict[str, Any]) -> T:
    """An instance with these fields, unchecked."""
    node = object.__new__(cls)
    vars(node).update(values)
    return node


def cast(tree: T, dtype: DTypeLike) -> T:
    """Convert the floating-point leaves to `dtype`."""

    def convert(leaf: Any) -> jax.Array:
        floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, dtype if floating else None)

    return jax.tree.map(convert, tree)


def select(condition: jax.Array, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def with_leaves(tree: T, leaves: dict[int, Any]) -> T:
    """The tree, with the leaves at these positions replaced."""
    old, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [leaves.get(i, leaf) for i, leaf in enumerate(old)])
