"""Inputs on which a default could be wrong without a word."""

import io
import subprocess
import sys
import warnings
import zipfile

import jax
import numpy as np
import pytest
from reference import assert_close
from sklearn import exceptions

import ovkjax as ovk
from ovkjax._base import memory

ONE = ovk.OutputKernel.identity(1)
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (64, 2))
Y = np.sin(X) + 0.2 * rng.normal(size=(64, 2))
COUPLED = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel(np.array([[1, 0.5], [0.5, 1]])))


@pytest.mark.slow
@pytest.mark.parametrize("objective", [ovk.objectives.evidence, ovk.objectives.loo])
def test_a_float32_gradient_of_a_sum_with_an_intercept_is_right_or_nan(objective):
    X = np.random.default_rng(1).normal(size=(200, 4)).astype(np.float32)
    Y = (np.sin(X[:, :3]) + 0.01 * np.random.default_rng(2).normal(size=(200, 3))).astype(
        np.float32
    )
    a, b = (ovk.OutputKernel.from_diagonal(values) for values in ([1, 0.5, 2], [0.3, 1, 1]))

    @jax.jit
    def value(scale, lam, X):
        kernel = ovk.Separable(ovk.RBF(scale), a) + ovk.Separable(ovk.Linear(), b)
        return objective(kernel, ovk.dataset(X, Y), lam, intercept=True)

    for lam in 1e-4, 1e-5, 1e-6, 1e-7:
        got = float(jax.grad(value)(3.0, lam, X))
        want = (value(3.001, lam, X.astype(float)) - value(2.999, lam, X.astype(float))) / 0.002
        assert got == pytest.approx(float(want), rel=0.05) or (np.isnan(got) and lam < 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [ovk.losses.Quantile(0.8), ovk.losses.Huber(0.2)])
def test_a_robust_fit_ignores_how_wild_a_target_is(loss):
    def predictions(value):
        wild = Y.astype(np.float32)
        wild[0, 0] = value
        data = ovk.dataset(X.astype(np.float32), wild)
        return ovk.fit(COUPLED, data, 1e-3, loss=loss, intercept=True).predict(X)

    assert np.abs(predictions(20) - predictions(1e8)).max() < 2e-3


@pytest.mark.slow
def test_a_quantile_fit_of_each_output_is_its_own_in_any_units():
    units, loss = np.array([1e-4, 1e4]), ovk.losses.Quantile(0.7)

    def predictions(units):
        kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        data = ovk.dataset(X.astype(np.float32), (Y * units[None]).astype(np.float32))
        return (
            ovk.fit(kernel, data, 1e-3 / units, loss=loss, intercept=True).predict(X) / units[None]
        )

    assert np.abs(predictions(units) - predictions(np.ones(2))).max() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", ovk.losses.Huber(1.0)])
def test_clustered_centers_are_flagged_and_drawn_ones_are_apart(loss):
    x = np.linspace(0, 1, 200, dtype=np.float32)[:, None]
    y, kernel = np.sin(12 * x[:, 0]), ovk.Separable(ovk.RBF(0.3), ONE)
    for width in 1e-5, 1e-3, 1e-2:
        centers = np.r_[x[::70], 0.5 + width * np.linspace(-1, 1, 37, dtype=np.float32)[:, None]]
        with pytest.warns(ovk.ConvergenceWarning, match="act as fewer"):
            ovk.fit(kernel, ovk.dataset(x, y), 1e-3, solver=ovk.Nystrom(centers), loss=loss)

    twins = np.r_[x[::5], x[::5] + 1e-6, x[::5], x[::5] - 1e-6]
    data = ovk.dataset(twins, np.sin(12 * twins[:, 0]))
    model = ovk.fit(
        ovk.Separable(ovk.RBF(0.03), ONE), data, 1e-3, solver=ovk.Nystrom(20), loss=loss
    )
    assert np.diff(np.sort(model.X[:, 0])).min() > 0.02


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lam": 1e-9},
        {"solver": ovk.Nystrom(12)},
        pytest.param({"loss": ovk.losses.Quantile()}, marks=pytest.mark.slow),
    ],
)
def test_conformal_refuses_fitted_rows(options):
    model = ovk.fit(COUPLED, data := ovk.dataset(X, Y), **{"lam": 1e-3} | options)
    others = ovk.dataset(np.r_[X[:9:-1], X + 0.1], np.r_[Y[:9:-1], Y])
    for rows in [data] if "solver" in options else [data, others]:
        with pytest.raises(ValueError, match="fitted to"):
            ovk.conformal(model, rows)


