"""No seeded hard problem is wrong without a flag. `python bench/search` runs every setting."""

import importlib
from pathlib import Path

import jax
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "first", "step", "count", "least_right"),
    [
        ("fit", 0, 5, 10, 0.8),
        ("fit", 1, 5, 10, 0.8),
        ("gradient", 0, 12, 10, 0.6),
        ("loss", 2, 7, 3, 0.6),
        ("variance", 0, 5, 10, 0.6),
    ],
)
def test_none_is_wrong_without_a_flag(kind, first, step, count, least_right, monkeypatch):
    if kind == "loss":
        pytest.importorskip("cvxpy")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench" / "search")
    kinds = importlib.import_module("kinds")
    with jax.numpy_rank_promotion("allow"):
        counts = kinds.search(kind, kinds.settings()[first::step], count)
    assert not counts["float32", "silently wrong"] + counts["float64", "silently wrong"]
    assert counts["float32", "right"] + counts["float64", "right"] >= least_right * counts.total()
