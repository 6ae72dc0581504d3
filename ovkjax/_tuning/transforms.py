"""Maps between a kernel's parameters and free real numbers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks, lapack
from .._base.linalg import epsilon, mm, symmetrize
from .._base.pytree import fields_of
from .._kernels.base import Parametric
from .._kernels.supplied import is_own

K = TypeVar("K", bound=Parametric)
Free = dict[str, Any]
# The name under which a search moves the correlations of a matrix λ.
CORRELATION = "lam.correlation"


def _fields(node: Parametric, path: str) -> Iterator[tuple[str, str]]:
    """The fields that may hold other kernels, each with its path."""
    for field in fields_of(node):
        if not field.metadata:
            yield field.name, path if field.name.startswith("_") else f"{path}{field.name}."


def children(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, tuple):
        yield from ((f"{path}{i}.", item) for i, item in enumerate(node))
    elif isinstance(node, Parametric):
        yield from ((inner, getattr(node, name)) for name, inner in _fields(node, path))


def nodes_of(node: Any, path: str = "") -> dict[str, Any]:
    """Every part by its path. The terms of a sum of operator-valued kernels are a tuple."""
    found = {path: node}
    for inner, child in children(node, path):
        found |= nodes_of(child, inner)
    return found


def _map_parameters(function: Callable[[str, str, Any], Any], node: Any, path: str = "") -> Any:
    """Replace each parameter by `function(name, domain, value)`. Names are attribute paths."""
    if isinstance(node, tuple):
        return tuple(_map_parameters(function, item, inner) for inner, item in children(node, path))
    if not isinstance(node, Parametric):
        return node
    changes = {name: function(path + name, kind, value) for name, kind, value in node._parameters()}
    for name, inner in _fields(node, path):
        changes[name] = _map_parameters(function, getattr(node, name), inner)
    return node._replace(**changes)


def parameters(kernel: Parametric) -> dict[str, tuple[str, Any]]:
    """Each parameter's domain and value, by its name."""
    found: dict[str, tuple[str, Any]] = {}
    _map_parameters(lambda name, *rest: found.update({name: rest}), kernel)
    return found


def free_size(domain: str, value: Any) -> int:
    """How many free numbers stand for a parameter. A matrix has one more for each row's length."""
    size = sum(np.size(leaf) for leaf in jax.tree.leaves(value))
    return size + len(value) if domain in ("factor", "semidefinite", "definite") else size


def is_output(name: str) -> bool:
    return ".output." in f".{name}"


def is_input(name: str) -> bool:
    return name not in ("lam", CORRELATION) and not is_output(name)


def _undeclared(node: Any, path: str = "") -> Iterator[str]:
    """The fields of a user's own kernels that hold real numbers and are no parameters."""
    for name, _ in _fields(node, path) if is_own(node) else ():
        leaves = jax.tree.leaves(getattr(node, name), lambda x: isinstance(x, Parametric))
        if any(jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.floating) for leaf in leaves):
            yield path + name
    for inner, child in children(node, path):
        yield from _undeclared(child, inner)


def free_names(kernel: Parametric, fixed: Any, also: Iterable[str] = ()) -> tuple[str, ...]:
    """The parameters, and the names in `also`, that no entry of `fixed` matches."""
    names = [*parameters(kernel), *also]
    patterns = [fixed] if isinstance(fixed, str) else list(fixed or ())

    def matches(pattern: Any, name: str) -> bool:
        return f".{pattern}." in f".{name}."

    plain = list(_undeclared(kernel))
    if left := [name for name in plain if not any(matches(p, name) for p in patterns)]:
        checks.warn(
            f"The fields {left} hold numbers that will not be tuned. Declare each with "
            "ovk.parameter(), or name it in fixed=."
        )
    for pattern in patterns:
        # These two name parts of any separable kernel, even parts with no parameters.
        if pattern not in ("input", "output") and not any(
            matches(pattern, n) for n in names + plain
        ):
            raise ValueError(f"fixed names {pattern!r}, but the parameters are {names}.")
    return tuple(name for name in names if not any(matches(p, name) for p in patterns))


