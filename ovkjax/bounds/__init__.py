"""Risk bounds of De Vito and Caponnetto (2005), Maurer's Rademacher bounds (2006), and PAC-Bayes.

Each function refuses data on which its theorem cannot hold: with a `ValueError` that gives the
reason, or with NaN where the data are traced.
"""

from ._certificate import Certificate, certify
from ._decay import SpectralDecay, spectral_decay
from ._dimension import effective_dimension, estimate_effective_dimension
from ._monte_carlo import estimate_rademacher
from ._pac_bayes import PACBayes, pac_bayes
from ._rademacher import rademacher, rademacher_graph
from ._report import Estimate
from ._risk import ExcessRisk, excess_risk, minimize_excess_risk
from ._schatten import (
    RankBound,
    expected_rademacher_rank,
    expected_rademacher_schatten,
    rademacher_rank,
    rademacher_schatten,
)

__all__ = [
    "Certificate",
    "Estimate",
    "ExcessRisk",
    "PACBayes",
    "RankBound",
    "SpectralDecay",
    "certify",
    "effective_dimension",
    "estimate_effective_dimension",
    "estimate_rademacher",
    "excess_risk",
    "expected_rademacher_rank",
    "expected_rademacher_schatten",
    "minimize_excess_risk",
    "pac_bayes",
    "rademacher",
    "rademacher_graph",
    "rademacher_rank",
    "rademacher_schatten",
    "spectral_decay",
]
