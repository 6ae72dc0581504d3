"""A fitted model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base import checks, lapack
from .._base.devices import require_room
from .._base.linalg import magnitude, mm, sqrt, symmetrize
from .._base.padding import ladder, resized
from .._base.programs import is_eager, program
from .._base.pytree import Node, cast, static
from .._base.sharding import WHOLE, Shards
from .._base.tiles import map_blocks, tile_size
from .._data.arrays import read_inputs, read_task
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._gram.build import build
from .._gram.operators import Gram
from .._kernels.operator import Kernel, Separable
from .._kernels.task_matrix import TaskMatrix, require_square
from .._solvers.route import SolveInfo
from . import continuum
from .problem import Solution

# The kernel entries that padding may add to a prediction: a twentieth of the time to compile it.
_SPARE_ENTRIES = 2**23


class Model(Node):
    """f(x) = Σᵢ K(x, xᵢ)cᵢ + intercept, as returned by `fit`.

    Attributes:
        kernel: the kernel, in the data's precision.
        lam: the λ it was fitted with.
        X: the training inputs, or Nyström's centers.
        task: their task ids in the per-task layout, else None.
        coef: C, (n, m), or (n,) in the per-task layout. It is zero where nothing was observed.
        intercept: (m,), zeros if none was fitted.
        info: how the solve ended.
        loss: the name of the loss.
    """

    kernel: Kernel
    lam: Float[Array, " *m"]
    X: Float[Array, "n d"]
    task: Int[Array, " n"] | None
    coef: Float[Array, "n *m"]
    intercept: Float[Array, " m"]
    info: SolveInfo
    loss: str = static()
    _primal: Float[Array, "p m"] | None
    _flat: bool = static()
    # CB on Nyström's centers, where C alone loses accuracy if B is nearly singular.
    _expansion: Float[Array, "n m"] | None = None

    @classmethod
    def _of(
        cls, kernel: Kernel, data: Dataset, lam: Array, solution: Solution, loss: str = "squared"
    ) -> "Model":
        on_rows = solution.support is None
        task = data.task if on_rows else None
        return cls(
            kernel=cast(kernel, data.X.dtype),
            lam=lam,
            X=data.X if solution.support is None else solution.support,
            task=task,
            coef=solution.coef if task is None else solution.coef[:, 0],
            intercept=continuum.fill_intercept(kernel, data, solution.intercept),
            info=solution.info,
            loss=loss,
            _primal=solution.primal if on_rows else None,
            _expansion=None if on_rows else solution.primal,
            _flat=data._flat and data.task is None,
        )

    def predict(self, X: Any, task: Any = None, *, grid: Any = None) -> Float[Array, "p *m"]:
        """f at new inputs, a tile at a time.

        Args:
            X: inputs, (p, d).
            task: a task id for each row, (p,), or one id for all.
            grid: g positions at which to evaluate outputs that are functions, in place of those
                given to `OutputKernel.from_kernel`. An intercept is interpolated linearly between
                positions on a line, and is otherwise that of the nearest.

        Returns:
            Every task's value, (p, m). With `task`, or if Y was fitted as one vector, (p,).
            With `grid`, (p, g).
        """
        X = self._read(X)
        if grid is not None:
            if task is not None:
                raise ValueError("Pass task= or grid=, not both: each chooses the outputs.")
            return continuum.predict_on_grid(self, X, grid)
        if task is not None:
            if not isinstance(task, list | tuple) and jnp.ndim(task) == 0:
                task = checks.namespace(task).broadcast_to(task, (len(X),))
            task = read_task(task, len(X), len(self.intercept))
        shards = Shards.of(X, task, self.X, self.coef)
        if not len(X) or shards.count > 1 or not is_eager(self, X, task):
            return _predict(self, X, task, shards)
        # Padded, so that new sizes rarely compile. A row whose coefficients are zero adds nothing.
        n, p, width = len(self.X), len(X), X.shape[1] + len(self.intercept)
        rows = next((size for size in ladder(n, width) if (size - n) * p <= _SPARE_ENTRIES), n)
        points = next((size for size in ladder(p, width) if (size - p) * n <= _SPARE_ENTRIES), p)
        inputs, ids = resized((self.X, self.task), rows, "edge")
        coef, expansion = resized((self.coef, self._expansion), rows)
        model = self._replace(X=inputs, task=ids, coef=coef, _expansion=expansion)
        return resized(_predict(model, *resized((X, task), points, "edge"), shards), p)

    def _without_padding(self, data: Dataset, padded: Dataset) -> "Model":
        if padded is data:
            return self
        return self._replace(X=data.X, task=data.task, coef=resized(self.coef, len(data.X)))

    @property
    def terms(self) -> tuple["Model", ...]:
        """A model for each of `kernel.terms`. With `intercept`, their predictions sum to f."""
        zero = jnp.zeros_like(self.intercept)
        return tuple(self._replace(kernel=term, intercept=zero) for term in self.kernel.terms)

    def potential(self, X: Any) -> Float[Array, " p"]:
        """φ with ∇φ = f, for a `CurlFree` kernel. Its additive constant is arbitrary.

        An intercept b contributes b·x. Where the field is minus the gradient, negate the result.
        """
        return continuum.potential(self, self._read(X))

    def _uncoupled(self) -> Callable[[Array], Float[Array, "p m"]]:
        """X ↦ k(X, training inputs)C: a separable kernel's f before B is applied."""
        gram = self._gram()
        K, B = gram.parts()
        k = K.kernel
        if self._primal is not None:
            Z = _feature_coef(gram, self._primal, self._entries)
            return lambda X: mm(k._features(k._embed(X)), Z)
        C = gram.layout.scatter(self._entries)
        if self._expansion is not None:
            C = _corrected(C, B, self._expansion)
        return lambda X: K.cross(k._embed(X), C)

    def _read(self, X: Any) -> Any:
        if self.intercept.ndim != 1:
            raise ValueError("This is a batch of models: use jax.vmap(lambda m: m.predict(X)).")
        X = read_inputs(X, self.X.dtype)
        if X.shape[1] != self.X.shape[1]:
            hint = " Pass a single point as X[None]." if X.shape == (self.X.shape[1], 1) else ""
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted on {self.X.shape[1]}.{hint}"
            )
        checks.require(self.kernel._input_conditions(X))
        return X

    def _at(self, data: Dataset, shards: Shards = WHOLE) -> Float[Array, "n k"]:
        """f at the entries of another data set."""
        return _predict(self, data.X, data.task, shards).reshape(data.Y.shape)

    @property
    def rkhs_norm(self) -> Float[Array, ""]:
        """‖f‖, whose square λ multiplies. For a separable kernel it is ‖A^{1/2}V‖₂."""
        return _rkhs_norm(self)

    @property
    def singular_values(self) -> Float[Array, " m"]:
        """Those of V, the operator that stacks the tasks' functions, largest first.

        They come from VVᵀ, so those below √eps times the largest are rounding.
        """
        if not isinstance(self.kernel, Separable):
            raise ValueError("Only a separable kernel has a V, and so singular values.")
        return _singular_values(self)

    def _gram(self) -> Gram:
        return build(self.kernel, self.X, layout_of(self.task, len(self.intercept)))

    @property
    def _entries(self) -> Float[Array, "n k"]:
        return self.coef.reshape(len(self.X), -1)


