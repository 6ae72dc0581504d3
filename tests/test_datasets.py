import dataclasses
import hashlib
import http.server
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ovkjax import datasets

NAME = "mulan/edm.arff"
ARFF = b"""@relation small
@attribute "'a'l1" numeric
@attribute u numeric
@attribute v numeric
@data
1,2,3
4,?,6
"""


def load(prefix, loader, *args):
    """Call a loader only if all of its files are local, so that it never downloads."""
    folder = os.environ.get("OVKJAX_DATA")
    if not folder:
        pytest.skip("OVKJAX_DATA is unset")
    for name in datasets._SHA256:
        if name.startswith(prefix) and not (Path(folder).expanduser() / name).is_file():
            pytest.skip(f"OVKJAX_DATA lacks {name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "pooch", None)
        table = loader(*args)
    assert table.X.dtype == table.Y.dtype == np.float64
    assert np.isfinite(table.X).all()
    assert len(set(table.input_names)) == table.X.shape[1]
    assert len(set(table.output_names)) == table.Y[0].size
    assert (table.task is None) == (table.Y.ndim == 2)
    assert (table.groups is None) == (loader is not datasets.magnetic)
    return table


def test_school():
    table = load("school/", datasets.school)
    assert (table.X.shape, table.Y.shape, table.task.shape) == ((15362, 28), (15362,), (15362,))
    assert (table.X[:, -1] == 1).all()
    assert (table.Y.min(), table.Y.max()) == (1, 70)
    assert_array_equal(np.unique(table.task), np.arange(139))
    # The last one-hot codes describe the school, so a boundary one row off would vary them.
    assert not np.diff(table.X[:, 21:], axis=0)[np.diff(table.task) == 0].any()
    assert len({train.tobytes() for train, _ in table.splits}) == 10
    for train, test in table.splits:
        assert (len(train), len(test)) == (11472, 3890)
        assert_array_equal(np.sort(np.concatenate([train, test])), np.arange(15362))
        assert len(set(table.task[train])) == len(set(table.task[test])) == 139


def test_jura():
    table = load("mulan/jura", datasets.jura)
    assert (table.X.shape, table.Y.shape) == ((359, 2), (359, 3))
    assert table.output_names == ("Cd", "Ni", "Zn")
    assert_array_equal(table.X[0], [2.386, 3.077])
    assert_array_equal(table.Y[0], [1.74, 21.32, 92.56])
    [(train, test)] = table.splits
    assert_array_equal(train, ~test)
    assert test[259:, 0].all()
    assert test.sum() == 100
    assert_allclose(table.Y[train[:, 0], 0].mean(), 1.31, atol=0.005)


def test_fx2007():
    table = load("fx2007/", datasets.fx2007)
    assert_array_equal(table.X, np.arange(1, 252)[:, None])
    assert table.Y.shape == (251, 13)
    assert np.nanmin(table.Y) > 0
    [(train, test)] = table.splits
    assert (train.sum(), test.sum()) == (3051, 153)
    assert_array_equal(train | test, ~np.isnan(table.Y))
    held_out = [("CAD", 50, 1.1649), ("JPY", 100, 118.82), ("AUD", 150, 1.2565)]
    for name, first_day, first_rate in held_out:
        column = table.output_names.index(name)
        assert_array_equal(table.X[test[:, column], 0], first_day + np.arange(51))
        assert_allclose(table.Y[0, column], 1 / first_rate)


def test_sarcos():
    table = load("sarcos/", datasets.sarcos)
    assert (table.X.shape, table.Y.shape, table.splits) == ((4449, 21), (4449, 7), ())


def test_landmine():
    table = load("landmine/", datasets.landmine)
    assert (table.X.shape, table.task.shape) == ((14820, 9), (14820,))
    assert ((table.Y == 1).sum(), (table.Y == -1).sum()) == (904, 13916)
    assert_array_equal(np.unique(table.task[table.Y == 1]), np.arange(29))
    assert (table.task == 0).sum() == 690


def test_magnetic():
    table = load("magnetic/", datasets.magnetic)
    assert (table.X.shape, table.Y.shape) == ((43029, 2), (43029, 3))
    assert_array_equal(np.bincount(table.groups), [0, 8875, 9105, 9404, 7332, 8313])
    assert_array_equal(table.X[0], [0.26724, -0.29247])
    assert_array_equal(table.Y[0], [-2.7384, -2.8611, -39.855])


@pytest.mark.parametrize(
    ("name", "n", "d", "m", "first_output"),
    [
        ("atp1d", 337, 411, 6, "LBL+ALLminpA+fut_001"),
        ("edm", 154, 16, 2, "DFlow"),
        ("enb", 768, 8, 2, "Y1"),
        ("jura", 359, 15, 3, "Cd"),
        ("oes97", 334, 263, 16, "58028_Shipping__Receiving__and_Traffic_Clerks"),
        ("slump", 103, 7, 3, "SLUMP_cm"),
        ("wq", 1060, 16, 14, "25400"),
    ],
)
def test_mulan(name, n, d, m, first_output):
    table = load(f"mulan/{name}", datasets.mulan, name)
    assert (table.X.shape, table.Y.shape, table.splits) == ((n, d), (n, m), ())
    assert table.output_names[0] == first_output
    assert np.isfinite(table.Y).all()


def test_unknown_mulan_set():
    with pytest.raises(ValueError, match=r"'iris'.*atp1d, edm"):
        datasets.mulan("iris")


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A local server that stands in for every source, with an empty cache and data folder."""
    pooch = pytest.importorskip("pooch")
    state = SimpleNamespace(
        body=ARFF, status=200, requests=[], cache=tmp_path / "cache", local=tmp_path / "data"
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            self.send_response(state.status)
            self.send_header("Content-Length", str(len(state.body)))
            self.end_headers()
            self.wfile.write(state.body)

        def log_message(self, *args):
            pass

    (state.local / NAME).parent.mkdir(parents=True)
    monkeypatch.delenv("OVKJAX_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda project: state.cache)
    monkeypatch.setitem(datasets._SHA256, NAME, hashlib.sha256(ARFF).hexdigest())
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        monkeypatch.setattr(datasets, "_HOST", f"http://127.0.0.1:{httpd.server_port}")
        thread = threading.Thread(target=httpd.serve_forever, args=(0.01,))
        thread.start()
        yield state
        httpd.shutdown()
        thread.join()


def test_downloads_once(server):
    for _ in range(2):
        table = datasets.mulan("edm")
        assert_array_equal(table.X, [[1], [4]])
        assert_array_equal(table.Y, [[2, 3], [np.nan, 6]])
        assert (table.input_names, table.output_names) == (("al1",), ("u", "v"))
    assert server.requests == [f"/{datasets._SOURCES['mulan']}/edm.arff"]
    assert (server.cache / NAME).read_bytes() == ARFF
    with pytest.raises(dataclasses.FrozenInstanceError):
        table.X = table.Y


def test_damaged_cache_is_replaced(server):
    datasets.mulan("edm")
    (server.cache / NAME).write_bytes(ARFF[:-6])
    assert len(datasets.mulan("edm").X) == 2
    assert len(server.requests) == 2


def test_download_with_wrong_checksum_is_not_kept(server):
    server.body = ARFF[:-6]
    with pytest.raises(ValueError, match="SHA256"):
        datasets.mulan("edm")
    assert not (server.cache / NAME).exists()


def test_failed_download_gives_a_remedy(server):
    server.status = 404
    with pytest.raises(OSError, match=r"404.*OVKJAX_DATA"):
        datasets.mulan("edm")


def test_local_file_needs_no_pooch(server, monkeypatch):
    (server.local / NAME).write_bytes(ARFF)
    monkeypatch.setenv("OVKJAX_DATA", str(server.local))
    monkeypatch.setitem(sys.modules, "pooch", None)
    assert len(datasets.mulan("edm").X) == 2
    assert not server.requests


def test_file_absent_from_the_folder_is_downloaded_elsewhere(server, monkeypatch):
    monkeypatch.setenv("OVKJAX_DATA", str(server.local))
    assert len(datasets.mulan("edm").X) == 2
    assert not (server.local / NAME).exists()


def test_local_file_with_wrong_checksum(server, monkeypatch):
    (server.local / NAME).write_bytes(ARFF[:-6])
    monkeypatch.setenv("OVKJAX_DATA", str(server.local))
    with pytest.raises(ValueError, match=r"edm\.arff has SHA-256.*Replace it"):
        datasets.mulan("edm")
    assert (server.local / NAME).read_bytes() == ARFF[:-6]
    assert not server.requests


@pytest.mark.parametrize("folder_is_set", [False, True])
def test_missing_pooch(server, monkeypatch, folder_is_set):
    if folder_is_set:
        monkeypatch.setenv("OVKJAX_DATA", str(server.local))
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match=r"pip install pooch.*OVKJAX_DATA"):
        datasets.mulan("edm")
