"""The public names and signatures, which every later release keeps, and the layers behind them."""

import ast
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from reference import make

import ovkjax as ovk

MODULES = [ovk, ovk.bounds, ovk.objectives, ovk.penalties, ovk.sklearn, ovk.plot, ovk.datasets]
# Users receive these, and never build them.
RESULTS = {"Dataset", "GramOperator", "Learned", "Model", "Path", "SolveInfo", "Tuned", "Table"}
RESULTS |= {"Certificate", "Estimate", "ExcessRisk", "RankBound", "SpectralDecay"}
RESULTS |= {"Kernel", "ScalarKernel", "Penalty", "ConvergenceWarning"}
LAYERS = [
    ["_printing", "_checks", "_linalg", "_autodiff", "_device", "_programs"],
    ["_pytree", "_lapack", "_tiling", "_sharding"],
    ["_layout", "_data", "_kernels"],
    ["_gram"],
    ["_solvers"],
    ["_ridge"],
    ["_selection", "_learning", "objectives", "penalties", "bounds"],
    ["sklearn", "plot", "datasets", "_io", "__init__", "__main__"],
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = [name for base in cls.__mro__ if "ovkjax" in base.__module__ for name in vars(base)]
    for name in sorted({*fields, *own}):
        if not name.startswith(("_", "set_fit_request", "set_score_request")):
            member = getattr(cls, name, None)
            yield name + (signature(member) if callable(member) else "")


def surface():
    for module in MODULES:
        for name in sorted(module.__all__):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature(item) if callable(item) and name not in RESULTS else "")
            if inspect.isclass(item):
                yield from (f"{path}.{member}" for member in members(item))


def test_the_public_surface_is_the_recorded_one():
    """Add to the record freely. Remove a line only to extend it with optional arguments."""
    assert list(surface()) == (Path(__file__).parent / "public.txt").read_text().splitlines()


def test_imports_point_one_way():
    root = Path(ovk.__file__).parent
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for file in root.rglob("*.py"):
        parts = file.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                assert all(level[n.split(".")[0]] <= level[parts[0]] for n in names), (file, names)


def test_the_edges_are_imported_on_first_use():
    program = (
        "import sys, ovkjax; assert not {'sklearn', 'matplotlib', 'optax'} & set(sys.modules); "
        "ovkjax.sklearn.OVKRidgeCV, ovkjax.plot.history, ovkjax.datasets.jura"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_kernels_print_as_they_were_built_and_results_briefly():
    kernel = ovk.Separable(2 * ovk.RBF([1, 2]), ovk.OutputKernel.identity(3))
    expected = "Separable(input=2 * RBF(lengthscale=[1, 2]), output=OutputKernel.identity(m=3))"
    assert repr(kernel) == expected
    assert repr(sum([kernel, kernel])) == f"{expected} + {expected}"
    data, printed = make("complete", n=200).data(), []
    jax.eval_shape(lambda lam: printed.append(repr(ovk.fit(kernel, data, lam))), np.float64(1))
    for text in (*printed, repr(ovk.fit(kernel, data, 1.0))):
        assert "coef=float64[200,3]" in text
        assert len(text.splitlines()) < 16
