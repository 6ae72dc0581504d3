"""What `tune` minimises, as a function of free parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from .._base import devices, lapack, loops
from .._base.linalg import epsilon, full_precision, mm
from .._base.pytree import assemble, static
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._evidence.criteria import Criterion
from .._kernels.forms import Diagonal, Full
from .._kernels.operator import Kernel, KernelSum, Separable
from .._kernels.output import OutputKernel
from .._optimize.objective import Evaluation, Local, Objective
from .._ridge.arguments import Settings
from .._solvers.system import DualSystem
from . import units
from .transforms import Free, from_free

# Rounding moves K's eigenvalues by about eps·√n of its diagonal. The shift stays this far above.
_FLOOR = 30
# Noise gives large coefficients that cancel. Rounding them leaves a float32 solve within its
# tolerance at a shift of this many eps, times the noise's share and the root of a row's neighbours.
_NOISY_FLOOR = 2e4
# A decrease is not worth a step if it is below this many nats, or this much for each entry.
_NATS, _SHARE = 0.05, 1e-5


class Search(Objective):
    """The parameters are those of `unconstrain`, and "lam", the logarithm of λ above its floor.

    Attributes:
        kernel, lam: they supply what is held.
        pooled: the tasks whose λ follows the others', in proportion to `levels`.
        stretch: the whole data's weight over this data's, so that a part has the same shift nλ.
        noise: a rehearsal's error over the targets' spread, or None if no floor rests on it.
        patience: what multiplies the decrease that counts as negligible.
        curved: whether evaluations bring a stand-in for the Hessian.
    """

    criterion: Criterion
    kernel: Kernel
    data: Dataset
    lam: Array
    settings: Settings
    pooled: Bool[Array, " m"] | None
    levels: Float[Array, " m"]
    stretch: Any
    patience: Any
    names: tuple[str, ...] = static()
    penalty: Callable[[OutputKernel], Any] | None = static()
    logarithmic: bool = static()
    curved: bool = static()
    noise: Float[Array, ""] | None = None

    def floor(self, kernel: Kernel) -> Array:
        """The least λ that the precision can tell from zero. Finitely many features need none."""
        X = self.data.X
        return self._resolved([term for term in kernel.terms if not 0 < term._width(X) < len(X)])

    def _resolved(self, terms: Sequence[Kernel]) -> Array:
        data = self.data
        sizes = [units.on_few_rows(term, data).diagonal().mean(0) for term in terms]
        size = sum(sizes, jnp.zeros(data.num_tasks, data.Y.dtype)) * units.mean_weights(data)
        rows = jnp.sum(data.weights > 0).astype(size.dtype) * self.stretch
        size *= _FLOOR
        if self.noise is not None:
            reach = sum(
                own * units.relatedness(t, data) for own, t in zip(sizes, terms, strict=True)
            )
            size += _NOISY_FLOOR * self.noise * reach * units.mean_weights(data)
        least = epsilon(size) * jnp.sqrt(rows) * size / (data.weights.sum() * self.stretch)
        return least if self.lam.ndim else least.max()

    def encode(self, kernel: Kernel, lam: Array) -> Array:
        """The parameter "lam" for this λ, or for one just above the floor."""
        floor = 0 if self.penalty is not None else self.floor(kernel)
        return jnp.log(jnp.maximum(lam - floor, floor))

    def decode(self, params: Free) -> tuple[Kernel, Array]:
        kernel = from_free(self.kernel, params)
        if "lam" not in params:
            return kernel, self.lam
        logs = params["lam"]
        if self.pooled is not None:
            levels, leading = jnp.log(self.levels), ~self.pooled | self.pooled.all()
            logs = jnp.where(self.pooled, levels + jnp.mean(logs - levels, where=leading), logs)
        if self.penalty is None:
            return kernel, jnp.exp(logs) + self.floor(kernel)
        change = logs - jnp.log(self.lam)
        return kernel, self.lam * jnp.exp(change - change.mean())

    def _total(self, params: Free, nudges: dict[int, Array]) -> tuple[Array, Any]:
        """`nudges` are zeros that are added to some terms' B, for the gradient in that."""
        kernel, lam = self.decode(params)
        arguments = _nudged(kernel, nudges), self.data, lam * self.stretch, self.settings
        objective, info, worked = self.criterion.examine(*arguments)
        value = objective if self.logarithmic or self.criterion.supplied else jnp.log(objective)
        for term in kernel.terms:
            if self.penalty is not None and isinstance(term, Separable):
                with full_precision():
                    value += jnp.asarray(self.penalty(term.output), value.dtype)
        return value, (objective, info.converged, worked)

    def gradient(self, params: Free) -> Free:
        return jax.grad(self._total, has_aux=True)(params, {})[0]

    def evaluate(self, params: Free, extra: None) -> Evaluation:
        nudges = jax.tree.map(jnp.zeros_like, self._outputs(params)) if self.curved else {}
        (value, (objective, solved, worked)), (grad, in_outputs) = jax.value_and_grad(
            self._total, (0, 1), has_aux=True
        )(params, nudges)
        steepest = jnp.max(jnp.abs(ravel_pytree(grad)[0]))
        local = Local(self.patience * jnp.maximum(_NATS / units.counts(self.data).sum(), _SHARE))
        kernel, lam = self.decode(params)
        local = local._replace(rounding=jnp.max(self._resolved(kernel.terms) / lam))
        if worked is not None:
            local = local._replace(error=worked.error, variance=worked.variance)
        if self.curved:
            local = self._curvature(local, params, grad, in_outputs, worked)
        value = jnp.where(solved, value, jnp.nan)
        return Evaluation(value, grad, steepest, objective, None, local)

    def _curvature(
        self, local: Local, params: Free, grad: Free, in_outputs: dict[int, Array], worked: Any
    ) -> Local:
        information = worked.information(partial(self._changes, params, worked.batch))
        return local._replace(information=information, bend=self._bend(params, grad, in_outputs))

    def _outputs(self, params: Free) -> dict[int, Array]:
        """B, or its diagonal, for each term in which it is free."""
        terms, found = from_free(self.kernel, params).terms, {}
        for i, term in enumerate(terms):
            prefix = "output." if len(terms) == 1 else f"{i}.output."
            if isinstance(term, Separable) and any(name.startswith(prefix) for name in params):
                found[i] = term.output._resolve(self.lam.dtype).values
        return found

    def _changes(self, params: Free, batch: int, f: Callable[[DualSystem], Array]) -> Array:
        """The derivative of f in each parameter. Those of B and λ never differentiate K."""
        device, rows = devices.current(), {}
        batch = min(batch, max(device.budget // (8 * device.tile**2 * self.lam.dtype.itemsize), 1))
        for cheap in (False, True):
            if not (part := {k: v for k, v in params.items() if _spares_input(k) == cheap}):
                continue
            point, unravel = ravel_pytree(part)

            def moved(point: Array, unravel: Any = unravel) -> Array:
                kernel, lam = self.decode(params | unravel(point))
                arguments = kernel, self.data, lam * self.stretch, self.settings
                return f(self.criterion.system(*arguments))

            def along(direction: Array, moved: Any = moved, point: Array = point) -> Array:
                return jax.jvp(moved, (point,), (direction,))[1]

            directions = loops.vary(jnp.eye(len(point), dtype=point.dtype), like=point)
            found = map_batched(along, directions, batch)
            for name in sorted(part):
                size = len(ravel_pytree(part[name])[0])
                rows[name], found = found[:size], found[size:]
        return jnp.concatenate([rows[name] for name in sorted(rows)])

    def _bend(self, params: Free, grad: Free, in_outputs: dict[int, Array]) -> Array:
        """What the parametrisation adds to the Hessian, in magnitude. The information lacks it,
        and it is all that there is near a singular B or an input that does not matter."""
        point, unravel = ravel_pytree(params)

        def linear(point: Array) -> Array:
            terms = jax.tree.map(jnp.multiply, self._outputs(unravel(point)), in_outputs)
            return sum((term.sum() for term in terms.values()), jnp.zeros((), point.dtype))

        # A logarithm adds its own gradient.
        logs = {
            name: jax.tree.map(jnp.zeros_like if _is_output(name) else jnp.abs, slope)
            for name, slope in grad.items()
        }
        bend = jnp.diag(ravel_pytree(logs)[0])
        if not in_outputs:
            return bend
        values, vectors = lapack.eigh(jax.hessian(linear)(point))
        return bend + mm(vectors * jnp.abs(values)[None], vectors.T)


def _is_output(name: str) -> bool:
    return ".output." in f".{name}"


def _spares_input(name: str) -> bool:
    return name == "lam" or _is_output(name)


def _nudged(kernel: Any, nudges: dict[int, Array]) -> Kernel:
    terms = list(kernel.terms)
    for i, nudge in nudges.items():
        values = terms[i].output._resolve(nudge.dtype).values + nudge
        form = (Full, {"matrix": values}) if nudge.ndim == 2 else (Diagonal, {"diagonal": values})
        terms[i] = terms[i]._replace(output=OutputKernel._of(assemble(*form)))
    return terms[0] if len(terms) == 1 else assemble(KernelSum, {"_terms": tuple(terms)})
