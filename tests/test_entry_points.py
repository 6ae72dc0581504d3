"""What must hold of every call that takes a kernel and data."""

from functools import partial

import jax
import numpy as np
import pytest
from reference import assert_close, make

import ovkjax as ovk
from ovkjax import bounds, objectives

pytestmark = pytest.mark.filterwarnings("ignore:The best λ is at an edge")
NEW, STATED = make("complete").new, {"source_norm": 1.0, "squared_noise_bound": 1.0}
TRACE, SHORT = ovk.penalties.TraceInverse(), {"tol": 0.05, "progress": False}


def predictions(function, **options):
    def call(kernel, data, lam):
        result = function(kernel, data, lam, **options)
        return getattr(result, "model", result).predict(NEW)

    return call


def errors(**options):
    return lambda k, data, lam: ovk.sweep(k, data, [lam, 1.0], refit=False, **options).errors[0]


def value(function, **options):
    return lambda *arguments: function(*arguments, **options).value


# Each takes a kernel, data and a positive number. Scaling Y by s scales the result by s^power.
CALLS = {
    "fit": (predictions(ovk.fit, intercept=True), 1),
    "cg": (predictions(ovk.fit, solver=ovk.CG()), 1),
    "nystrom": (predictions(ovk.fit, solver=ovk.Nystrom(6)), 1),
    "norm": (lambda *a: ovk.fit(*a).rkhs_norm, 1),
    "singular_values": (lambda *a: ovk.fit(*a).singular_values, 1),
    "sweep": (errors(cv=3), 2),
    "sweep-loo": (errors(cv="loo"), 2),
    "sweep-penalty": (errors(cv=2, penalty=TRACE), 2),
    "learn": (predictions(ovk.learn_output_kernel, **SHORT), 1),
    "tune": (predictions(ovk.tune, fixed="output", **SHORT), 1),
    "tune-loo": (predictions(ovk.tune, objective="loo", fixed="output", **SHORT), 1),
    "tune-holdout": (predictions(ovk.tune, objective="holdout", fixed="output", **SHORT), 1),
    "evidence": (lambda *a: jax.numpy.exp(objectives.evidence(*a)), 1),
    "loo": (objectives.loo, 2),
    "holdout": (partial(objectives.holdout, cv=3), 2),
    "effective_dimension": (bounds.effective_dimension, 0),
    "estimate_effective_dimension": (value(bounds.estimate_effective_dimension), 0),
    "excess_risk": (value(bounds.excess_risk, **STATED), 0),
    "minimize_excess_risk": (
        lambda k, d, R: bounds.minimize_excess_risk(k, d, **STATED | {"source_norm": R}).value,
        0,
    ),
    "rademacher": (bounds.rademacher, 0),
    "rademacher_schatten": (bounds.rademacher_schatten, 0),
    "rademacher_rank": (value(bounds.rademacher_rank, rank=2), 0),
    "estimate_rademacher": (value(bounds.estimate_rademacher), 0),
}
QUICK = ("cg", "sweep-loo", "learn", "evidence", "rademacher")
each = pytest.mark.parametrize("name", CALLS)
each_compiled = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in CALLS]
)


def padded(dtype):
    """A problem whose last four rows have no weight."""
    case = make("complete", weighted=False)
    case.w[-4:] = 0
    return case, {name: np.asarray(a, dtype) for name, a in case.arrays().items()}


def compiled(name, case):
    @jax.jit
    def run(arrays):
        c = case.but(**arrays)
        return CALLS[name][0](c.kernel(), c.data(c.X.dtype), c.lam)

    return run


@each
def test_bad_arguments_raise(name):
    call, case = CALLS[name][0], make("complete", weighted=False)
    kernel, data = case.kernel(), case.data()
    for arguments, message in [
        ((kernel, data, -1.0), "must be"),
        ((kernel, data, np.nan), "must be"),
        ((kernel, data, "one"), "real numbers"),
        ((kernel, (case.X, case.Y), 1.0), "ovk.dataset"),
        ((kernel.input, data, 1.0), "operator-valued"),
        ((case.kernel(ovk.OutputKernel.identity(2)), data, 1.0), "2 tasks, but data has 3"),
        ((jax.tree.map(np.negative, kernel), data, 1.0), "positive"),
        ((case.but(lengthscale=np.ones(5)).kernel(), data, 1.0), "2 inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)


@each_compiled
@pytest.mark.grid(3)
def test_bad_traced_values_give_nan_and_padding_and_units_change_nothing(name):
    case, arrays = padded(np.float32)
    run, power = compiled(name, case), CALLS[name][1]
    expected = np.asarray(run(arrays))
    assert expected.dtype == np.float32
    assert np.isfinite(expected).all()

    for key, values in {
        "X": [np.nan, np.inf],
        "Y": [np.nan, np.inf],
        "w": [-0.1],
        "B": [-1e-3, np.nan],
        "lam": [-1e-3, np.inf, np.nan],
        "lengthscale": [0, -1],
    }.items():
        for bad in values:
            spoiled = arrays[key].copy()
            spoiled.flat[0] = bad
            assert np.isnan(run(arrays | {key: spoiled})).all(), (key, bad)

    for unit in np.float32([1e-13, 1e13]):
        scaled = np.asarray(run(arrays | {"Y": unit * arrays["Y"]}), float)
        assert_close(scaled / float(unit) ** power, expected, 2e-3)

    X, Y = arrays["X"].copy(), arrays["Y"].copy()
    X[-4:], Y[-4:] = 7, 1e3
    assert_close(run(arrays | {"X": X, "Y": Y}), expected, 2e-3)
    if "estimate" not in name:  # its draws depend on the shape
        fewer = case.but(mask=case.mask[:-4])
        assert_close(
            compiled(name, fewer)(arrays | {k: arrays[k][:-4] for k in "XYw"}), expected, 2e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in CALLS if CALLS[n][1] and n != "evidence"])
@pytest.mark.grid(3)
def test_targets_of_zero_give_zero(name):
    case, arrays = padded(float)
    result = compiled(name, case)(arrays | {"Y": 0 * case.Y})
    assert (result == 0).all()


def test_options_that_would_be_ignored_are_refused():
    case = make("complete", weighted=False)
    kernel, data = case.kernel(), case.data()
    for call, message in [
        (lambda: ovk.sweep(kernel, data, [1.0], tol=1e-8), "only with penalty"),
        (lambda: bounds.estimate_rademacher(kernel, data, 1.0, key=0), "jax.random.key"),
        (lambda: bounds.estimate_effective_dimension(kernel, data, 1, solver=ovk.Nystrom(5)), "CG"),
        (lambda: ovk.gram(kernel, data, memory="1G"), "number of bytes"),
        (lambda: ovk.gram(kernel, data).matvec(1j * case.Y), "real numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
