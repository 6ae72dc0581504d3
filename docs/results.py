"""What ovkjax's functions return. These classes have no public import path."""

from ovkjax._gram.operators import Gram
from ovkjax._learning.output import Learned
from ovkjax._learning.tune import Tuned
from ovkjax._selection.sweep import Path
from ovkjax._solvers.iterate import SolveInfo

__all__ = ["Gram", "Learned", "Path", "SolveInfo", "Tuned"]
