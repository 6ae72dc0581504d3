"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes.

It needs Matplotlib: `pip install matplotlib`.
"""

try:
    from ._results import bound_terms, convergence, history, lam_path, spectrum, task_correlation
    from ._uncertainty import bands, coverage, field
except ModuleNotFoundError as error:
    raise ImportError("ovkjax.plot needs Matplotlib: pip install matplotlib.") from error

__all__ = [
    "bands",
    "bound_terms",
    "convergence",
    "coverage",
    "field",
    "history",
    "lam_path",
    "spectrum",
    "task_correlation",
]
