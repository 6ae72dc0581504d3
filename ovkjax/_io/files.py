"""Saving and loading."""

import os
from typing import Any

import jax
import numpy as np

from .._base import checks
from .._base.pytree import Node
from .._kernels.operator import Kernel
from .._ridge.model import Model
from .._uncertainty.conformal import Band
from .._uncertainty.functions import Draws
from .._uncertainty.posterior import Posterior
from . import archive, functions
from .codec import Decoder, Encoder, Mismatch, Unknown, Unsupported
from .registry import estimators


def save(file: archive.File, model: Any) -> None:
    """Write a model as arrays and a JSON header, which every later release can open.

    The file holds the training inputs, or Nyström's centers. It holds no code and no pickle, so
    a kernel with a function of your own needs `template=` in `load`.

    Args:
        file: a path, used as it is, or an open binary file. A path is replaced atomically: if the
            save fails, what was there remains. An open file is written where it stands, and may
            take several models in turn.
        model: a `Model`, `Posterior`, `Draws` or `Band`, a batch of them from `vmap`, or a
            fitted estimator of `ovkjax.sklearn`.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
        >>> model = ovk.fit(kernel, ovk.dataset([0.0, 1.0], [1.0, 2.0]), lam=1e-3)
        >>> ovk.save("model.ovk", model)
        >>> bool(ovk.load("model.ovk").predict([0.5]) == model.predict([0.5]))
        True
    """
    if isinstance(model, str | os.PathLike):
        raise ValueError("The arguments are swapped: the file comes first, then the model.")
    tag = None if isinstance(model, Model | Posterior | Draws | Band) else _estimator_tag(model)
    inner = functions.model_in(model)
    if checks.is_traced(model if tag is None else inner):
        raise ValueError("model is traced: return it from jit, vmap or grad, and save it outside.")
    if not _is_whole(inner):
        raise ValueError(
            "model has arrays whose shapes disagree. In a batch, every array must lead with the "
            "batch's axes, as it does with vmap's default out_axes."
        )
    encoder = Encoder(functions.holders(inner.kernel))
    try:
        content = encoder.encode(model) if tag is None else encoder.estimator(tag, model)
    except Unsupported as error:
        raise ValueError(f"model cannot be saved: {error}.") from None
    probes = [{k: encoder.encode(v) for k, v in p.items()} for p in functions.record(inner)]
    archive.write(file, {"content": content, "probes": probes}, encoder.arrays)


def load(file: archive.File, *, template: Any = None) -> Any:
    """Read what `save` wrote, in this release or an earlier one. Nothing in the file is executed.

    Args:
        file: a path, or an open binary file, of which each call reads the next model.
        template: for a kernel with functions of your own: a kernel, model or estimator that holds
            the same functions, in the same order, with `params` of the same structure. Every
            number comes from the file. Each function must give the values that the saved one did
            on a few stored inputs.

    Returns:
        What was saved. All but an estimator has JAX arrays.

    Raises:
        ValueError: if the file is truncated, corrupted, foreign or from a newer release, if the
            template is missing or wrong, or if a `Model` is float64 and `jax_enable_x64` is off.
    """
    holders = functions.template_holders(template)
    header, arrays = archive.read(file)
    decoder = Decoder(arrays, holders)
    try:
        content = decoder.decode(header["content"])
        probes = [{k: decoder.decode(p[k]) for k in ("inputs", "values")} for p in header["probes"]]
        model = functions.model_in(content)
        if not _is_whole(model) or len(functions.holders(model.kernel)) != len(probes):
            raise TypeError("its parts do not make a model")
    except Unknown as error:
        raise archive.newer(file, str(error)) from None
    except Mismatch as error:
        raise ValueError(
            f"{archive.describe(file)} needs a matching template: {error}. Build the kernel as it "
            "was built for the fit, with any values, and pass it as template=."
        ) from None
    except KeyError as error:
        raise archive.damaged(file, f"it lacks {error}") from error
    except (
        AttributeError,
        IndexError,
        MemoryError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise archive.damaged(file, error) from error
    if isinstance(content, Node):  # an estimator keeps NumPy arrays, and sets the precision itself
        content = jax.tree.map(lambda leaf: _to_device(leaf, file), content)
    if isinstance(content, Model):
        content = content._replace(_float64=content.X.dtype == np.float64)
    functions.verify(model, probes)
    return content


def _estimator_tag(model: Any) -> str:
    for tag, entry in estimators().items() if hasattr(model, "get_params") else ():
        if type(model) is entry.cls:
            if not hasattr(model, "model_"):
                raise ValueError("model is an estimator that is not fitted: call fit first.")
            return tag
    hint = ""
    if isinstance(getattr(model, "model", None), Model):
        hint = " Pass its .model."
    elif hasattr(model, "get_params"):
        hint = " A subclass, a Pipeline or a search may hold any code, and a file holds none."
    raise ValueError(
        "model must be an ovk.Model, Posterior, Draws or Band, or a fitted estimator from "
        f"ovkjax.sklearn; got {type(model).__name__}.{hint}"
    )


def _is_whole(model: Any) -> bool:
    """Whether it is a model, or a batch of models, whose arrays' shapes agree."""
    if not isinstance(model, Model) or not isinstance(model.kernel, Kernel):
        return False
    if np.ndim(model.intercept) == 0:
        return False
    batch, rows = model.intercept.shape[:-1], np.shape(model.X)[:-1]
    entries = (*rows, model.intercept.shape[-1]) if model.task is None else rows
    if not model._expansion.on_rows and len(model.kernel.terms) > 1:
        entries = (*batch, len(model.kernel.terms), *entries[-2:])
    return (
        all(np.shape(leaf)[: len(batch)] == batch for leaf in jax.tree.leaves(model))
        and len(rows) == len(batch) + 1
        and np.shape(model.coef) == entries
        and (model._rest is None) == (model._origin is None)
        and (model._rest is None or np.shape(model._rest) == np.shape(model.X))
        and (model._grid is None or model._grid.has_shape(np.shape(model.X)[-2:]))
        and (model.task is None or np.shape(model.task) == rows)
    )


def _to_device(leaf: Any, file: archive.File) -> jax.Array:
    array = np.asarray(leaf)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype.itemsize < array.itemsize and (
        dtype.kind == "f" or (array.astype(dtype) != array).any()
    ):
        raise ValueError(
            f"{archive.describe(file)} holds a {array.dtype} model, which JAX would round to "
            f"{dtype}. That can ruin a fit at a small λ. Call "
            'jax.config.update("jax_enable_x64", True) before loading, or fit in float32.'
        )
    return jax.device_put(array.astype(dtype, copy=False))
