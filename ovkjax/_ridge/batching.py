"""How many members of a caller's `vmap` a whole call may take at once."""

from collections.abc import Callable
from typing import Any

import jax

from .._base import devices
from .._base.checks import is_traced
from .._base.chunks import in_chunks
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._solvers import plans, policy
from .arguments import Settings
from .padding import sizes_of


def within_budget(
    function: Callable[..., Any],
    kernel: Kernel,
    data: Dataset,
    settings: Settings,
    *others: Any,
    moving: str = "",
    **use: Any,
) -> Any:
    """`function(kernel, data, settings, *others)`, in chunks that fit the device's budget.

    Args:
        moving: the part of the kernel that each member changes for itself: "output", or "all".
        use: as in `Settings.route`.
    """
    arguments = kernel, data, settings, *others
    if not is_traced(arguments):
        return function(*arguments)
    sizes = sizes_of(kernel, data, settings)._replace(**use)
    if moving == "output":  # B becomes a full matrix, whatever form it starts from
        sizes = sizes._replace(
            structure=sizes.structure._replace(identity=False, independent=False)
        )
    sizes = sizes if settings.loss._is_squared else sizes.for_newton()
    options, device, centers = settings.options, devices.current(), settings.solver._centers
    method = policy.method_for(sizes, options, device)
    if method.small and not use:  # its solve has a rule of its own
        return function(*arguments)
    shares_input = sizes.structure.kronecker and method.name != "cg-joint"
    own = moving == "all" or (moving == "output" and not shares_input) or sizes.uneven

    def room(varies: Any) -> int:
        kernel, data, settings = varies[:3]
        parts = kernel.input if shares_input else kernel, data._replace(Y=False), settings
        apart = own or any(jax.tree.leaves(parts))
        return plans.members(method, sizes, options, device, apart, centers)

    return in_chunks(function, arguments, room)
