import shlex

import pytest
from jobs import command_line, needs_mpi, write_script

from tntcomm._launch import hostfile
from tntcomm._launch.options import UsageError


def placed(folder, contents, ranks, per_node=None):
    path = folder / "hosts"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return list(hostfile.place(ranks, hostfile.read(path), per_node).items())


@pytest.mark.parametrize(
    "contents",
    [
        "a:3\nb.example:2\n",
        "a slots=3\nb.example slots=2 max_slots=8",
        "\ufeff# nodes\r\n\r\n  a : 3  # fast\r\nb.example\tSLOTS = 2\r\n",
        "a\na\nb.example\na\nb.example\n",
        "a:1\ra count=2\rdown:0\rb.example max-slots=2",
        "a\nb.example\n",
        "a:3\nb.example\n",
        "a:3\nb.example:4\nunused:4\n",
        b"a:3 # caf\xe9\nb.example:2",
    ],
)
def test_styles(tmp_path, contents):
    assert placed(tmp_path, contents, 5) == [("a", 3), ("b.example", 2)]


def test_ranks_per_node(tmp_path):
    assert placed(tmp_path, "a:8\nb\nc:1\nd:8", 6, 2) == [("a", 2), ("b", 2), ("c", 1), ("d", 1)]
    with pytest.raises(UsageError, match="room for 4 ranks at 2 for each host, not 5"):
        placed(tmp_path, "a:8\nb", 5, 2)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("a:2\n\nb:two\n", "line 3: 'b:two' is not a host"),
        ("a 2\n", "line 1: '2' is not understood"),
        ("a,b\n", "line 1: 'a,b' is not a host"),
        ("a b\n", "one host on each line"),
        ("-oProxyCommand=x\n", "is not a host"),
        ("a:2 slots=3\n", "line 1: it gives two numbers of slots"),
        ("a:2\n".encode("utf-16"), "line 1: this is not UTF-8 text"),
        ("# none\n", "lists no host"),
        ("a:1\nb:1\n", "room for 2 ranks, not 3"),
    ],
)
def test_a_wrong_hostfile_is_explained(tmp_path, contents, message):
    with pytest.raises(UsageError, match=message):
        placed(tmp_path, contents, 3)


@needs_mpi
def test_a_job_runs_from_a_hostfile(tmp_path, monkeypatch):
    monkeypatch.setenv("TNTCOMM_TIMEOUT", "77")
    (tmp_path / "hosts").write_bytes(b"# this machine\r\nlocalhost slots=3\r\n")
    script = write_script(tmp_path, "import tntcomm; print(tntcomm.allreduce(1), end='')")
    words = ["run", "-n", 3, "--hostfile", tmp_path / "hosts"]
    assert command_line(*words, script).stdout == "333"
    command = shlex.split(command_line(*words, "--dry-run", script).stdout)
    assert {"localhost:3", "localhost"} & set(command)
    assert {"77", "TNTCOMM_TIMEOUT=77"} & set(command)
    refused = command_line("run", "-n", 3, "--n-per-node", 2, script)
    assert "room for 2 ranks at 2 for each host, not 3" in refused.stderr
