"""A fitted model."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._base import checks, lapack
from .._base.devices import require_room
from .._base.linalg import divide, mm, sqrt
from .._base.padding import resized, rounded
from .._base.programs import is_eager, program
from .._base.pytree import Node, cast, static
from .._base.sharding import WHOLE, Shards
from .._base.tiles import map_blocks, tile_size
from .._data.arrays import from_origin, read_named, read_rows, read_task, to_device
from .._data.cartesian import Cartesian
from .._data.clocks import as_counts
from .._data.dataset import Dataset
from .._data.finding import declared, located
from .._data.grid import Grid
from .._data.layouts import layout_of
from .._data.names import Names
from .._data.origin import centered, uncentered
from .._kernels.custom import input_shape
from .._kernels.operator import Kernel, Separable
from .._solvers.route import SolveInfo
from . import continuum
from .expansion import Expansion, OnCenters, OnFeatures
from .holding import in_own_precision, of_each
from .problem import Solution

# A kernel entry takes about as long as this many multiplications in a matrix product.
_PRODUCTS_AN_ENTRY = 100
# Each query pads a posterior's factor anew. So that must be this many times smaller than a data set
# that is worth padding.
_COPY_COST = 8
# So many entries of the kernel take less time than a new grid of inputs does to compile.
_FEW_ENTRIES = 2**28


class Model(Node):
    """f(x) = Σᵢ K(x, xᵢ)cᵢ + intercept, as returned by `fit`.

    Attributes:
        kernel: the kernel, in the data's precision.
        lam: the λ it was fitted with: a scalar, (m,) or (m, m).
        X: the training inputs, or Nyström's centers.
        task: their task ids in the per-task layout, else None.
        coef: C, (n, m), or (n,) in the per-task layout. It is zero where nothing was observed.
            Under Nyström each term of a sum has its own, (terms, M, m).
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
    # At most one of the two kinds of weights is there. Only `_expansion` looks at which.
    _feature_weights: Float[Array, "p m"] | None
    _flat: bool = static()
    _center_weights: Float[Array, "*terms n m"] | None = None
    # Whether it was fitted in float64. JAX rounds arrays without a word when that type is off.
    _float64: bool = static(default=False)
    _times_in_seconds: bool = static(default=True)
    # q, if each task has several targets, as in `Dataset`.
    _targets: int = static(default=0)
    # If some inputs are far from zero: what rounding left of X, and from where they are measured.
    _rest: Float[Array, "n d"] | None = None
    _origin: Float[Array, " d"] | None = None
    # The columns of X and of Y, if they came as frames.
    _input_names: Names = static(default=None)
    _output_names: Names = static(default=None)
    # Where the training rows lie on a product of axes, if f is expanded on them.
    _grid: Grid | None = None

    @classmethod
    def _of(
        cls, kernel: Kernel, data: Dataset, lam: Array, solution: Solution, loss: str = "squared"
    ) -> "Model":
        on_rows = solution.support is None
        task = data.task if on_rows else None
        coef, weights = solution.coef, solution.primal
        if not on_rows and len(kernel.terms) > 1:
            shape = len(kernel.terms), -1, data.num_tasks
            coef, weights = coef.reshape(shape), solution.unknown.reshape(shape)
        return cls(
            kernel=cast(kernel, data.X.dtype),
            lam=lam,
            X=data.X if solution.support is None else solution.support,
            task=task,
            coef=coef if task is None else coef[:, 0],
            intercept=continuum.fill_intercept(kernel, data, solution.intercept),
            info=solution.info,
            loss=loss,
            _feature_weights=weights if on_rows else None,
            _center_weights=None if on_rows else weights,
            _flat=data._flat and data.task is None,
            _targets=data._targets,
            _float64=data.X.dtype.itemsize == 8,
            _grid=data._grid if on_rows and weights is None else None,
        )

    def _placed(self, data: Dataset, origin: Any) -> "Model":
        """As a fit to these data, given the fit to `data._from(origin)`."""
        named = self._replace(_input_names=data._input_names, _output_names=data._output_names)
        named = named._replace(_grid=self._grid and data._grid)
        if origin is None:
            return named
        X, rest = (data.X, data._rest) if self._expansion.on_rows else uncentered(self.X, origin)
        X, rest, origin = jax.tree.map(to_device, (X, rest, origin))
        return named._replace(X=X, _rest=rest, _origin=origin)

    @property
    def _local(self) -> "Model":
        """As programs take it, for inputs from `_read`."""
        X = self.X if self._origin is None else centered(self.X, self._rest, self._origin)
        return self._replace(X=X, _rest=None, _origin=None, _input_names=None, _output_names=None)

    def _aligned(self, data: Dataset, name: str) -> Dataset:
        """Other data, as `_local` takes them."""
        data = data._ordered(self._input_names, self._output_names, name)
        self._read(data.X)
        return data._from(self._origin)

    @property
    def _expansion(self) -> Expansion:
        common = self.kernel, self._local.X, self.task, self.coef, self.intercept.shape[-1]
        if self._feature_weights is not None:
            return OnFeatures(*common, self._feature_weights)
        if self._center_weights is not None:
            return OnCenters(*common, self._center_weights)
        return Expansion(*common, grid=self._grid)

    @in_own_precision
    def predict(self, X: Any, task: Any = None, *, grid: Any = None) -> Float[Array, "p *m"]:
        """f at new inputs, a tile at a time.

        Args:
            X: inputs, (p, d). If it is a frame and the model was fitted to one, its columns are
                matched by name.
            task: a task id for each row, (p,), or one id for all.
            grid: g positions at which to evaluate outputs that are functions, in place of those
                given to `OutputKernel.from_kernel`. An intercept is interpolated linearly between
                positions on a line, and otherwise comes from those that are alike under the kernel.

        Returns:
            Every task's value, (p, m). With `task`, or if Y was fitted as one vector, (p,).
            With `grid`, (p, g).
        """
        given, X = X, self._read(X)
        if grid is not None:
            grid = self._read_grid(grid, X, task)
            return continuum.on_grid(self._expansion, self.intercept, X, grid)
        task = self._read_task(task, len(X))
        if self._targets and task is not None:
            return self._of_task(self._local.predict(X), task)
        shards = Shards.of(X, task, self.X, self.coef)
        if shards.count == 1 and (cells := self._locate(given, X)) is not None:
            return _predict(self._local, X, task, shards, cells)
        return self._on_padded(lambda *given: _predict(*given, shards), self._local, X, task)

    @in_own_precision
    def impute(self, data: Dataset) -> Float[Array, "n *m"]:
        """The training data's Y, with each gap's expected value.

        That is f, and with a matrix λ also the gap's share of the noise that the rest of its row
        shows. A row of weight 0 takes f alone. For other rows, use `predict`.
        """
        if not isinstance(data, Dataset):
            raise ValueError(f"data must be the ovk.dataset of the fit; got {type(data).__name__}.")
        data = self._aligned(data, "data")
        checks.require(self._fitted_to(data))
        return _impute(self._local, data)

    def _fitted_to(self, data: Dataset) -> Iterator[checks.Condition]:
        """For data as `_local` takes them. Of a fit on centers, only the shapes can tell."""
        message = (
            "impute needs the data that the model was fitted to, and these have other {}. To fill "
            "the gaps of new rows, add them to the data and fit again."
        )
        yield data.num_tasks == len(self.intercept), message.format("tasks")
        if not self._expansion.on_rows:
            return
        alike = data.X.shape == self.X.shape and (data.task is None) == (self.task is None)
        yield alike, message.format("rows")
        pair = data.X.astype(self.X.dtype), self._local.X
        yield checks.ask(lambda xp, a, b: xp.all(a == b), *pair), message.format("rows")
        if data.mask is not None:
            pair = data.mask, self.coef.reshape(data.mask.shape)
            unused = checks.ask(lambda xp, seen, coef: xp.all(seen | ~(abs(coef) > 0)), *pair)
            yield unused, message.format("gaps")

    def _locate(self, given: Any, X: Any) -> Grid | None:
        """Where new inputs lie on the model's axes, if that is known and worth knowing."""
        if self._grid is None:
            return None
        if not checks.is_traced(X):
            many = len(X) * len(self.X) > _FEW_ENTRIES
            return located(np.asarray(X), self._grid, self._local.X) if many else None
        grid = declared(given, X.dtype) if isinstance(given, Cartesian) else None
        return grid if grid is not None and grid.columns == self._grid.columns else None

    def _on_padded(
        self, function: Callable[..., Array], holder: Any, X: Any, task: Any, held: int = 0
    ) -> Array:
        """`function(holder, X, task)`, for this model, or its posterior of `held` more numbers. An
        eager call pads the rows of both, so that new sizes rarely compile."""
        n, p, m = len(self.X), len(X), len(self.intercept)
        sharded = Shards.of(X, task, self.X, self.coef).count > 1
        if not p or sharded or not is_eager(holder, X, task):
            return function(holder, X, task)
        width = X.shape[1] + m
        rows = rounded(n, width + _COPY_COST * held // n, cost=p) if self._grid is None else n
        points = rounded(p, width, cost=n + m * held // _PRODUCTS_AN_ENTRY)
        return resized(function(holder._padded(rows), *resized((X, task), points, "edge")), p)

    def _padded(self, rows: int) -> "Model":
        """A row whose coefficients are zero adds nothing. Centers are as many as were asked for."""
        if not self._expansion.on_rows:
            return self
        X, task = resized((self.X, self.task), rows, "edge")
        grid = self._grid if rows == len(self.X) else None
        return self._replace(X=X, task=task, coef=resized(self.coef, rows), _grid=grid)

    def _without_padding(self, data: Dataset, padded: Dataset) -> "Model":
        if padded is data:
            return self
        return self._replace(X=data.X, task=data.task, coef=resized(self.coef, len(data.X)))

    @property
    def terms(self) -> tuple["Model", ...]:
        """A model for each of `kernel.terms`. With `intercept`, their predictions sum to f."""
        zero = self._replace(intercept=jnp.zeros_like(self.intercept))

        def of_term(term: Expansion) -> "Model":
            name = "_feature_weights" if term.on_rows else "_center_weights"
            return zero._replace(kernel=term.kernel, coef=term.coef, **{name: term.weights})

        return tuple(map(of_term, self._expansion.terms()))

    @property
    @in_own_precision
    def primal_coef(self) -> Float[Array, "d m"]:
        """The weights W of f(x) = x·W + intercept, (d, m) even if Y was one vector.

        Every term must be linear: `Separable` with `Linear`, or its `Columns`, multiples and sums.
        """
        for term in self.kernel.terms:
            if not (isinstance(term, Separable) and term.input._is_linear):
                raise ValueError(
                    f"primal_coef needs every term to be linear, and this one is not: {term}. For "
                    "a linear term of a sum, use model.terms[i].primal_coef."
                )
        return of_each(_primal_coef, self)

    @in_own_precision
    def potential(self, X: Any) -> Float[Array, " p"]:
        """φ with ∇φ = f, for a `CurlFree` kernel. Its additive constant is arbitrary.

        An intercept b contributes b·x. Where the field is minus the gradient, negate the result.
        """
        return continuum.potential(self._expansion, self.intercept, self._read(X))

    def _numbers(self, value: Any, name: str, trained_on: Array) -> Any:
        return value if self._times_in_seconds else checks.read(value, name, as_counts(trained_on))

    def _read_grid(self, grid: Any, X: Array, task: Any) -> Any:
        if task is not None:
            raise ValueError("Pass task= or grid=, not both: each chooses the outputs.")
        if forms := [term._sampled for term in self.kernel.terms if term._sampled]:
            grid = self._numbers(grid, "grid", forms[0].grid)
        return continuum.read_positions(self._expansion, X, grid)

    def _read_task(self, task: Any, rows: int) -> Any:
        if task is None:
            return None
        if not isinstance(task, list | tuple) and jnp.ndim(task) == 0:
            task = checks.namespace(task).broadcast_to(task, (rows,))
        return read_task(task, rows, len(self.intercept) // (self._targets or 1))

    def _of_task(self, values: Float[Array, "p m"], task: Any) -> Float[Array, "p q"]:
        """Each row's own task's targets, where a task has several."""
        blocks = values.reshape(len(values), len(self.intercept) // self._targets, self._targets)
        chosen = jnp.take_along_axis(blocks, jnp.asarray(task)[:, None, None], 1)[:, 0]
        return jnp.where(task[:, None] < 0, jnp.nan, chosen)

    def _read(self, X: Any) -> Any:
        """New inputs, checked, and measured from the model's origin."""
        rest = X._rest(self.X.dtype) if isinstance(X, Cartesian) else None
        X = from_origin(*self._read_rows(X), self._origin)
        if rest is not None and self._origin is not None:
            X += rest * (self._origin != 0)[None]
        checks.require(self.kernel._input_conditions(X))
        return X

    def _require_one(self) -> None:
        if self.intercept.ndim != 1:
            raise ValueError(
                "This is a batch of models. Call it under jax.vmap, as in jax.vmap(lambda m: "
                "m.predict(X))(batch), or take one by jax.tree.map(lambda a: a[0], batch)."
            )

    def _read_rows(self, X: Any) -> tuple[Any, Any]:
        self._require_one()
        X = read_named(self._numbers(X, "X", self.X), self._input_names, "X")
        if (shape := input_shape(self.kernel)) and X.shape[1:] == shape:
            X = X.reshape(len(X), self.X.shape[1])
        given, X = read_rows(X, self.X.dtype)
        if X.shape[1] != self.X.shape[1]:
            hint = " Pass a single point as X[None]." if X.shape == (self.X.shape[1], 1) else ""
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted on {self.X.shape[1]}.{hint}"
            )
        return given, X

    def _at(self, data: Dataset, shards: Shards = WHOLE) -> Float[Array, "n k"]:
        """f at the entries of another data set."""
        grid = data._grid if self._grid is not None and shards.count == 1 else None
        return _predict(self, data.X, data.task, shards, grid).reshape(data.Y.shape)

    @property
    @in_own_precision
    def rkhs_norm(self) -> Float[Array, ""]:
        """‖f‖, whose square λ multiplies. For a separable kernel it is ‖A^{1/2}V‖₂."""
        return of_each(_rkhs_norm, self)

    @property
    @in_own_precision
    def singular_values(self) -> Float[Array, " m"]:
        """Those of V, the operator that stacks the tasks' functions, largest first.

        They come from VVᵀ, so those below √eps times the largest are rounding.
        """
        if not isinstance(self.kernel, Separable):
            raise ValueError("Only a separable kernel has a V, and so singular values.")
        return of_each(_singular_values, self)


@program
def _predict(
    model: Model, X: Array, task: Array | None, shards: Shards, grid: Grid | None = None
) -> Array:
    m = len(model.intercept)
    shape = len(X), m if task is None else 1
    require_room("The prediction", shape, X.dtype, 2, "Predict fewer rows at a time.")
    if grid is not None:
        layout = layout_of(task, m)
        values = model._expansion.on_grid(X, layout, grid) + layout.spread(model.intercept)
        values = layout.marked(X, values)
    else:
        values = shards.map(_values, model, (X, task)) if len(X) else jnp.zeros((0, m), X.dtype)
    return values[:, 0] if task is not None or model._flat else values


def _values(model: Model, rows: tuple[Array, Array | None]) -> Float[Array, "p k"]:
    function = model._expansion.function()

    def block(rows: tuple[Array, Array | None]) -> Array:
        X, layout = rows[0], layout_of(rows[1], len(model.intercept))
        return layout.marked(X, function(X, layout) + layout.spread(model.intercept))

    return map_blocks(block, rows, tile_size())


@program
def _impute(model: Model, data: Dataset) -> Array:
    data = cast(data, model.X.dtype)
    Y = data.Y
    if data.mask is not None:
        expected = model._at(data)
        if model.lam.ndim == 2:
            noise = mm(model.coef.reshape(Y.shape), data._covariance(data._shift(model.lam)))
            expected += divide(noise, data.weights[:, None])
        Y = jnp.where(data.mask, Y, checks.poison(expected, model._fitted_to(data)))
    return Y[:, 0] if data.task is not None or model._flat else Y


@program
def _primal_coef(model: Model) -> Array:
    return model._expansion.linear_weights()


@program
def _rkhs_norm(model: Model) -> Array:
    return model._expansion.norm()


@program
def _singular_values(model: Model) -> Array:
    products, unit = model._expansion.task_products()
    return unit * sqrt(lapack.eigenvalues(products)[::-1])