def _free_factor(factor: Array, nudge: float) -> Free:
    """Rows of unit length and their log lengths, so that tasks in any units move alike."""
    lengths = jnp.linalg.norm(factor, axis=1, keepdims=True)
    largest = jnp.max(lengths)
    lengths = jnp.where(lengths > 0, lengths, jnp.where(largest > 0, largest, 1))
    rows = factor / lengths
    # A direction that is absent has no gradient, so put a little of it in.
    _, values, Vt = lapack.svd(jax.lax.stop_gradient(rows))
    draw = np.random.default_rng(0).normal(0, len(values) ** -0.5, rows.shape).astype(rows.dtype)
    absent = (values < 1e-3 * nudge + 10 * jnp.finfo(rows.dtype).eps ** 0.5).astype(rows.dtype)
    rows += nudge * mm(mm(draw, Vt.T) * absent[None], Vt)
    return {"log_scale": jnp.log(lengths), "rows": rows}


def _free(domain: str, value: Any, nudge: float) -> Any:
    if domain in ("real", "tree"):
        return value
    if domain == "positive":
        return jnp.log(value)
    if domain == "nonnegative":
        return jnp.log(jnp.where(value == 0, nudge**2, value))
    if domain == "graph":
        return jnp.log(jnp.where(value == 0, 1, value))
    if domain == "factor":
        return _free_factor(value, nudge)
    size = jnp.sqrt(jnp.maximum(jnp.diagonal(value), 0))[:, None]
    unit = jnp.where(size > 0, size, 1)
    values, vectors = lapack.psd_eigh(value / unit / unit.T)
    return _free_factor(size * mm(vectors * jnp.sqrt(values)[None], vectors.T), nudge)


def _constrained(domain: str, free: Any, original: Any) -> Any:
    if domain in ("real", "tree"):
        return free
    if domain in ("positive", "nonnegative"):
        return jnp.exp(free)
    if domain == "graph":
        return jnp.where(original + original.T > 0, jnp.exp(symmetrize(free)), 0)
    factor = jnp.exp(free["log_scale"]) * free["rows"]
    return factor if domain == "factor" else mm(factor, factor.T)


def free_correlation(correlation: Array) -> Array:
    """Those of `correlation_from`, which grow as the logarithm of how nearly singular it is."""
    root = lapack.cholesky(correlation)
    return jnp.arcsinh(root / jnp.diagonal(root)[:, None])[np.tril_indices(len(root), -1)]


def correlation_from(free: Array, m: int) -> Array:
    """It stays far enough from singular to be factored, even if an output repeats another."""
    identity = jnp.eye(m, dtype=free.dtype)
    root = identity.at[np.tril_indices(m, -1)].set(jnp.sinh(free))
    root /= jnp.linalg.norm(root, axis=1, keepdims=True)
    least = epsilon(free) ** 0.5
    return (1 - least) * mm(root, root.T) + least * identity


def to_free(kernel: Parametric, names: tuple[str, ...], nudge: float) -> Free:
    return {
        name: _free(domain, jax.tree.map(jnp.asarray, value), nudge)
        for name, (domain, value) in parameters(kernel).items()
        if name in names
    }


def from_free(kernel: K, params: Free) -> K:
    def replace(name: str, domain: str, value: Any) -> Any:
        return _constrained(domain, params[name], value) if name in params else value

    return _map_parameters(replace, kernel)


def with_values(kernel: K, values: dict[str, Any]) -> K:
    return _map_parameters(lambda name, _, value: values.get(name, value), kernel)


def unconstrain(kernel: K, *, fixed: Any = ()) -> tuple[Free, Callable[[Free], K]]:
    """Free parameters for an optimiser, and the function that makes a valid kernel of them.

    Positive values become logarithms, and matrices factors. An output kernel keeps its form: a
    graph keeps its edges, and the identity has no parameters. A value on the boundary, such as a
    zero factor, would never move, so it starts about 1e-8 inside.

    Args:
        kernel: any kernel: operator-valued, scalar or output.
        fixed: names to leave out. A name matches any part of a parameter's dotted path, so
            "lengthscale", "output" and, in a sum, "1.input" all work.

    Returns:
        A dictionary from paths to free values, and `rebuild(params)`.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(2.0), ovk.OutputKernel.mean_coupled(3, 1.0, 0.1))
        >>> params, rebuild = ovk.unconstrain(kernel, fixed="eta")
        >>> sorted(params), float(rebuild(params).input.lengthscale)
        (['input.lengthscale', 'output.c'], 2.0)
    """
    if not isinstance(kernel, Parametric):
        raise ValueError(f"kernel must be one of the library's kernels; got {kernel!r}.")
    return to_free(kernel, free_names(kernel, fixed), 1e-4), partial(from_free, kernel)
