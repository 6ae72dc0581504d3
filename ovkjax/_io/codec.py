"""Between objects and a file's header, in which each is JSON or a record with a "type"."""

import math
from typing import Any

import jax
import numpy as np

from .._base import checks
from .._base.pytree import Node
from .._kernels.forms import Form
from .._kernels.output import OutputKernel
from . import functions
from .archive import Arrays, Members
from .pickles import upgrade
from .registry import NODES, TAGS, Entry, estimators
from .values import KINDS

# An estimator predicts without these settings, so one that cannot be stored need not stop a save.
_DISPENSABLE = ("cv", "solver", "task_graph")


class Unsupported(Exception):
    """An object has no form in a file."""


class Unknown(Exception):
    """A file holds a tag or a key that this release does not know."""


class Mismatch(Exception):
    """The template does not fit the file."""


class Encoder:
    """`holders` are the parts of the model's kernel that hold a user's function."""

    def __init__(self, holders: list[Any]) -> None:
        self.holders = holders
        self.arrays: Arrays = {}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [self.encode(item) for item in value]
        if isinstance(value, Node):
            return self._node(value._form if isinstance(value, OutputKernel) else value)
        if isinstance(value, jax.Array | np.ndarray) and value.dtype != object:
            return self._array(value)
        for tag, kind in KINDS.items():
            if kind.holds(value):
                return {"type": tag, "items": self.encode(kind.split(value))}
        raise Unsupported(
            f"a file has no form for an object of type {type(value).__name__}. If it is a task's "
            "label, use strings or numbers"
        )

    def _array(self, value: Any) -> dict[str, Any]:
        if getattr(value.dtype, "kind", "V") not in "biufUSmM":
            raise Unsupported(f"a file has no form for an array of dtype {value.dtype}")
        name = f"{len(self.arrays)}.npy"
        self.arrays[name] = checks.on_host(value)
        return {"type": "array", "member": name}

    def _node(self, node: Any) -> dict[str, Any]:
        if type(node) not in TAGS:
            raise Unsupported(
                f"{type(node).__name__} is a class of your own, and a file holds no code. Write "
                "a kernel with ovk.Custom, ovk.Features or ovk.CustomMatrix"
            )
        record: dict[str, Any] = {"type": TAGS[type(node)]}
        for key, name in NODES[record["type"]].keys.items():
            value = getattr(node, name)
            if key == "function":
                record[key] = {"slot": self._slot(node), "name": functions.name_of(value)}
            elif key == "params":
                paths, leaves, _ = functions.flatten(value)
                record[key] = {"paths": paths, "leaves": self.encode(leaves)}
            else:
                record[key] = self.encode(value)
        return record

    def _slot(self, node: Any) -> int:
        """Its place among the holders. An estimator's settings repeat its model's functions."""

        def outline(holder: Any) -> Any:
            return type(holder), functions.function_of(holder), functions.flatten(holder.params)[0]

        slots = [i for i, holder in enumerate(self.holders) if holder is node]
        slots += [i for i, holder in enumerate(self.holders) if outline(holder) == outline(node)]
        if not slots:
            raise Unsupported(
                f"the function {functions.name_of(functions.function_of(node))} is not a part of "
                "the fitted kernel, so no template could restore it"
            )
        return slots[0]

    def estimator(self, tag: str, estimator: Any) -> dict[str, Any]:
        entry, state = estimators()[tag], vars(estimator)
        if extra := sorted(set(state) - set(entry.keys.values())):
            checks.warn(f"The attributes {extra} are not the estimator's own, and are not saved.")
        record: dict[str, Any] = {"type": tag}
        for key, name in entry.keys.items():
            if name not in state and key in entry.optional:
                continue
            try:
                record[key] = self.encode(state[name])
            except Unsupported:
                if key not in _DISPENSABLE:
                    raise
                # `fit` refuses this text, where it would take None for the default.
                record[key] = f"<a {type(state[name]).__name__} that was not saved>"
                checks.warn(
                    f"This {name}= cannot be stored. The loaded estimator predicts as this one "
                    f"does, but needs set_params({name}=...) before it is fitted again."
                )
        return record


class Decoder:
    """`holders` are the parts of the template that hold a user's function."""

    def __init__(self, arrays: Members, holders: list[Any]) -> None:
        self.arrays, self.holders = arrays, holders

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        tag = value["type"]
        if tag == "array":
            return self.arrays[value["member"]]
        if tag in KINDS:
            return KINDS[tag].join(*self.decode(value["items"]))
        entry = (estimators() if str(tag).startswith("estimator.") else NODES).get(tag)
        if entry is None:
            raise Unknown(f"it holds a {tag!r}, which this one does not know")
        if extra := sorted(set(value) - {"type", *entry.keys}):
            raise Unknown(f"its {tag!r} has the keys {extra}, which this one does not know")
        # The constructors would refuse a batch, and an estimator's would leave it unfitted.
        upgrade(node := object.__new__(entry.cls), self._fields(entry, value))
        return OutputKernel._of(node) if isinstance(node, Form) else node

    def _fields(self, entry: Entry, record: dict[str, Any]) -> dict[str, Any]:
        fields = self._from_template(entry, record) if "function" in entry.keys else {}
        for key, name in entry.keys.items():
            if name not in fields and (key in record or key not in entry.optional):
                fields[name] = self.decode(record[key])
        return fields

    def _from_template(self, entry: Entry, record: dict[str, Any]) -> dict[str, Any]:
        slot, name = record["function"]["slot"], record["function"]["name"]
        what = f"ovk.{entry.cls.__name__} with your function {name}"
        if slot >= len(self.holders) or type(self.holders[slot]) is not entry.cls:
            raise Mismatch(f"its kernel has an {what}, and a file holds no code")
        holder = self.holders[slot]
        paths, _, structure = functions.flatten(holder.params)
        if paths != record["params"]["paths"]:
            saved, given = (["/".join(p) for p in s] for s in (record["params"]["paths"], paths))
            raise Mismatch(f"its {what} has the params {saved}, but the template's has {given}")
        return {
            entry.keys["function"]: functions.function_of(holder),
            entry.keys["params"]: structure.unflatten(self.decode(record["params"]["leaves"])),
        }
