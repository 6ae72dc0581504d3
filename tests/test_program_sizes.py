"""Caps on what each main call compiles. Small jobs wait on the compiler, so caps only go down."""

import re

import jax
import numpy as np
import pytest
from reference import make

import ovkjax as ovk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The best λ is at an edge")]

LAMS = np.logspace(-4, 0, 8)


def variances(kernel, data):
    return ovk.posterior(kernel, data, 1e-2).variance(np.zeros((3, 2)))


def estimator(kernel, data):
    Y = np.where(data.mask, data.Y, np.nan)
    return ovk.sklearn.OVKRidgeCV().fit(np.asarray(data.X), Y)


def linear_fit(kernel, data):
    return ovk.fit(ovk.Separable(ovk.Linear(), kernel.output), data, 1e-2)


# Each call, and its most programs and operations.
CALLS = {
    "fit": (lambda *pair: ovk.fit(*pair, 1e-2), 2, 705),
    "fit by CG": (lambda *pair: ovk.fit(*pair, 1e-2, solver=ovk.CG()), 2, 1296),
    "linear fit": (linear_fit, 2, 1141),
    "sweep": (lambda *pair: ovk.sweep(*pair, LAMS), 3, 2057),
    "learn": (lambda *pair: ovk.learn_output_kernel(*pair, 1e-2), 6, 2366),
    "tune": (ovk.tune, 6, 5427),
    "posterior": (variances, 4, 1634),
    "estimator": (estimator, 9, 12370),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_first_call_stays_within_its_caps(name, compiled):
    call, most_programs, most_operations = CALLS[name]
    case = make("masked", n=60)
    kernel, data = case.kernel(), case.data()
    jax.clear_caches()
    programs = compiled(lambda: call(kernel, data))
    operations = sum(len(re.findall(r"\b(?:stablehlo\.\w+|call @)", text)) for text in programs)
    print(f"{name}: {len(programs)} programs, {operations} operations")
    assert 0 < len(programs) <= most_programs
    assert 0 < operations <= most_operations
