"""One step of an optimiser, at the price of one evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from .._base.linalg import epsilon
from .._base.pytree import cast, select
from .objective import Evaluation, Local, Move, lost_in, rounding

# How many steps L-BFGS needs before it can tell a small gain from a flat direction.
_SEASONED = 10


def _optax() -> Any:
    import optax  # this takes half a second, and Newton's steps do without

    return optax


class Given(NamedTuple):
    """A user's optax optimiser."""

    optimizer: Any

    @property
    def ours(self) -> bool:
        return False

    def init(self, params: Any) -> Any:
        return self.optimizer.init(params)

    def move(self, params: Any, at: Evaluation, state: Any, value_fn: Callable[..., Array]) -> Move:
        updates, state = (
            _optax()
            .with_extra_args_support(self.optimizer)
            .update(at.grad, state, params, value=at.value, grad=at.grad, value_fn=value_fn)
        )
        return Move(_optax().apply_updates(params, updates), state, ~at.is_finite())


class _Search(NamedTuple):
    memory: Any
    origin: Array
    value: Array
    direction: Array
    slope: Array
    length: Array
    low: Array
    high: Array
    trials: Array
    recent: Array  # the greatest of the last few gains


class LBFGS(NamedTuple):
    """optax's L-BFGS direction, with a weak Wolfe search that makes one trial a step.

    optax's own searches call the objective themselves, and cannot hand back its solution. Each
    trial would start its solve cold, and the accepted one be solved again for its gap.
    """

    memory_size: int = 20

    @property
    def ours(self) -> bool:
        return True

    def init(self, params: Any) -> _Search:
        x = ravel_pytree(params)[0]
        zero = jnp.zeros((), x.dtype)
        memory = cast(_optax().scale_by_lbfgs(self.memory_size).init(x), x.dtype)
        never, none = zero + jnp.inf, jnp.int32(0)
        return _Search(memory, x, never, jnp.zeros_like(x), zero, zero, zero, zero, none, zero)

    def carry(self, params: Any, old: _Search) -> _Search:
        """A start on a similar function, with the curvature that this one showed."""
        return self.init(params)._replace(
            memory=old.memory._replace(params=ravel_pytree(params)[0])
        )

    def move(self, params: Any, at: Evaluation, old: _Search, value_fn: Any) -> Move:
        x, unravel = ravel_pytree(params)
        grad, finite, first = ravel_pytree(at.grad)[0], at.is_finite(), jnp.isinf(old.value)
        slope, local = jnp.sum(grad * old.direction), at.local or Local()
        # Near the optimum, differences of values drown in rounding, but slopes still tell.
        change, slopes = at.value - old.value, old.length * (slope + old.slope) / 2
        level = (change <= 100 * epsilon(x) + 4 * local.error) & (slope <= -0.8 * old.slope)
        lower = finite & ((at.value <= old.value + 1e-4 * old.length * old.slope) | level)
        accept = lower & (first | (slope >= 0.9 * old.slope) | (old.trials >= 8))

        lbfgs = _optax().scale_by_lbfgs(self.memory_size)
        memory = select(first | (slope > old.slope), old.memory, self.init(params).memory)
        ascent, memory = lbfgs.update(grad, memory, x)
        direction = -jnp.where(jnp.sum(ascent * grad) > 0, ascent, grad)
        # The parameters are logarithms or of order one, so a step of a few units is a long one.
        reach = jnp.max(jnp.abs(direction), initial=1e-30)
        length = jnp.where(memory.count == 1, 0.3 / reach, jnp.minimum(1, 2 / reach))
        zero = jnp.zeros_like(length)
        slope = jnp.sum(grad * direction)
        recent = jnp.maximum(-slope / 2, old.recent / 2)
        bracket = zero, zero + jnp.inf, jnp.int32(0)
        fresh = _Search(memory, x, at.value, direction, slope, length, *bracket, recent)

        low, high = select(lower, (old.length, old.high), (old.low, old.length))
        length = jnp.where(jnp.isinf(high), 3 * low, low + 0.4 * (high - low))
        retry = old._replace(length=length, low=low, high=high, trials=old.trials + 1)
        retry = retry._replace(recent=jnp.maximum(-old.slope / 2, old.recent / 2))

        new = select(accept, fresh, retry)
        stuck = (first & ~finite) | (new.trials > 15)
        gain, step = -new.slope / 2, old.length * old.direction
        settled = lost_in(rounding(zero, step, change, slopes, local), new.recent, local)
        settled |= (new.memory.count >= _SEASONED) & (new.recent < local.variance * len(x))
        return Move(unravel(new.origin + new.length * new.direction), new, stuck, gain, settled)


def read_optimizer(optimizer: Any) -> Given | LBFGS:
    if optimizer is None:
        return LBFGS()
    optax = _optax()
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be from optax, such as optax.adam(0.1); got {optimizer!r}."
        )
    return Given(optimizer)
