"""Print a small problem and GPyTorch's multitask posterior for it, which a test compares with.

python bench/gpytorch_reference.py > tests/fixtures/gpytorch.json
"""

import json
from typing import Any

import gpytorch
import torch

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
X, Y, new = torch.randn(10, 2), torch.randn(10, 3), torch.randn(2, 2)
F, v, noise = torch.randn(3, 2), torch.tensor([0.2, 0.5, 0.1]), torch.tensor([0.05, 0.3, 0.1])

kernel = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.RBFKernel(), 3, rank=2)
kernel.data_covar_module.lengthscale = 1.25
kernel.task_covar_module.covar_factor.data, kernel.task_covar_module.var = F, v
likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(3, has_global_noise=False)
likelihood.task_noises = noise


class Process(gpytorch.models.ExactGP):
    def forward(self, x: Any) -> Any:
        return gpytorch.distributions.MultitaskMultivariateNormal(torch.zeros(len(x), 3), kernel(x))


with torch.no_grad():
    result = Process(X, Y, likelihood).eval()(new)
    arrays = {"X": X, "Y": Y, "new": new, "F": F, "v": v, "noise": noise}
    arrays |= {"mean": result.mean, "covariance": result.covariance_matrix}
print(json.dumps({name: array.tolist() for name, array in arrays.items()}))
