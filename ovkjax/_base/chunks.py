"""Running a caller's `vmap` in chunks, so that the batch's size does not set its memory.

A call cannot know that it will be batched, but a batching rule does. The rule here leaves a batch
that fits as it is, and loops over chunks of a larger one. What does not vary over the batch is then
computed once for each chunk. Derivatives are taken of the plain function, and so are not chunked.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from .autodiff import moving_leaves, zero_tangent
from .checks import is_traced
from .pytree import take, with_leaves
from .tiles import split

Flat = Callable[[list[Any]], list[Any]]
Room = Callable[[Any], int]  # from which arguments vary, to how many members fit


def in_chunks(function: Callable[..., Any], arguments: tuple[Any, ...], room: Room) -> Any:
    """`function(*arguments)`. `room` gets the arguments with a boolean for each leaf."""
    leaves, structure = jax.tree.flatten(arguments)
    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
    if not is_traced(lax.stop_gradient(traced)):  # no `vmap` can follow
        return function(*arguments)

    # A user's function may close over tracers, which the rules must see as arguments.
    trace = jax.make_jaxpr(lambda own: function(*with_leaves(arguments, own)), return_shape=True)
    closed, shapes = trace(traced)
    hidden, places, total = len(closed.consts), list(traced), len(leaves)
    code = closed.replace(consts=[np.zeros(())] * hidden)

    def plain(flat: list[Any]) -> list[Any]:
        return jaxpr_as_fun(code.replace(consts=flat[:hidden]))(*flat[hidden:])

    def members(flags: list[bool]) -> int:
        varies, unseen = dict(zip(places, flags[hidden:], strict=True)), any(flags[:hidden])
        return room(
            jax.tree.unflatten(structure, [unseen or varies.get(i, False) for i in range(total)])
        )

    flat = [*closed.consts, *traced.values()]
    result = _derived_from(plain, _chunking(plain, members, 1, [False] * len(flat)))(flat)
    return jax.tree.unflatten(jax.tree.structure(shapes), result)


def _chunking(function: Flat, room: Room, inner: int, varied: list[bool]) -> Flat:
    """For a function that has `inner` members already, in the arguments that `varied`."""
    single = jax.custom_batching.custom_vmap(function)

    @single.def_vmap
    def rule(size: Any, batched: Any, flat: list[Any]) -> tuple[list[Any], list[bool]]:
        (flags,) = batched
        varies = [a or b for a, b in zip(flags, varied, strict=True)]
        most = room(varies) // inner
        results = _batched_results(function, flags, flat)
        together = jax.vmap(function, (_axes(flags),), _axes(results))
        if not isinstance(size, int) or size <= most:  # an exported batch may have any size
            members = inner * size if isinstance(size, int) else inner
            return _chunking(together, room, members, varies)(flat), results

        def in_turn(flat: list[Any]) -> list[Any]:
            own = {i: leaf for i, leaf in enumerate(flat) if flags[i]}
            blocks = split(own, blocks=-(-size // max(most, 1)))
            stacked = lax.map(lambda block: together(with_leaves(flat, block)), blocks)
            return [
                leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])[:size]
                if flag
                else take(leaf, 0)
                for leaf, flag in zip(stacked, results, strict=True)
            ]

        return _chunking(in_turn, room, inner * max(most, 1), varies)(flat), results

    return single


def _axes(flags: list[bool]) -> list[int | None]:
    return [0 if flag else None for flag in flags]


def _batched_results(function: Flat, flags: list[bool], flat: list[Any]) -> list[bool]:
    """Which results vary. The others must stay shared, or what follows would repeat their work."""
    found: list[bool] = []
    watch = jax.custom_batching.custom_vmap(lambda results: results)

    @watch.def_vmap
    def record(size: Any, batched: Any, results: list[Any]) -> Any:
        found.extend(batched[0])
        return results, batched[0]

    shapes = jax.eval_shape(jax.vmap(lambda flat: watch(function(flat)), (_axes(flags),)), flat)
    return found or [False] * len(shapes)


def _derived_from(plain: Flat, chunking: Flat) -> Flat:
    """`chunking`, with the derivative of `plain`. A result that does not move has no tangent."""

    def rule(primals: Any, tangents: Any) -> Any:
        (flat,), moving, moved = primals, moving_leaves(tangents), set[int]()
        watch = jax.custom_jvp(lambda results: results)

        def record(primals: Any, tangents: Any) -> Any:
            moved.update(
                i for i, dot in enumerate(tangents[0]) if not isinstance(dot, SymbolicZero)
            )
            return primals[0], tangents[0]

        watch.defjvp(record, symbolic_zeros=True)
        start = {i: flat[i] for i in moving}
        results, dots = jax.jvp(
            lambda own: watch(plain(with_leaves(flat, own))), (start,), (moving,)
        )
        return results, [
            dot if i in moved else zero_tangent(results[i]) for i, dot in enumerate(dots)
        ]

    derived = jax.custom_jvp(lambda flat: chunking(flat))
    derived.defjvp(rule, symbolic_zeros=True)
    return derived
