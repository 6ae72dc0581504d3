"""The policy's thresholds, each with its reason."""

import math
from typing import NamedTuple

from .._base.devices import Device


class Limits(NamedTuple):
    """Where a direct solve stops being the cheaper one. CPU limits are measured. GPU limits are
    estimates from the rates of its factorisations and products, which `python bench/gpu` times."""

    # Rows of K to decompose, however few the columns. A GPU's `eigh` is slow beside its products.
    eigen_rows: int
    # An eigendecomposition costs about as much as conjugate gradients on n over this many columns.
    rows_a_column: int
    # Entries for one Cholesky factor, and for one at each λ of a grid or each step of a search.
    cholesky: int
    cholesky_each: int
    # The same for normal equations, whose conjugate gradients make no pass over the rows.
    normal_each: int
    # With K stored, more columns in a pass than this buy nothing, and wait for the slowest λ.
    columns: float
    # Columns whose product costs about what computing K does.
    free_columns: int
    # A factorisation that holds more numbers than this fills the device without a batch.
    batched_factor: int
    # Rows of K to decompose in each step of a tuning, so that its evidence is exact.
    evidence_rows: int
    # Beyond this many rows, the hundreds of passes over K that a tuning takes would last hours.
    quadratic_rows: int
    # Rows of K to decompose for exact variances, or half the entries to factor: seconds of work.
    variance_rows: int


OF = {
    "cpu": Limits(1500, 6, 2048, 1000, 256, 32, 32, 2**21, 2000, 100_000, 4096),
    "gpu": Limits(1024, 6, 4096, 2048, 1024, math.inf, 64, 2**25, 4096, 1_000_000, 8192),
}


def of(device: Device) -> Limits:
    return OF[device.platform]


# Work that takes about a tenth of a second on a CPU. A Cholesky factor of order n takes n³.
CHEAP_WORK = 2048**3
# An eigendecomposition costs about as much as this many Cholesky factors.
EIGEN_COST = 10
# A whole inverse, with its factor, costs this many.
INVERSE_COST = 4
# One fit can afford this many times the rows that a tuning by passes over K can.
FIT_ROWS = 2
# The centers of a tuned model that is too large even for that: if each task or term has a
# decomposition of its own, and if all share one.
CENTERS, SHARED_CENTERS = 1024, 3072
# The probes of a tuning. Their noise costs one nat for this many parameters.
PROBES = 8
# With more parameters, the average information costs more than the steps of L-BFGS that it saves.
FEW_PARAMETERS = 256
# Rows fill the space of at most this many inputs, where a kernel can be short.
FEW_INPUTS = 3
# So that a step of a rehearsal takes a fraction of a second: the rows to decompose, or the terms
# of the evidence by neighbours, and the neighbours of each.
REHEARSAL, TERMS, CONDITIONING = 1024, 6144, 30
# With fewer entries than this to factor, the exact evidence is as fast as that by neighbours.
REHEARSAL_ENTRIES = 2304
# The work of a step by neighbours, and what each parameter of a Newton step and each input add.
TERMS_WORK, DIRECTION_WORK, INPUT_WORK = 3 * CHEAP_WORK, CHEAP_WORK // 4, CHEAP_WORK // 40
# A task with fewer entries than this knows its noise to no better than a third.
FEW_ENTRIES = 20
# Missing entries border the eigendecomposition, at the cost of their number squared times n. It
# beats a Cholesky factor while they are this share of the observed, and CG up to this many √n.
BORDER_SHARE, BORDER_ROOTS = 1 / 3, 16
# With this many coupled tasks or fewer, one factor of the joint Gram beats a factor a task.
FEW_TASKS = 4
# For more tasks than that, each with its own mix of kernels, one low-rank factor preconditions
# badly. Their Cholesky factors may then be this many times the usual order.
MIXED_ORDER = 4
# The most normal equations to factor as a preconditioner: seconds of work, as a pass is there.
MOST_JOINT = 8192
# The preconditioner's ranks, in units of √n, make its set-up cost about as much as twenty passes:
# for one solve, for at least `MANY_SOLVES`, for masked tasks, and for the joint Gram matrix.
RANK, RANK_MANY, RANK_MASKED, RANK_JOINT = 8, 16, 5, 6
MANY_SOLVES = 8
# Each masked task decomposes a matrix of the rank's order: a few passes, at this many n^⅔.
RANK_EIGEN = 1.1
# The system that couples masked tasks may cost about this many passes to factor.
COUPLING_PASSES = 4
# A subspace needs room for this many passes to be of use.
LEAST_PASSES = 4
# Beyond this order, the small factorisations of a preconditioner or a subspace take over.
MOST_RANK = 2048
# Ranks are multiples of this, the number of pivots that are drawn at a time.
RANK_STEP = 32
# A preconditioner or a subspace may take this many bytes, even where K is allowed none.
LEAST_ROOM = 2**28
# Where a low rank fails, blocks of at most this many rows are regressed on this many neighbours.
# Half as many took five times the passes. Below these rows, passes are cheap enough without.
BLOCK, NEIGHBORS, NEIGHBOR_ROWS = 160, 512, 8192
# On a grid: the longest side to decompose, and one of how many cells must be observed for the whole
# grid's inverse to precondition.
SIDE, SPARSEST = 4096, 5
# A pass that fills a grid's gaps exactly is a solve of its own, so these many are the most.
FILLED_PASSES = 100
# The most dimensions of a subspace, and how many more for each further output that shares it. The
# solutions of a grid over six decades take from twenty to a hundred, by how slowly the spectrum
# falls.
SUBSPACE, SUBSPACE_A_VECTOR = 128, 32
# The most λ that add to it in one pass.
WIDEST_PASS = 8
# A job with no more columns than this takes them all in each pass, and so needs fewer passes. With
# K stored, a column costs several times more in a subspace than in a plain pass.
SUBSPACE_FROM, STORED_SUBSPACE_FROM = 64, 800
# About how many arrays of Y's size one solve holds.
VECTORS = 12
# Fewer columns than this make a slow product, however tall they are.
LEAST_BLOCK = 256
# The work of a solve's passes, for each entry of K and four columns.
PASSES_WORK = 1400
# The work that padding may add to a fit: a tenth of the time that compiling it takes.
SPARE_WORK = 2 * CHEAP_WORK
# Work that takes no longer than starting a program does.
LEAST_WORK = 128**3
# A search takes some forty fits' work, and five times as long to compile. It may add this much
# less.
SEARCH_REPEATS = 8
# The ranks at which to bound variances, each tried if the last was loose. Under `jit`, the second.
VARIANCE_RANKS = (1024, 2048, 4096)
# Or how many entries each of the four searches around a point takes.
NEARBY = (32, 64, 128)
# To rank a grid of λ takes no smaller a residual than this.
RANKING = 1e-4
# The residuals to aim at and to accept, by the bytes of a number.
TOLERANCES = {4: (1e-5, 1e-3), 8: (1e-9, 1e-6)}
