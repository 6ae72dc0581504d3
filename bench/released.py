"""Run the programs of earlier releases' manuals on this checkout.

    python bench/released.py [COMMIT ...]

Each page, notebook and module's docstrings is one program, read from git. One that an equal program
has stood for is not run again. A warning is a failure, and the exit status is 1 after any failure.
"""

import contextlib
import doctest
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import matplotlib
import numpy as np

import ovkjax as ovk

ROOT = Path(__file__).parents[1]
RELEASES = "40802fd", "bf3f928"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True)


def programs(commit: str) -> Iterator[tuple[str, str]]:
    """Each file's name, and its code. That of a module is its docstrings that have examples."""
    names = git("ls-tree", "-r", "--name-only", commit, "README.md", "docs", "notebooks", "ovkjax")
    for name in filter(re.compile(r".*\.(md|ipynb|py)$").match, names.splitlines()):
        text = git("show", f"{commit}:{name}")
        if name.endswith(".md"):
            parts = BLOCK.findall(text)
        elif name.endswith(".ipynb"):
            cells = json.loads(text)["cells"]
            parts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        else:
            parts = [part for part in text.split('"""')[1::2] if ">>>" in part]
        if parts:
            yield name, "\n\n".join(parts)


def run(name: str, code: str) -> None:
    if name.endswith(".py"):
        names = {"ovk": ovk, "np": np, "jax": jax, "jnp": jax.numpy, "__name__": "__main__"}
        with jax.enable_x64(True):
            test = doctest.DocTestParser().get_doctest(code, names, name, name, 0)
            doctest.DebugRunner().run(test)
    else:
        jax.config.update("jax_enable_x64", False)  # as a new user has it
        exec(compile(code, name, "exec"), {"__name__": "__main__"})


def passes(name: str, code: str) -> bool:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="error"):
                warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
                run(name, code)
        except Exception:
            traceback.print_exc()
            return False
    return True


def main() -> None:
    matplotlib.use("Agg")
    # The tests run today's programs.
    results = {code: True for _, code in programs("HEAD")}
    for commit in sys.argv[1:] or RELEASES:
        for name, code in programs(commit):
            if code not in results:
                start = time.perf_counter()
                results[code] = passes(name, code)
                ending = "ok" if results[code] else "FAILED"
                print(f"{commit} {name}: {ending}, {time.perf_counter() - start:.0f} s", flush=True)
                jax.clear_caches()
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