@program
def _predict(model: Model, X: Array, task: Array | None, shards: Shards) -> Array:
    m = len(model.intercept)
    shape = len(X), m if task is None else 1
    require_room("The prediction", shape, X.dtype, 2, "Predict fewer rows at a time.")
    values = shards.map(_values, model, (X, task)) if len(X) else jnp.zeros((0, m), X.dtype)
    return values[:, 0] if task is not None or model._flat else values


def _values(model: Model, rows: tuple[Array, Array | None]) -> Float[Array, "p k"]:
    gram, m = model._gram(), len(model.intercept)

    def block(rows: tuple[Array, Array | None]) -> Array:
        X, task = rows
        layout = layout_of(task, m)
        if model._primal is not None:
            k = gram.parts()[0].kernel
            values = layout.expand(k._features(k._embed(X)), model._primal)
        elif model._expansion is not None:
            K = gram.parts()[0]
            values = layout.gather(K.cross(K.kernel._embed(X), model._expansion))
        elif task is None:
            values = gram.cross(X, model._entries)
        else:
            values = gram.cross_at(X, task, model._entries)
        valid = jnp.all(jnp.isfinite(X), 1)
        if task is not None:
            valid &= (task >= 0) & (task < m)
        return jnp.where(valid[:, None], values + layout.spread(model.intercept), jnp.nan)

    return map_blocks(block, rows, tile_size())


def task_products(model: Model) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """VVᵀ = B CᵀKC B over a unit squared, and that unit."""
    require_square(len(model.intercept), model.X.dtype)
    if model._primal is not None:
        unit = magnitude(model._primal)
        return mm(model._primal.T / unit, model._primal / unit), unit
    gram, weights = model._gram(), model._expansion
    K, B = gram.parts()
    if weights is None:
        weights = B.apply(gram.layout.scatter(model._entries))
    unit = magnitude(weights)
    return symmetrize(mm(weights.T / unit, K.matmul(weights / unit))), unit


@program
def _singular_values(model: Model) -> Array:
    products, unit = task_products(model)
    return unit * sqrt(lapack.eigenvalues(products)[::-1])


@program
def _rkhs_norm(model: Model) -> Array:
    gram, unit = model._gram(), magnitude(model.coef)
    C = model._entries / unit
    if model._primal is None:
        return unit * sqrt(jnp.sum(C * gram.matvec(C)))
    # ‖f‖² = max over Z of 2⟨V, Z⟩ - ⟨Z, ZB⟩, and the maximiser is ΦᵀC.
    V = model._primal / unit
    Z = _feature_coef(gram, V, C)
    return unit * sqrt(jnp.sum(Z * (2 * V - gram.parts()[1].apply(Z))))


def _feature_coef(gram: Gram, V: Float[Array, "p m"], C: Array) -> Float[Array, "p m"]:
    """ΦᵀC. It cancels at small λ, so it is corrected from V."""
    return _corrected(gram.features().contract(C), gram.parts()[1], V)


def _corrected(
    Z: Float[Array, "p m"], B: TaskMatrix, V: Float[Array, "p m"]
) -> Float[Array, "p m"]:
    """Z, made to satisfy ZB = V wherever B can be inverted."""
    b, basis = jax.lax.stop_gradient(B).eigh(jnp.ones_like(V[0]))
    kept = b > 1e-4 * jnp.max(b)
    gains = jnp.where(kept, 1 / jnp.where(kept, b, 1), 0)
    return Z + jax.lax.stop_gradient(basis.back(basis.into(V - B.apply(Z)) * gains[None]))
