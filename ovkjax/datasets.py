"""Public multi-task data sets as NumPy arrays, in their original units.

No data ships with ovkjax. A file is read from the folder that the environment variable
``OVKJAX_DATA`` names if it is there, and is otherwise downloaded once by pooch
(``pip install pooch``). Either way its SHA-256 is checked.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import arff, loadmat

__all__ = ["Table", "fx2007", "jura", "landmine", "magnetic", "mulan", "sarcos", "school"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """A data set of n rows.

    Attributes:
        X: (n, d) inputs.
        Y: (n, m) outputs with NaN where one is missing, or (n,) if each row has its own `task`.
        task: (n,) 0-based task of each row, or None if all tasks share the rows.
        groups: (n,) labels of rows that belong on the same side of a split, or None.
        splits: The published (train, test) pairs, if any: 0-based row indices if `Y` is (n,),
            and boolean masks of the entries of `Y` if it is (n, m).
        input_names: One name for each column of `X`.
        output_names: One name for each column of `Y`; a single name if `Y` is (n,).
    """

    X: NDArray[np.float64]
    Y: NDArray[np.float64]
    task: NDArray[np.int64] | None = None
    groups: NDArray[np.int64] | None = None
    splits: tuple[tuple[NDArray[Any], NDArray[Any]], ...] = ()
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]


def school() -> Table:
    """Exam scores of 15,362 pupils, with each of 139 London schools as a task.

    `X` has 28 columns: one-hot codes, two percentages that describe the school, and last a
    constant 1. `splits` holds ten pairs of row indices, 11,472 to train and 3,890 to test.

    Credit: Inner London Education Authority; Goldstein (1991); splits by Argyriou.
    """
    data = loadmat(_fetch("school/school_b.mat"))
    Y = data["y"].ravel().astype(np.float64)
    first_rows = _zero_based(data["task_indexes"])
    splits = [loadmat(_fetch(f"school/school_{i}_indexes.mat")) for i in range(1, 11)]
    return Table(
        X=data["x"].T.astype(np.float64, order="C"),
        Y=Y,
        task=np.repeat(np.arange(len(first_rows)), np.diff(first_rows, append=len(Y))),
        splits=tuple((_zero_based(s["tr"]), _zero_based(s["tst"])) for s in splits),
        input_names=(*_numbered("x", 27), "bias"),
        output_names=("score",),
    )


def jura() -> Table:
    """Cadmium, nickel and zinc in the topsoil at 359 sites in the Swiss Jura.

    `X` is the position and `Y` is complete. The one split is a pair of masks that holds out Cd
    at the last 100 sites, where Ni and Zn stay known. `mulan("jura")` has the other columns.

    Credit: Goovaerts (1997); the split is that of Álvarez and Lawrence (2011).
    """
    values, names = _read_arff(_fetch("mulan/jura.arff"))
    inputs, outputs = ("Xloc", "Yloc"), ("Cd", "Ni", "Zn")
    X, Y = (values.take([names.index(c) for c in cols], axis=1) for cols in (inputs, outputs))
    test = np.zeros(Y.shape, dtype=bool)
    test[-100:, outputs.index("Cd")] = True
    return Table(X=X, Y=Y, splits=((~test, test),), input_names=inputs, output_names=outputs)


def fx2007() -> Table:
    """The price in US dollars of three metals and ten currencies on 251 working days of 2007.

    `X` is the day, from 1 to 251. `Y` is the reciprocal of the quoted rate, with NaN for 59
    missing metal prices. The one split is a pair of masks that holds out CAD on days 50–100, JPY
    on 100–150 and AUD on 150–200, ends included: 3,051 entries to train and 153 to test.

    Credit: PACIFIC Exchange Rate Service; the split is that of Nguyen and Bonilla (2014).
    """
    rates = np.loadtxt(_fetch("fx2007/fx2007-processed.csv"), delimiter=",")
    Y = 1 / np.where(rates == -1, np.nan, rates)
    day = np.arange(1, len(Y) + 1, dtype=np.float64)
    test = np.zeros(Y.shape, dtype=bool)
    for name, first, last in [("CAD", 50, 100), ("JPY", 100, 150), ("AUD", 150, 200)]:
        test[:, _FX_NAMES.index(name)] = (first <= day) & (day <= last)
    return Table(
        X=day[:, None],
        Y=Y,
        splits=((~np.isnan(Y) & ~test, test),),
        input_names=("day",),
        output_names=_FX_NAMES,
    )


def sarcos() -> Table:
    """Inverse dynamics of a robot arm: 7 joint torques from 21 inputs, 4,449 rows.

    This is the test file of the usual pair. Its rows are in time order, so a shuffled split puts
    close neighbours on both sides.

    Credit: Vijayakumar and Schaal.
    """
    values = loadmat(_fetch("sarcos/sarcos_inv_test.mat"))["sarcos_inv_test"]
    kinds = ("position", "velocity", "acceleration")
    return Table(
        X=values[:, :21].copy(),
        Y=values[:, 21:].copy(),
        input_names=tuple(name for kind in kinds for name in _numbered(kind, 7)),
        output_names=_numbered("torque", 7),
    )


def landmine() -> Table:
    """Mine (+1) or clutter (−1) from 9 radar features, with each of 29 fields as a task.

    Of the 14,820 rows, 904 are mines.

    Credit: Xue, Liao, Carin and Krishnapuram (2007).
    """
    data = loadmat(_fetch("landmine/LandmineData.mat"))
    features, labels = list(data["feature"].flat), list(data["label"].flat)
    return Table(
        X=np.ascontiguousarray(np.concatenate(features)),
        Y=np.where(np.concatenate(labels).ravel() == 1, 1.0, -1.0),
        task=np.repeat(np.arange(len(labels)), [len(y) for y in labels]),
        input_names=_numbered("x", 9),
        output_names=("mine",),
    )


def magnetic() -> Table:
    """An indoor magnetic field: 3 components at 43,029 positions in a plane.

    `groups` is the run, from 1 to 5. Split by run, because consecutive rows are almost equal.
    The first two components form a curl-free field in the plane.

    Credit: Solin, Kok, Wahlström, Schön and Särkkä (2018).
    """
    runs = np.arange(1, 6)
    positions, fields = (
        [np.loadtxt(_fetch(f"magnetic/{run}-{kind}.csv"), delimiter=",") for run in runs]
        for kind in ("loc", "mag")
    )
    return Table(
        X=np.concatenate(positions),
        Y=np.concatenate(fields),
        groups=np.repeat(runs, [len(x) for x in positions]),
        input_names=_numbered("position", 2),
        output_names=_numbered("field", 3),
    )


def mulan(name: str) -> Table:
    """A Mulan regression set: "atp1d", "edm", "enb", "jura", "oes97", "slump" or "wq".

    Every attribute in these files is numeric and none is marked missing, so nothing is encoded,
    filled in or dropped here. The files arrive with jura's land use and rock type one-hot coded,
    and with the gaps in oes97, about a fifth of its outputs, filled by the column's mean.
    41 inputs of atp1d are constant.

    Credit: collected by Spyromitros-Xioufis, Tsoumakas, Groves and Vlahavas (2016); Jura from
    Goovaerts (1997).
    """
    if name not in _MULAN_OUTPUTS:
        raise ValueError(f"Unknown Mulan set {name!r}. Choose from {', '.join(_MULAN_OUTPUTS)}.")
    values, names = _read_arff(_fetch(f"mulan/{name}.arff"))
    d = len(names) - _MULAN_OUTPUTS[name]
    return Table(
        X=values[:, :d].copy(),
        Y=values[:, d:].copy(),
        input_names=names[:d],
        output_names=names[d:],
    )


def _numbered(stem: str, count: int) -> tuple[str, ...]:
    return tuple(f"{stem}{i}" for i in range(1, count + 1))


def _zero_based(indices: NDArray[Any]) -> NDArray[np.int64]:
    return indices.ravel().astype(np.int64) - 1


def _read_arff(path: Path) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """The values and column names of an all-numeric ARFF file, with NaN for "?"."""
    with path.open(encoding="utf-8") as file:
        rows, meta = arff.loadarff(file)
    # SciPy leaves the nested quotes in atp1d's names.
    names = tuple(name.replace('"', "").replace("'", "") for name in meta.names())
    return np.array(rows.tolist(), dtype=np.float64), names


def _fetch(name: str) -> Path:
    """The path of a verified copy of the file `name`, a key of `_SHA256`."""
    relative, expected = PurePosixPath(name), _SHA256[name]
    url = f"{_HOST}/{_SOURCES[relative.parent.name]}/{relative.name}"
    folder = os.environ.get("OVKJAX_DATA")
    if folder and (path := Path(folder).expanduser() / name).is_file():
        found = hashlib.sha256(path.read_bytes()).hexdigest()
        if found != expected:
            raise ValueError(
                f"{path} has SHA-256 {found}, not {expected}: it is damaged or another version. "
                f"Replace it with {url}, or remove it to have it downloaded."
            )
        return path
    try:
        import pooch
    except ImportError as error:
        where = f"is not in OVKJAX_DATA ({folder})" if folder else "is needed, OVKJAX_DATA is unset"
        raise ImportError(
            f"{name} {where} and downloading needs pooch. Run `pip install pooch`, "
            f"or save {url} as {name} under the folder that OVKJAX_DATA names."
        ) from error
    cache = Path(pooch.os_cache("ovkjax")) / relative.parent
    try:
        return Path(pooch.retrieve(url, f"sha256:{expected}", fname=relative.name, path=cache))
    except OSError as error:
        raise OSError(
            f"Could not download {url} to {cache}: {error}. To work offline, save it as {name} "
            "under the folder that OVKJAX_DATA names."
        ) from error


# The file has no header.
_FX_NAMES = (
    "XAU", "XAG", "XPT", "CAD", "EUR", "JPY", "GBP", "CHF", "AUD", "HKD", "NZD", "KRW", "MXN",
)  # fmt: skip

# The outputs are this many last columns.
_MULAN_OUTPUTS = {"atp1d": 6, "edm": 2, "enb": 2, "jura": 3, "oes97": 16, "slump": 3, "wq": 14}

# Each address names a commit, so its contents cannot change.
_HOST = "https://raw.githubusercontent.com"
_SOURCES = {
    "school": "tjanez/PyMTL/97dfc15be3769240f2099d036ce2b55b30a56f5f/data/school",
    "sarcos": "trungngv/cogp/3b07f621ff11838e89700cfb58d26ca39b119a35/data/sarcos",
    "landmine": (
        "daizhongxiang/Federated_Bayesian_Optimization/30a4548606f2ae9bc62c6bf0eb4110177aa3876a"
    ),
    "fx2007": "trungngv/cogp/3b07f621ff11838e89700cfb58d26ca39b119a35/data/fx",
    "mulan": "tsoumakas/mulan/43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-target",
    "magnetic": "AaltoML/magnetic-data/b45da3bc7ab623fdef6e01247021daebf7983f29/data/invensense",
}
_SHA256 = dict(
    line.split()
    for line in """\
