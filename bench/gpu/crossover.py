"""Time `Direct` beside `CG` as n grows, for one λ and for 32. Above a ratio of 1, CG is faster."""

import itertools

import numpy as np
import with_ovkjax
from child import Emit, result
from jobs import problem, residuals, same_errors
from worker import median_time, timed

import ovkjax as ovk

SIZES = 4000, 16_000, 1000  # each compiles four programs, so the most telling come first
WORK = {1: (with_ovkjax.fit, residuals), 32: (with_ovkjax.sweep, same_errors)}


def run(emit: Emit, rehearse: bool) -> None:
    sizes, seconds = ((200,), 0) if rehearse else (SIZES, 0.3)
    for n, (lams, (runner, check)) in itertools.product(sizes, WORK.items()):
        with result(emit, f"n={n}, {lams} λ") as row:
            d, answers = problem(n), []
            for name, solver in (("direct", ovk.Direct()), ("cg", ovk.CG())):
                call = runner(d, solver)
                row[f"{name}_first"], answer = timed(call)
                row[f"{name}_steady"] = median_time(call, seconds)
                answers.append({key: np.asarray(value) for key, value in answer.items()})
            row["ratio"] = row["direct_steady"] / row["cg_steady"]
            row["remark"] = check(d, *answers)
