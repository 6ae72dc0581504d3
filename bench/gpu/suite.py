"""The tests that a GPU could fail: precision, its factorisations, tiles and derivatives."""

import importlib.util
import os
import sys
from dataclasses import dataclass

import pytest
from child import Emit

# Their files import nothing beyond ovkjax's own dependencies and pytest.
TESTS = [
    "test_kernels.py::test_float32_far_from_zero_and_over_many_lengthscales",
    "test_kernels.py::test_gram_of_a_sum",
    "test_fit.py::test_identity_is_kernel_ridge",
    "test_fit.py::test_gradients_at_repeated_and_zero_eigenvalues",
    "test_numerics.py::test_one_iteration_reports_its_true_residual",
    "test_numerics.py::test_results_and_gradients_scale_with_y_and_the_loss_in_float32",
    "test_numerics.py::test_a_linear_kernel_in_float32_at_small_lam",
    "test_numerics.py::test_a_fit_that_the_rounding_of_a_singular_b_decides_is_flagged",
    "test_sweep.py::test_folds",
    "test_nystrom.py::test_values_and_gradients",
    "test_gpu_forms.py::test_values_and_gradients",
    "test_gpu_forms.py::test_coupled_tasks_that_are_empty_or_tiny",
    "test_fit.py::test_values",
    "test_chunks.py::test_every_call_keeps_a_batch_within_the_budget",
    "test_draws.py::test_draws_at_close_points_are_as_smooth_as_exact_ones_in_float32",
]
# A rehearsal collects them all, which finds a name that is gone, and runs these.
REHEARSED = "far_from_zero"
MOST_WORKERS = 12  # compiling takes the time, and each worker holds a CUDA context


@dataclass(eq=False)
class Reporter:
    emit: Emit
    failures: int = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.failures += report.failed
            status = "ok" if report.passed else report.outcome
            row = {"name": report.nodeid, "status": status, "seconds": float(report.duration)}
            self.emit(row | {"remark": "" if report.passed else report.longreprtext[-2000:]})


def run(emit: Emit, rehearse: bool) -> None:
    arguments = ["--tb=short", "-p", "no:cacheprovider"]
    if rehearse:
        arguments += ["-k", REHEARSED]
    if importlib.util.find_spec("xdist"):
        workers = 1 if rehearse else min(os.cpu_count() or 1, MOST_WORKERS)
        arguments += ["-n", str(workers), "--maxschedchunk", "1"]
    reporter = Reporter(emit)
    status = pytest.main(
        ["-p", "no:benchmark", *arguments, *(f"tests/{test}" for test in TESTS)], [reporter]
    )
    if status and not reporter.failures:
        sys.exit(status)
