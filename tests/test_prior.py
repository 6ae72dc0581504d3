"""A search under a prior, within bounds, and with a traced choice of what moves, against SciPy."""

import jax
import numpy as np
import pytest
from reference import assert_close, dense_evidence, make
from scipy.optimize import minimize

import ovkjax as ovk
from ovkjax._evidence.exact import Evidence
from ovkjax._optimize.loop import read_schedule
from ovkjax._ridge.arguments import read_settings
from ovkjax._ridge.criterion import Case
from ovkjax._tuning.prior import Prior
from ovkjax._tuning.search import Search
from ovkjax._tuning.tune import find

pytestmark = pytest.mark.slow

CASE = make("complete", n=40, m=1).but(lengthscale=np.ones(2), B=np.eye(1))
# The logarithms of two lengthscales and of λ.
MEAN, WIDE = np.log([0.5, 2.0, 1e-2]), np.full(3, 50.0)
FLAT = Prior(MEAN, np.zeros(3), -WIDE, WIDE, np.ones(3, bool))
PRIORS = [
    FLAT._replace(precision=np.array([30.0, 0, 2])),
    FLAT._replace(high=np.array([np.log(0.7), 50, 50])),
    FLAT._replace(free=np.array([True, False, True])),
    FLAT._replace(free=np.array([True, True, False])),
]


def search(prior):
    kernel, data = CASE.kernel(ovk.OutputKernel.identity(1)), CASE.data()
    settings = read_settings(kernel, data, None, False, "squared", None)
    case, names = Case(kernel, data, np.asarray(1e-2), settings), ("input.lengthscale", "lam")
    given = Search(Evidence(), case, np.asarray(np.inf), names, prior=prior)
    tuned = find(given, "direct", read_schedule(None, 1e-7, 200), lam_given=True)
    assert tuned.converged
    return np.log(np.append(tuned.kernel.input.lengthscale, tuned.lam))


@pytest.mark.parametrize("prior", PRIORS)
def test_it_reaches_scipys_optimum_with_the_programs_of_any_other(prior, compiled):
    @jax.jit
    @jax.value_and_grad
    def objective(x):
        there = CASE.but(lengthscale=jax.numpy.exp(x[:2]), lam=jax.numpy.exp(x[2]))
        cost = (prior.precision * (x - MEAN) ** 2).sum() / 2
        return dense_evidence(there, False, CASE.mask.ravel()) + cost / 40

    bounds = [np.where(prior.free, side, MEAN) for side in (prior.low, prior.high)]
    best = minimize(objective, MEAN, jac=True, bounds=np.transpose(bounds), tol=1e-14)
    unrestricted = search(FLAT)
    assert np.abs(unrestricted - best.x).max() > 0.1
    assert compiled(lambda: search(prior)) == []
    assert_close(search(prior), best.x, 2e-3)
