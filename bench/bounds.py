"""Check the bounds against a simulation and against held-out rows: `python bench/bounds.py`.

The certificate reads Fashion-MNIST's 10,000 test images from $OVKJAX_DATA/fashion_mnist.
"""

import gzip
import os
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ovkjax as ovk
import ovkjax.bounds

B = np.array([[0.75, 0.25], [0.25, 0.75]])
KERNEL = ovk.Separable(ovk.Linear(), ovk.OutputKernel(B))
NOISE = 0.5  # uniform within ± this, in each output
PAIRS = [(0, 5), (1, 7), (2, 9), (3, 8), (4, 6)]


@dataclass
class Simulation:
    """Uniform x with the features √(2tⱼ)·cos(πjx), tⱼ = j⁻ᵇ, so that T is diag(t) ⊗ B.

    The target is T^((c-1)/2) g with ‖g‖ = 1. g's components fall as j^(-1/2), so the target is no
    smoother than c says.
    """

    b: float
    c: float
    features: int

    def __post_init__(self) -> None:
        self.j = np.arange(1.0, self.features + 1)
        self.t = self.j**-self.b
        values, Q = np.linalg.eigh(B)
        self.spectrum = np.outer(self.t, values)
        g = np.outer(self.j**-0.5, [1, 1])
        rotated = self.spectrum ** ((self.c - 1) / 2) * g / np.linalg.norm(g)
        self.target = rotated * np.sqrt(values) @ Q.T

    def draw(self, n: int, rng: np.random.Generator) -> ovk.Dataset:
        X = np.sqrt(2 * self.t) * np.cos(np.pi * np.outer(rng.random(n), self.j))
        return ovk.dataset(X, X @ self.target + rng.uniform(-NOISE, NOISE, (n, 2)))

    def excess_risk(self, data: ovk.Dataset, lam: float) -> float:
        V = np.asarray(ovk.fit(KERNEL, data, lam).predict(np.eye(self.features)))
        return float(self.t @ np.sum((V - self.target) ** 2, 1))


def rates(b: float, c: float, repeats: int = 20) -> tuple[float, float]:
    """The rate that `spectral_decay` predicts from 1,024 rows, and the one that fits show."""
    world, rng = Simulation(b, c, features=200), np.random.default_rng(0)
    decay = ovk.bounds.spectral_decay(KERNEL, world.draw(1024, rng), smoothness=c)
    assert decay.power_law
    sizes, risks = 4 ** np.arange(4, 8), []
    for n in sizes:
        lam = float(n**-decay.lam_rate)
        risks.append(np.mean([world.excess_risk(world.draw(n, rng), lam) for _ in range(repeats)]))
    return float(decay.rate), float(-np.polyfit(np.log(sizes), np.log(risks), 1)[0])


def theorem_5(n: int = 2_000_000, repeats: int = 20) -> tuple[ovk.bounds.ExcessRisk, list[float]]:
    """The bound at its best λ, from the population's N and κ, and the excess risks of real fits."""
    world, rng = Simulation(2, 2, features=8), np.random.default_rng(0)
    risk = ovk.bounds.minimize_excess_risk(
        KERNEL,
        world.draw(n, rng),
        source_norm=1,
        squared_noise_bound=2 * NOISE**2,
        smoothness=world.c,
        effective_dimension=lambda lam: (1 / (1 + lam / world.spectrum)).sum(),
        kappa=2 * world.t.sum() * np.linalg.norm(B),
    )
    return risk, [world.excess_risk(world.draw(n, rng), float(risk.lam)) for _ in range(repeats)]


def fashion_tasks() -> tuple[ovk.Dataset, ovk.Dataset]:
    """Five pairs of classes, each split at random into 1,600 and 400 rows."""
    folder = Path(os.environ["OVKJAX_DATA"]) / "fashion_mnist"

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    X = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 784) / 255
    labels, rng = read("t10k-labels-idx1-ubyte.gz", 8), np.random.default_rng(0)
    rows = np.stack([rng.permutation(np.flatnonzero(np.isin(labels, pair))) for pair in PAIRS])
    y = np.where(np.isin(labels, [first for first, _ in PAIRS]), 1.0, -1.0)

    def subset(rows: np.ndarray) -> ovk.Dataset:
        task = np.repeat(np.arange(len(PAIRS)), rows.shape[1])
        return ovk.dataset(X[rows.ravel()], y[rows.ravel()], task=task)

    return subset(rows[:, :1600]), subset(rows[:, 1600:])


def certificate(
    loss: str, lams: tuple[float, ...] = (3e-2, 1e-2, 3e-3, 1e-3), bound: Any = ovk.bounds.certify
) -> tuple[float, Any, float]:
    """The λ whose certificate is least, that certificate, and the error on the held-out rows."""
    train, test = fashion_tasks()
    kernel = ovk.Separable(ovk.RBF(7.0), ovk.OutputKernel.identity(len(PAIRS)))
    models = [ovk.fit(kernel, train, lam, loss=loss) for lam in lams]
    results = [bound(model, train, kernel_candidates=1) for model in models]
    best = int(np.argmin([result.value for result in results]))
    wrong = np.sign(models[best].predict(test.X, test.task)) != test.Y[:, 0]
    return lams[best], results[best], float(np.mean(np.asarray(wrong)))


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    start = time.perf_counter()
    print("Excess risk against n, from 256 to 16,384 rows")
    print("  b  c  true rate  predicted  measured")
    for b, c in [(2, 1), (2, 2), (3, 1), (3, 1.5)]:
        predicted, measured = rates(b, c)
        print(f"{b:3}{c:4}{b * c / (b * c + 1):10.3f}{predicted:11.3f}{measured:10.3f}")

    risk, actual = theorem_5()
    print(f"\nTheorem 5 on 2,000,000 rows\n{risk}")
    print(f"The largest excess risk of {len(actual)} fits: {max(actual):.3g}")

    for bound, loss in product((ovk.bounds.certify, ovk.bounds.pac_bayes), ("squared", "hinge")):
        lam, result, error = certificate(loss, bound=bound)
        print(f"\nFashion-MNIST, {loss} loss, lam = {lam:g}\n{result}\nHeld-out error: {error:.4f}")
    print(f"\n{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
