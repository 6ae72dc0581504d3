"""Each workload in the peers, at the best settings that we found for them."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

Call = Callable[[], dict[str, Any]]


def device_peak() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.max_memory_allocated() if torch and torch.cuda.is_available() else 0


def gram(d: Any, X: Any = None) -> np.ndarray:
    return rbf_kernel(d.X if X is None else X, d.X, gamma=0.5 / d.scale**2)


def kernel_ridge(d: Any) -> Call:
    ridge = KernelRidge(alpha=len(d.X) * d.lam, kernel="rbf", gamma=0.5 / d.scale**2)
    return lambda: {"coef": ridge.fit(d.X, d.Y).dual_coef_}


def _with_intercept(K: np.ndarray, Y: np.ndarray, alpha: float, rows: Any = None) -> np.ndarray:
    """Predictions at every row from a fit to `rows`, with an unpenalised constant for each output.

    `KernelRidge` has none, but one more column gives it exactly: with A = K + αI, the constant is
    b = 1ᵀA⁻¹y / 1ᵀA⁻¹1, and the coefficients are A⁻¹y - b A⁻¹1.
    """
    if rows is not None:
        K, Y = K[rows], Y[rows]
    ridge = KernelRidge(alpha=alpha, kernel="precomputed")
    ridge.fit(K if rows is None else K.compress(rows, 1), np.c_[Y, np.ones_like(Y[:, 0])])
    solved, ones = ridge.dual_coef_[:, :-1], ridge.dual_coef_[:, -1:]
    level = solved.sum(0) / ones.sum()
    return K.T @ (solved - ones * level) + level


def fifty_fits(d: Any) -> Call:
    """With missing outputs, each output takes a fit of its own, and they share one K."""

    def call() -> dict[str, Any]:
        last = {}
        for i, n in enumerate(np.linspace(300, len(d.X), 50).astype(int)):
            K, Y, alpha = rbf_kernel(d.X[:n], gamma=0.5 / d.scale**2), d.Y[:n], float(n * d.lam)
            if i % 2:
                columns = [_with_intercept(K, y[:, None], alpha, y > 0) for y in Y.T]
                last["masked"] = np.hstack(columns)
            else:
                last["complete"] = _with_intercept(K, Y, alpha)
        return last

    return call


def grid_search(d: Any) -> Call:
    grid, ridge = {"alpha": len(d.X) * d.lams}, KernelRidge(kernel="precomputed")

    def call() -> dict[str, Any]:
        search = GridSearchCV(ridge, grid, scoring="neg_mean_squared_error", cv=d.cv)
        search.fit(gram(d), d.Y)
        return {"lam": d.lams[search.best_index_], "error": -search.best_score_}

    return call


def himalaya_sweep(d: Any) -> Call:
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import solve_kernel_ridge_cv_eigenvalues

    backend, each = set_backend("torch_cuda" if d.cuda else "numpy"), d.Y.shape[1] > 100
    batches = {"n_targets_batch": 2000, "n_targets_batch_refit": 2000, "n_alphas_batch": 10}

    def call() -> dict[str, Any]:
        K, Y, alphas = backend.asarray(gram(d)), backend.asarray(d.Y), len(d.X) * d.lams
        best, _, scores = solve_kernel_ridge_cv_eigenvalues(
            K, Y, alphas, cv=d.cv, local_alpha=each, **batches if each else {}
        )
        errors = -backend.to_numpy(scores).ravel()
        lam = backend.to_numpy(best)[0] / len(d.X)
        return {"errors": errors} if each else {"lam": lam, "error": errors.mean()}

    return call


def himalaya_banded(d: Any) -> Call:
    """At its defaults: a random search over 100 mixes, by five folds."""
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import MultipleKernelRidgeCV

    backend = set_backend("torch_cuda" if d.cuda else "numpy")

    def kernels(X: np.ndarray) -> np.ndarray:
        return np.stack([X[:, band] @ d.X[:, band].T for band in d.bands])

    def call() -> dict[str, Any]:
        quiet = {"progress_bar": False}
        ridge = MultipleKernelRidgeCV("precomputed", solver_params=quiet, random_state=0)
        return {"predicted": backend.to_numpy(ridge.fit(kernels(d.X), d.Y).predict(kernels(d.new)))}

    return call


def _torch(d: Any, *names: str) -> list[Any]:
    import torch

    return [torch.as_tensor(getattr(d, name), device="cuda" if d.cuda else "cpu") for name in names]


def _solve(operator: Any, rhs: Any, tol: float, rank: int) -> np.ndarray:
    import torch
    from gpytorch import settings

    with (
        torch.no_grad(),
        settings.cg_tolerance(tol),
        settings.max_cg_iterations(10_000),
        settings.max_preconditioner_size(rank),
    ):
        return operator.solve(rhs).cpu().numpy()


def _rbf(d: Any, X: Any) -> Any:
    import gpytorch

    kernel = gpytorch.kernels.RBFKernel().to(X)
    kernel.lengthscale = d.scale
    return kernel.requires_grad_(False)


def gpytorch_fit(d: Any) -> Call:
    X, Y = _torch(d, "X", "Y")
    kernel = _rbf(d, X)
    return lambda: {
        "coef": _solve(kernel(X).evaluate_kernel().add_jitter(len(X) * d.lam), Y, d.tol, 400)
    }


def gpytorch_variances(d: Any) -> Call:
    """Its fast variances, by Lanczos (Pleiss et al., 2018), for one output: all share them."""
    import gpytorch
    import torch
    from gpytorch import settings

    X, Y, new = _torch(d, "X", "Y", "new")

    class Process(gpytorch.models.ExactGP):
        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), _rbf(d, X)(x))

    def call() -> dict[str, Any]:
        likelihood = gpytorch.likelihoods.GaussianLikelihood().to(X)
        likelihood.noise = len(X) * d.lam
        process = Process(X, Y[:, 0], likelihood).eval()
        with (
            torch.no_grad(),
            settings.fast_pred_var(),
            settings.eval_cg_tolerance(d.tol),
            settings.max_preconditioner_size(400),
        ):
            parts = [process(rows).variance for rows in new.split(2500)]
        return {"deviations": torch.cat(parts).sqrt().cpu().numpy()}

    return call


def gpytorch_masked(d: Any) -> Call:
    from linear_operator import operators

    X, Y, B, mask = _torch(d, "X", "Y", "B", "mask")
    kernel, used = _rbf(d, X), mask.ravel()

    def call() -> dict[str, Any]:
        whole = operators.KroneckerProductLinearOperator(kernel(X).to_dense(), B)
        system = operators.MaskedLinearOperator(whole, used, used).add_jitter(len(X) * d.lam)
        coef = np.zeros(d.Y.shape)
        coef[d.mask] = _solve(system, Y[mask], d.tol, 0)
        return {"coef": coef}

    return call


def gpytorch_evidence(d: Any) -> Call:
    """Ten steps, which all cost the same. It starts where ovkjax does, at the best amplitude."""
    import gpytorch
    import torch

    (X, Y), (n, m) = _torch(d, "X", "Y"), d.Y.shape
    amplitude = np.mean(d.Y * np.linalg.solve(gram(d) + n * d.lam * np.eye(n), d.Y))
    kernel = gpytorch.kernels.MultitaskKernel(_rbf(d, X), m, rank=m).to(X)
    kernel.task_covar_module.covar_factor.data = (0.99 * amplitude) ** 0.5 * torch.eye(m).to(X)
    kernel.task_covar_module.var = torch.full((m,), 0.01 * amplitude).to(X)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(m, has_task_noise=False).to(X)
    likelihood.noise = amplitude * n * d.lam
    adam = torch.optim.Adam(
        [*kernel.task_covar_module.parameters(), *likelihood.parameters()], 0.002
    )

    def call() -> dict[str, Any]:
        values = []
        for _ in range(10):
            adam.zero_grad()
            prior = gpytorch.distributions.MultitaskMultivariateNormal(
                torch.zeros_like(Y), kernel(X)
            )
            loss = -likelihood(prior).log_prob(Y) / (n * m)
            loss.backward()
            adam.step()
            values.append(loss.item())
        return {"start": values[0], "repeats": 10}

    return call


def gpytorch_steps(d: Any) -> Call:
    """Five steps on the exact evidence, with a lengthscale for each input and a full B."""
    import gpytorch
    import torch

    (X, Y), m = _torch(d, "X", "Y"), d.Y.shape[1]
    inputs = gpytorch.kernels.RBFKernel(ard_num_dims=X.shape[1])
    inputs.lengthscale = X.shape[1] ** 0.5
    kernel = gpytorch.kernels.MultitaskKernel(inputs, m, rank=m).to(X)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(m).to(X)
    adam = torch.optim.Adam([*kernel.parameters(), *likelihood.parameters()], 0.1)

    def call() -> dict[str, Any]:
        for _ in range(5):
            adam.zero_grad()
            prior = gpytorch.distributions.MultitaskMultivariateNormal(
                torch.zeros_like(Y), kernel(X)
            )
            loss = -likelihood(prior).log_prob(Y) / Y.numel()
            loss.backward()
            adam.step()
        return {"loss": loss.item()}

    return call


def gpytorch_readme(d: Any) -> Call:
    """A hundred Adam steps of its multitask model, which masks the gaps, and a prediction."""
    import gpytorch
    import torch

    def tensor(values: Any) -> Any:
        return torch.tensor(values, dtype=torch.float32, device="cuda" if d.cuda else "cpu")

    class Process(gpytorch.models.ExactGP):
        def __init__(self, X: Any, Y: Any) -> None:
            super().__init__(X, Y, gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
            self.kernel = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.RBFKernel(), 2, rank=2)

        def forward(self, x: Any) -> Any:
            mean = x.new_zeros(len(x), 2)
            return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.kernel(x))

    def call() -> dict[str, Any]:
        X, Y = tensor(d.first[0][:, None]), tensor(d.first[1])
        torch.manual_seed(0)
        process = Process(X, Y).to(X)
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)
        adam = torch.optim.Adam(process.parameters(), 0.1)
        with gpytorch.settings.observation_nan_policy("mask"):
            for _ in range(100):
                adam.zero_grad()
                (-evidence(process(X), Y)).backward()
                adam.step()
            with torch.no_grad():
                at = process.eval()(tensor([[8.0]]))
                return {"mean": at.mean.cpu().numpy(), "deviation": at.stddev.cpu().numpy()}

    return call


def dense_cholesky(d: Any) -> Call:
    B = np.linalg.inv((d.c + d.eta) * np.eye(139) - d.c / 139)

    def call() -> dict[str, Any]:
        G = (d.X @ d.X.T) * B[d.task][:, d.task]
        G.flat[:: len(G) + 1] += len(G) * d.lam
        factor = scipy.linalg.cho_factor(G.T, lower=True, overwrite_a=True, check_finite=False)
        V = (d.X.T * scipy.linalg.cho_solve(factor, d.Y, check_finite=False)) @ B[d.task]
        return {"predicted": np.sum(d.new * V.T[d.new_task], 1)}

    return call


def nystroem_ridge(d: Any) -> Call:
    """Features are made in blocks and centred in place, so that 2,000 of them fit in 12 GB."""

    def call() -> dict[str, Any]:
        features = Nystroem(gamma=0.5 / d.scale**2, n_components=2000, random_state=0).fit(d.X)
        F = np.empty((len(d.X), 2000), np.float32)
        for i in range(0, len(F), 8192):
            F[i : i + 8192] = features.transform(d.X[i : i + 8192])
        ridge = Ridge(len(F) * d.lam, solver="cholesky", copy_X=False).fit(F, d.Y)
        return {"error": np.mean((ridge.predict(features.transform(d.new)) - d.new_Y) ** 2)}

    return call


def gpboost_field(d: Any) -> Call:
    """An exponential kernel with a constant, by 20 neighbours, with its variances."""
    import gpboost

    def call() -> dict[str, Any]:
        model = gpboost.GPModel(
            gp_coords=d.X, cov_function="exponential", gp_approx="vecchia", num_neighbors=20
        )
        model.fit(y=d.Y, X=np.ones((len(d.Y), 1)))
        ones = np.ones((len(d.new), 1))
        found = model.predict(gp_coords_pred=d.new, X_pred=ones, predict_var=True)
        return {"predicted": found["mu"], "variance": found["var"]}

    return call
