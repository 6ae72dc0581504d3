"""A fitted model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base import checks
from .._base.devices import require_room, tile_size
from .._base.linalg import magnitude, mm, sqrt, symmetrize
from .._base.programs import program
from .._base.pytree import Node, cast, static
from .._base.tiles import map_blocks
from .._data.dataset import Dataset, read_inputs, read_task, task_condition
from .._data.layouts import Tasks
from .._gram.build import build
from .._gram.operators import Gram, SeparableGram
from .._kernels.operator import Kernel
from .._kernels.task_matrix import TaskMatrix, require_square
from .._solvers.cg import SolveInfo
from . import continuum
from .problem import Solution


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
        coef = solution.coef if data.task is None else solution.coef[:, 0]
        return cls(
            kernel=cast(kernel, data.X.dtype),
            lam=lam,
            X=data.X,
            task=data.task,
            coef=coef,
            intercept=continuum.fill_intercept(kernel, data, solution.intercept),
            info=solution.info,
            loss=loss,
            _primal=solution.primal,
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
        return _predict(self, X, task)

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
        gram = self._gram().separable
        assert gram is not None
        k = gram.input.kernel
        if self._primal is not None:
            Z = _feature_coef(gram, self._primal, self._entries)
            return lambda X: mm(k._features(k._embed(X)), Z)
        C = gram.tasks.scatter(self._entries)
        if self._expansion is not None:
            C = _corrected(C, gram.output, self._expansion)
        return lambda X: gram.input.cross(k._embed(X), C)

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

    def _at(self, data: Dataset) -> Float[Array, "n k"]:
        """f at the entries of another data set."""
        return _predict(self, data.X, data.task).reshape(data.Y.shape)

    @property
    def rkhs_norm(self) -> Float[Array, ""]:
        """‖f‖, whose square λ multiplies. For a separable kernel it is ‖A^{1/2}V‖₂."""
        return _rkhs_norm(self)

    @property
    def singular_values(self) -> Float[Array, " m"]:
        """Those of V, the operator that stacks the tasks' functions, largest first.

        They come from VVᵀ, so those below √eps times the largest are rounding.
        """
        if self._gram().separable is None:
            raise ValueError("Only a separable kernel has a V, and so singular values.")
        return _singular_values(self)

    def _gram(self) -> Gram:
        return build(self.kernel, self.X, Tasks(self.task, len(self.intercept)), memory=0)

    @property
    def _entries(self) -> Float[Array, "n k"]:
        return self.coef.reshape(len(self.X), -1)


@program
def _predict(model: Model, X: Array, task: Array | None) -> Array:
    gram, m = model._gram(), len(model.intercept)
    shape = len(X), m if task is None else 1
    require_room("The prediction", shape, X.dtype, 2, "Predict fewer rows at a time.")

    def block(rows: tuple[Array, Array | None]) -> Array:
        X, task = rows
        tasks = Tasks(task, m)
        if model._primal is not None:
            assert gram.separable is not None
            kernel = gram.separable.input.kernel
            values = tasks.expand(kernel._features(kernel._embed(X)), model._primal)
        elif model._expansion is not None:
            assert gram.separable is not None
            K = gram.separable.input
            values = tasks.gather(K.cross(K.kernel._embed(X), model._expansion))
        elif task is None:
            values = gram.cross(X, model._entries)
        else:
            values = gram.cross_at(X, task, model._entries)
        valid = jnp.all(jnp.isfinite(X), 1)
        if task is not None:
            valid &= task_condition(task, m)[0]
        return jnp.where(valid[:, None], values + tasks.spread(model.intercept), jnp.nan)

    if len(X) == 0:
        values = jnp.zeros((0, m), X.dtype)
    else:
        values = map_blocks(block, (X, task), tile_size())
    return values[:, 0] if task is not None or model._flat else values


def task_products(model: Model) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """VVᵀ = B CᵀKC B over a unit squared, and that unit."""
    require_square(len(model.intercept), model.X.dtype)
    if model._primal is not None:
        unit = magnitude(model._primal)
        return mm(model._primal.T / unit, model._primal / unit), unit
    gram = model._gram().separable
    assert gram is not None
    weights = model._expansion
    if weights is None:
        weights = gram.output.apply(gram.tasks.scatter(model._entries))
    unit = magnitude(weights)
    return symmetrize(mm(weights.T / unit, gram.input.matmul(weights / unit))), unit


@program
def _singular_values(model: Model) -> Array:
    products, unit = task_products(model)
    return unit * sqrt(jnp.linalg.eigvalsh(products)[::-1])


@program
def _rkhs_norm(model: Model) -> Array:
    gram, unit = model._gram(), magnitude(model.coef)
    C = model._entries / unit
    if model._primal is None:
        return unit * sqrt(jnp.sum(C * gram.matvec(C)))
    assert gram.separable is not None
    # ‖f‖² = max over Z of 2⟨V, Z⟩ - ⟨Z, ZB⟩, and the maximiser is ΦᵀC.
    V = model._primal / unit
    Z = _feature_coef(gram.separable, V, C)
    return unit * sqrt(jnp.sum(Z * (2 * V - gram.separable.output.apply(Z))))


def _feature_coef(gram: SeparableGram, V: Float[Array, "p m"], C: Array) -> Float[Array, "p m"]:
    """ΦᵀC. It cancels at small λ, so it is corrected from V."""
    return _corrected(gram.tasks.contract(gram.input.features, C), gram.output, V)


def _corrected(
    Z: Float[Array, "p m"], B: TaskMatrix, V: Float[Array, "p m"]
) -> Float[Array, "p m"]:
    """Z, made to satisfy ZB = V wherever B can be inverted."""
    b, basis = jax.lax.stop_gradient(B).eigh(jnp.ones_like(V[0]))
    kept = b > 1e-4 * jnp.max(b)
    gains = jnp.where(kept, 1 / jnp.where(kept, b, 1), 0)
    return Z + jax.lax.stop_gradient(basis.back(basis.into(V - B.apply(Z)) * gains[None]))