def test_conformal_takes_new_observations_at_the_fitted_inputs():
    design, mask = np.r_[X[:32], X[:32]], np.arange(128).reshape(64, 2) % 3 > 0
    old, new = (np.sin(design) + 0.2 * rng.normal(size=(64, 2)) for _ in range(2))
    model = ovk.fit(COUPLED, ovk.dataset(design, old, mask=mask), 1e-3)
    for held_out in ovk.dataset(design, new), ovk.dataset(design, old, mask=~mask):
        assert np.abs(ovk.conformal(model, held_out).radius - 0.4).max() < 0.2
    with pytest.raises(ValueError, match="fitted to"):
        ovk.conformal(model, ovk.dataset(design, old, mask=mask))


def test_a_certificate_is_vacuous_if_the_commoner_label_does_as_well():
    y = np.where(np.arange(4000) % 40 < 2, 1.0, -1.0)
    data = ovk.dataset(np.ones(4000), y, task=np.arange(4000) % 2)
    model = ovk.fit(ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(2)), data, 1e-3)
    certificate = ovk.bounds.certify(model, data, kernel_candidates=1)
    assert 0.05 < certificate.value < 0.5
    assert certificate.vacuous


def repacked(compression=zipfile.ZIP_STORED, **members):
    model = ovk.fit(COUPLED, ovk.dataset(X, Y), 1e-3)
    ovk.save(stream := io.BytesIO(), model)
    old, out = zipfile.ZipFile(stream), io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, content)
    return model, io.BytesIO(out.getvalue())


def npy(count, content=b""):
    header = {"descr": "|u1", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue() + content


def test_load_inflates_only_what_it_needs_and_can_afford():
    bomb = npy(2**25, bytes(2**25))
    model, file = repacked(zipfile.ZIP_DEFLATED, spare=bomb)
    assert_close(ovk.load(file).predict(X), model.predict(X))
    for member, compression, message in [
        (bomb, zipfile.ZIP_DEFLATED, "is compressed"),
        (npy(1, b"1"), zipfile.ZIP_BZIP2, "is compressed"),
        (npy(10**13), zipfile.ZIP_STORED, "has 0 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ovk.load(repacked(compression, **{"0.npy": member})[1])


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/docker/a", "memory/memory.limit_in_bytes")],
)
def test_the_memory_is_at_most_the_containers(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f"{2**29}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert memory._within.__wrapped__(-1, -1) == 2**29


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_fit_keeps_within_a_limit_that_is_set_later():
    code = """
import resource, numpy as np, psutil, pytest, ovkjax as ovk
x = np.linspace(0, 9, 14000)
kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
ovk.fit(kernel, ovk.dataset(x[:50], x[:50]), 1e-3)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 750 * 2**20,) * 2)
with pytest.raises(ValueError, match="GiB"):
    ovk.fit(kernel, ovk.dataset(x, np.sin(x)), 1e-4, solver=ovk.Direct())
assert abs(ovk.fit(kernel, ovk.dataset(x, np.sin(x)), 1e-4).predict([4.0]) - np.sin(4)) < 1e-2
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


@pytest.mark.parametrize("category", [ovk.ConvergenceWarning, exceptions.ConvergenceWarning])
def test_either_filter_catches_an_estimators_warning(category):
    estimator = ovk.sklearn.OVKRidge(ovk.RBF(0.3), lam=1e-8, solver=ovk.CG(max_iter=1, rank=1))
    with warnings.catch_warnings(action="ignore"), pytest.raises(category):  # noqa: PT012
        warnings.filterwarnings("error", category=category)
        estimator.fit(X, Y)
