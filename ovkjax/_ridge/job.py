"""What every call that returns a model does around its work.

Its inputs are measured from their origin, and lose their names, until the model is returned. A
caller's `vmap` runs in chunks that fit the device's budget.
"""

from collections.abc import Callable
from typing import Any

import jax

from .._base import devices
from .._base.checks import is_traced
from .._base.chunks import in_chunks
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._solvers import plans, policy
from .arguments import Settings, localized
from .model import Model
from .padding import sizes_of


def run_job(
    function: Callable[..., Any],
    kernel: Kernel,
    data: Dataset,
    settings: Settings,
    *others: Any,
    moving: str = "",
    **use: Any,
) -> Any:
    """`function(kernel, data, settings, *others)`, which is a model or has one as `.model`.

    Args:
        moving: the part of the kernel that each member of a batch changes: "output", or "all".
        use: as in `Settings.route`.
    """
    rows, settings, origin = localized(kernel, data, settings)
    result = _within_budget(function, (kernel, rows, settings, *others), moving, use)
    if isinstance(result, Model):
        return result._placed(data, origin)
    return result._replace(model=result.model and result.model._placed(data, origin))


def _within_budget(
    function: Callable[..., Any], arguments: tuple[Any, ...], moving: str, use: dict[str, Any]
) -> Any:
    kernel, data, settings = arguments[:3]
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
