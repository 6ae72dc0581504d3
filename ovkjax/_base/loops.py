"""JAX's loops, made to work inside a caller's `shard_map`.

There a loop's state must vary over the same mesh axes before a step as after it, and a state that
starts as a constant varies over none.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def _varying(leaf: Any) -> frozenset[str]:
    typed = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return typed.manual_axis_type.varying if typed.manual_axis_type else frozenset()


def vary(tree: T, like: Any) -> T:
    """The same values, marked as varying over every axis that some leaf of `like` varies over."""
    if not (axes := frozenset().union(*map(_varying, jax.tree.leaves(like)))):
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), tree)


def _settle(step: Callable[..., T], state: T) -> tuple[Callable[..., T], T]:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda new: new, state
    state = vary(state, like=(state, jax.eval_shape(step, state)))
    return lambda new: vary(new, like=state), state


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    mark, state = _settle(step, state)
    return lax.while_loop(unfinished, lambda old: mark(step(old)), state)


def scan(step: Callable[[T, Any], tuple[T, Any]], state: T, items: Any) -> tuple[T, Any]:
    mark, state = _settle(lambda s: step(s, jax.tree.map(lambda x: x[0], items))[0], state)

    def marked(old: T, item: Any) -> tuple[T, Any]:
        new, result = step(old, item)
        return mark(new), result

    return lax.scan(marked, state, items)


def fold(step: Callable[[T, Any], T], state: T, items: Any) -> T:
    return scan(lambda old, item: (step(old, item), None), state, items)[0]


def cond(condition: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
    """`lax.cond`. If the condition is known, the other branch is never traced or compiled."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, yes, no)
    return yes() if condition else no()


def switch(index: Any, branches: Sequence[Callable[[], T]], like: Any) -> T:
    """`lax.switch`, with results that all vary as `like` does."""
    return lax.switch(index, [lambda f=f: vary(f(), like) for f in branches])