school/school_b.mat          973f1ca99d0d41a838ec6ae86001a48e7b69391eb74646b9e4fc54f62866a146
school/school_1_indexes.mat  030c9ca0a73d6264aa1eeac49aba1d760a1b5692cd3124667e74a7a2b7751bc5
school/school_2_indexes.mat  63d3a076a4cdd3de81825d3cf0c030b93bdc60e912eaed4763ee224efab163f8
school/school_3_indexes.mat  f7f68e3adb50db8094e230c2b83d548790379cd93ad98fadb35ff2999762dbe6
school/school_4_indexes.mat  02643928224056a61e25dec8d4841dba5195ed9affdc76fdc697854a2506d142
school/school_5_indexes.mat  6ed00a453d582dce4397f6f49120cff803c22f53cfb2dd63a3826c359c24bcdf
school/school_6_indexes.mat  ca853babe5b7f0f5812e7f4261f8b5e5728f1b3b06711e56a76b27b7f959f379
school/school_7_indexes.mat  b72105509c70f94f48c7c8b0e1359c6c0ea630c7ac588337b412f946ede62283
school/school_8_indexes.mat  8ad60073b135220f1a6f49fdd79b4430b6a0c8ce9925a22dcc5a09141f5b1c04
school/school_9_indexes.mat  0de74247d93c413b690ebb65e2e7beb1c55f05b2a2d5db46469e673a552cccf2
school/school_10_indexes.mat b408742eab66cd124563493057b080fd39e5075f48b4c391c53e5f6a1a4c8df1
sarcos/sarcos_inv_test.mat   161a59b5c3b4f4b404584323f181607b2acbe620eb134dc720760dc3f38f5cec
landmine/LandmineData.mat    2163ab20a80e33a8b65593c48cf283c540599dcb291105e63fa4af2ce24c2bea
fx2007/fx2007-processed.csv  584adb9788b20912be9665d9e757bbb275dece21a970169ff622a7700ab5ab90
mulan/jura.arff              78ce7655f49073e3622ef7ba25657b3900a2b279ba3d48cb82e353e56bac3d2a
mulan/slump.arff             3a9a9eba416b06c7668153b44073a0e165afbfc9e526d53b174e5f97a707ca6c
mulan/edm.arff               37777374030f592a53cbcf597ae0aa6105238a1c696dd04ccb229be982f6bc5b
mulan/atp1d.arff             ed935ba476c4994ba40d6712d590fb389709cceba7cf7dbbb33ef28c84762bb9
mulan/oes97.arff             aee74aa656c709f797f45d817c41996be94c2e924c0f1e7ad315fb7e2f1a9498
mulan/enb.arff               8277d9094ccda6da2cd1c2b79c90ca201fa3695e75aca173ffc43138dcab0071
mulan/wq.arff                4a0906b4a51bf52c986790ddaf261ba51faa3da9cffe823badabd88d38d252fe
magnetic/1-loc.csv           10af3f5bc4ec1777018c5e6d88302f2d73920b40f9e335ba1071672cac598b67
magnetic/1-mag.csv           f6068d320ff4277b861a4572ce92bcf181c4e6087fea49ac68499b5974481c0a
magnetic/2-loc.csv           3edc88dc5c16cffe01725aed2b4740689599a995239293594a39fd2999263909
magnetic/2-mag.csv           77c2c3d7b133699b6bd1cac2e10210c83c8f258cfeeb6681bd2ef1cc6f92fe7e
magnetic/3-loc.csv           5c05a115b8911e3e291b85a1dcb1ff0e753c0b92213a5cfa58e6e3f5ee8cfe11
magnetic/3-mag.csv           587450a86b5d0558bbb4e2e66fe153c03dd22b68bc45f01518d15049a0e4facb
magnetic/4-loc.csv           496cd49c36a45087f9443fe584dfc0d95e1339715a675f2a4113faa09fb831a5
magnetic/4-mag.csv           c6154bb5eb63ebcf989cc42dbc0076292d330dc1a5ed8e80bac21b1ff1488702
magnetic/5-loc.csv           456bdbde6d9705897fba81878c613d4fef876e4c68e3be42eb09aff290526bb7
magnetic/5-mag.csv           e4b066a8c471aad9f5b0bf99a97d0799d1f36b80542e0ad951c8d9fae1d3615c
""".splitlines()
)
