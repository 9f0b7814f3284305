import subprocess
import sys

import pytest
from jobs import ROOT

pytestmark = pytest.mark.no_mpi

UPWARD = "tntcomm._engine.a may not import tntcomm._core"
CYCLE = "these import one another: tntcomm._engine.a, tntcomm._engine.b"
MPI = "tntcomm._engine.a may not have `from mpi4py`: see CONFINED"


def complaints(folder, sources):
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source + "\n")
    check = [sys.executable, ROOT / "tools" / "check_imports.py", folder]
    return subprocess.run(check, capture_output=True, text=True, timeout=60).stderr.splitlines()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from tntcomm._names import OPS", []),
        ("from tntcomm._core cimport Request", [UPWARD]),
        ("from tntcomm import (\n    _core,\n    _names,\n)", [UPWARD]),
        ("def late():\n    import tntcomm._core", [UPWARD]),
        ('importlib.import_module("tntcomm._core")', [UPWARD]),
        ("from tntcomm._engine import b", [CYCLE]),
        ('importlib.import_module("tntcomm._engine.b")', [CYCLE]),
        ("from mpi4py import MPI", [MPI]),
        ('sys.modules["torch"]', ["tntcomm._engine.a may not have `torch`: see CONFINED"]),
    ],
)
def test_the_import_check(tmp_path, source, expected):
    others = {"_core.py": "", "_names.py": "", "_engine/b.pxd": "from tntcomm._engine.a cimport x"}
    assert complaints(tmp_path, {"_engine/a.pyx": source, **others}) == expected


def test_only_the_engine_reads_its_structs(tmp_path):
    source = "request.operation.status = 0"
    assert complaints(tmp_path, {"_engine/a.pyx": source, "_api/a.pyx": source}) == [
        "tntcomm._api.a may not have `.operation.s`: see CONFINED"
    ]


def test_each_pxd_opens_with_its_contract():
    headers = list((ROOT / "tntcomm").rglob("*.pxd"))
    assert headers
    assert [path for path in headers if not path.read_text().startswith("# ")] == []
