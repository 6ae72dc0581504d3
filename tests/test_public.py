"""The public names and signatures, which every later release keeps, and the layers behind them."""

import ast
import dataclasses
import graphlib
import importlib.util
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import make

import ovkjax as ovk

MODULES = [
    ovk,
    ovk.bounds,
    ovk.losses,
    ovk.objectives,
    ovk.penalties,
    ovk.sklearn,
    ovk.plot,
    ovk.datasets,
]
# Users receive these, and never build them.
RESULTS = {"Dataset", "GramOperator", "Learned", "Model", "Path", "SolveInfo", "Tuned", "Table"}
RESULTS |= {"Band", "Cartesian", "Posterior"}
RESULTS |= {"Certificate", "Estimate", "ExcessRisk", "PACBayes", "RankBound", "SpectralDecay"}
RESULTS |= {"Kernel", "ScalarKernel", "Penalty", "ConvergenceWarning"}
# Each may import only those before it.
LAYERS = ["_base", "_data", "_kernels", "_gram", "_solvers", "_loss", "losses", "_ridge"]
LAYERS += ["_evidence", "_validation", "_uncertainty", "penalties", "objectives", "bounds"]
LAYERS += ["_optimize", "_learning", "_tuning", "_sweep", "_auto"]
LAYERS += ["sklearn", "plot", "datasets", "_io", "__init__", "__main__"]
ROOT = Path(ovk.__file__).parent


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(bare)))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = [name for base in cls.__mro__ if "ovkjax" in base.__module__ for name in vars(base)]
    for name in sorted({*fields, *own}):
        if not name.startswith(
            ("_", "set_fit_request", "set_partial_fit_request", "set_score_request")
        ):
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


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


def imports():
    """What each of the package's modules imports from it, at any depth."""
    modules, graph = {module_name(file) for file in ROOT.rglob("*.py")}, {}
    for file in ROOT.rglob("*.py"):
        tree, name = ast.parse(file.read_text()), module_name(file)
        package, graph[name] = f"ovkjax.{name}".rpartition(".")[0], set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                paths = [f"{base}.{alias.name}" for alias in node.names]
            else:
                paths = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for parts in (p.split(".")[1:] for p in paths if p.split(".")[0] == "ovkjax"):
                found = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
                graph[name].add(next(m for m in map(".".join, found) if m in modules))
    return graph


def test_imports_point_one_way():
    graph = imports()
    assert "_solvers.policy" in graph["_ridge.problem"]
    graphlib.TopologicalSorter(graph).prepare()  # raises for a cycle, within a layer too
    for module, imported in graph.items():
        own = LAYERS.index(module.split(".")[0])
        assert [name for name in imported if LAYERS.index(name.split(".")[0]) > own] == [], module
        if module.startswith("_optimize"):
            assert {name.split(".")[0] for name in imported} <= {"_base", "_optimize"}


def test_a_class_name_has_one_meaning():
    """The estimators still have routes of their own, and users know both kinds of `Custom`."""
    source = "".join(file.read_text() for file in ROOT.rglob("*.py"))
    counts = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert {name for name, count in counts.items() if count > 1} == {"Custom"}


def test_every_factorisation_goes_through_the_guard():
    """Batched LAPACK calls can deadlock a CPU. NumPy's are not batched."""
    for file in ROOT.rglob("*.py"):
        calls = re.findall(r"\b(?:jnp|lax|jax\.\w+|xp)\.linalg\.(\w+)", file.read_text())
        assert module_name(file) == "_base.lapack" or set(calls) <= {"norm"}, file


@pytest.mark.slow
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
