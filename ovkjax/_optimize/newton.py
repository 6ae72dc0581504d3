"""Damped Newton steps on a stand-in for the Hessian, at the price of one evaluation each.

The stand-in gives good steps from afar, but converges only linearly. So the last few short steps
correct it by the BFGS formula, with Powell's damping (Nocedal and Wright, 2006, "Numerical
optimization", sections 6.1 and 18.3).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .._base import lapack, loops
from .._base.linalg import divide, epsilon, mm
from .._base.pytree import select
from .objective import Evaluation, Local, Move, lost_in, rounding

# How many steps correct the matrix.
_PAIRS = 6
# A gain is clear of a random gradient's noise if it is this many times what that would promise.
_CLEAR = 10
# The parameters are logarithms or of order one, so a step of a few units is a long one.
_LONGEST = 2.0
# A failed step is cut to this share, at most so often.
_CUT, _MOST_CUTS = 0.3, 10
# The damping, as a share of the steepest slope. It vanishes at the optimum.
_DAMPING = 0.05
# Without this much on the unit diagonal, rounding drives steps along what changes nothing.
_RIDGE = 1e-7
# The least and the most that a step is stretched by. Twice a right step would gain nothing.
_STRETCHES = 0.5, 1.6


class _Memory(NamedTuple):
    origin: Array
    value: Array
    grad: Array
    step: Array
    gain: Array
    noise: Array
    stretch: Array  # of the step, over Newton's
    cuts: Array
    pairs: Float[Array, "k 2 p"]  # steps, and the changes of gradient over them


class Newton(NamedTuple):
    """`near` is the longest step over which the curvature counts as constant."""

    near: float = 0.05

    @property
    def ours(self) -> bool:
        return True

    def init(self, params: Any) -> _Memory:
        x = ravel_pytree(params)[0]
        zero, never = jnp.zeros_like(x), jnp.full((), jnp.inf, x.dtype)
        pairs = jnp.zeros((_PAIRS, 2, len(x)), x.dtype)
        none = jnp.zeros_like(never)
        return _Memory(x, never, zero, zero, never, none, none + 1, jnp.int32(0), pairs)

    def carry(self, params: Any, old: _Memory) -> _Memory:
        """A start on a similar function. Each evaluation brings its own curvature."""
        return self.init(params)

    def move(self, params: Any, at: Evaluation, old: _Memory, value_fn: Any) -> Move:
        (x, unravel), grad, local = ravel_pytree(params), ravel_pytree(at.grad)[0], at.local
        assert local is not None
        finite, first = at.is_finite(), jnp.isinf(old.value)
        change, slopes = at.value - old.value, jnp.sum((grad + old.grad) * old.step) / 2
        noise = rounding(old.noise, old.step, change, slopes, local)
        # Near the optimum, differences of values drown in noise, but slopes still tell.
        level = (change <= 100 * epsilon(x) + 4 * local.error + 2 * noise) & (slopes < 0)
        accept = finite & ((change < 0) | level)

        # A random gradient's differences tell of the curvature only while they are far above noise.
        clear = (local.variance == 0) | (old.gain > _CLEAR * local.variance * len(x))
        near = ~first & (jnp.max(jnp.abs(old.step)) <= self.near) & clear
        pair = jnp.stack([old.step, grad - old.grad])[None]
        pairs = jnp.where(near, jnp.concatenate([old.pairs[1:], pair]), 0)
        step, freedom = _direction(grad, local, pairs)
        gain = -jnp.sum(grad * step) / 2
        # Go as much farther as the last step should have gone, unless the pairs see to that.
        short = divide(jnp.sum(old.grad * old.step), jnp.sum((old.grad - grad) * old.step))
        stretch = jnp.clip(jnp.where(short > 0, old.stretch * short, jnp.inf), *_STRETCHES)
        stretch = jnp.where(first | near, 1, stretch)
        step *= stretch
        step *= _LONGEST / jnp.maximum(jnp.max(jnp.abs(step)), _LONGEST)
        fresh = _Memory(x, at.value, grad, step, gain, noise, stretch, jnp.int32(0), pairs)
        cut = old._replace(step=_CUT * old.step, stretch=_CUT * old.stretch)
        cut = cut._replace(noise=noise, cuts=old.cuts + 1)
        new = select(accept, fresh, cut)

        # At the optimum, this gradient's noise and the last one's each promise half of this.
        random = gain <= 1.5 * local.variance * (freedom + 2)
        settled = finite & random & (local.variance > 0)
        settled |= lost_in(noise, new.gain, local)
        stuck = (first & ~finite) | (new.cuts > _MOST_CUTS)
        return Move(unravel(new.origin + new.step), new, stuck, gain, settled)


def _direction(grad: Array, local: Local, pairs: Array) -> tuple[Array, Array]:
    """Newton's step, and about how many parameters the information determines."""
    assert local.information is not None
    assert local.bend is not None
    if local.information.ndim == 3:
        return _by_blocks(grad, local, pairs)
    H = local.information + local.bend

    def corrected(H: Array, pair: Array) -> Array:
        s, y = pair
        Hs = mm(H, s)
        expected, found = jnp.sum(s * Hs), jnp.sum(s * y)
        share = jnp.where(found >= 0.2 * expected, 1, divide(0.8 * expected, expected - found))
        y = share * y + (1 - share) * Hs
        return H - divide(jnp.outer(Hs, Hs), expected) + divide(jnp.outer(y, y), jnp.sum(s * y))

    H = loops.fold(corrected, H, pairs)
    H += _DAMPING * jnp.max(jnp.abs(grad)) * jnp.eye(len(H), dtype=H.dtype)
    unit = divide(1, jnp.sqrt(jnp.abs(jnp.diagonal(H))))
    values, vectors = lapack.psd_eigh(unit[:, None] * H * unit[None])
    vectors *= unit[:, None]
    inverse = mm(vectors / (values + max(100 * epsilon(H), _RIDGE))[None], vectors.T)
    return -mm(inverse, grad), jnp.sum(inverse * local.information)


def _by_blocks(grad: Array, local: Local, pairs: Array) -> tuple[Array, Array]:
    """For m problems in one, whose parameters are interleaved. Each has a step of its own."""

    def one(grad: Array, information: Array, bend: Array, pairs: Array) -> tuple[Array, Array]:
        step, freedom = _direction(grad, Local(information=information, bend=bend), pairs)
        return step * _LONGEST / jnp.maximum(jnp.max(jnp.abs(step)), _LONGEST), freedom

    assert local.information is not None
    assert local.bend is not None
    shape = -1, len(local.information)
    blocks = grad.reshape(shape), local.information, local.bend, pairs.reshape(_PAIRS, 2, *shape)
    steps, freedom = jax.vmap(one, (1, 0, 0, 3), (1, 0))(*blocks)
    return steps.ravel(), freedom.sum()
