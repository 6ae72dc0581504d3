"""Time the calls that are many programs each, and compare their answers with a CPU's."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
from child import Emit, result
from jobs import problem
from worker import timed

import ovkjax as ovk

# Both sides compute in float32, and a search stops anywhere within its tolerance.
APART = 2e-2


def free(d: Any) -> ovk.Separable:
    return ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel(np.eye(3) + 0.5))


def with_gaps(d: Any) -> ovk.Dataset:
    return ovk.dataset(d.X, d.Y, mask=np.random.default_rng(0).random(d.Y.shape) < 0.6)


def tune(d: Any) -> Any:
    tuned = ovk.tune(free(d), with_gaps(d), progress=False)
    assert tuned.converged
    return tuned.model.predict(d.new)


def posterior(d: Any) -> Any:
    return ovk.posterior(free(d), with_gaps(d), d.lam).variance(d.new) ** 0.5


def per_task_sweep(d: Any) -> Any:
    """The last task has one row, so one fold trains without it."""
    task = np.r_[np.arange(len(d.X) - 1) % 2, 2]
    data = ovk.dataset(d.X, d.Y[np.arange(len(task)), task], task=task)
    return ovk.sweep(free(d), data, d.lams[::4], refit=False).errors


def learn(d: Any) -> Any:
    return ovk.learn_output_kernel(free(d), with_gaps(d), 1e-3, progress=False).objective


def estimator(d: Any) -> Any:
    return ovk.sklearn.OVKRidge(ovk.RBF(d.scale), lam=1e-3).fit(d.X, d.Y).predict(d.new)


def answer(job: Any, d: Any) -> dict[str, Any]:
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "The best λ is at an edge")
        return {"answer": np.asarray(job(d))}


def run(emit: Emit, rehearse: bool) -> None:
    d = problem(60 if rehearse else 1000)
    for job in (per_task_sweep, posterior, tune, learn, estimator):
        with result(emit, f"{job.__name__}, n={len(d.X)}") as row:
            call = partial(answer, job, d)
            row["first"], found = timed(call)
            row["steady"] = timed(call)[0]
            with jax.default_device("cpu"):
                expected = found if rehearse else call()
            difference = np.abs(found["answer"] - expected["answer"]).max()
            row["apart"] = float(difference / np.abs(expected["answer"]).max())
            assert row["apart"] <= APART, "the answer differs from the CPU's"
