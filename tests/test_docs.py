"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ovkjax as ovk

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
MODULES = [importlib.import_module(m.name) for m in pkgutil.walk_packages(ovk.__path__, "ovkjax.")]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[] if p.name == "README.md" else pytest.mark.slow)
        for p in PAGES
    ],
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = "\n".join(BLOCK.findall(page.read_text())), {"__name__": "__main__"}
    # As a new user has it: float32, unless the page says otherwise.
    with jax.enable_x64("jax_enable_x64" in code), jax.numpy_rank_promotion("allow"):
        exec(compile(code, str(page), "exec"), names)
    assert len(names) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [m for m in MODULES if ">>>" in Path(m.__file__).read_text()],
    ids=lambda m: m.__name__,
)
def test_docstrings(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(module, extraglobs={"ovk": ovk, "np": np, "jax": jax, "jnp": jnp})
    assert result.attempted
    assert not result.failed


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), f"{page.name}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in ["", *anchors], f"{page.name}: {target}#{anchor}"


@pytest.mark.slow
def test_the_demo_gains_from_learning(capsys):
    from ovkjax.__main__ import main

    with jax.enable_x64(False):
        main()
    assert float(re.search(r"test R² by (\S+)\.$", capsys.readouterr().out.strip())[1]) >= 0.015
