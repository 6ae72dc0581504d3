"""Call `function(emit, rehearse)`. Rows leave as JSON on stdout, and all else on stderr."""

import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Emit = Callable[[dict[str, Any]], None]


@contextmanager
def result(emit: Emit, name: str) -> Iterator[dict[str, Any]]:
    """A row to fill in. An error marks it as failed, and the stage goes on."""
    row = {"name": name, "status": "ok"}
    try:
        yield row
    except Exception:
        row |= {"status": "failed", "remark": traceback.format_exc()[-2000:]}
    emit(row)


def main(function: str, rehearse: str) -> None:
    with open(os.dup(1), "w") as rows:
        os.dup2(2, 1)
        run = pkgutil.resolve_name(function)
        run(lambda row: print(json.dumps(row), file=rows, flush=True), rehearse == "1")


if __name__ == "__main__":
    main(*sys.argv[1:])
