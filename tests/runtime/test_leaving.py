"""What a rank has sent arrives, whatever it does after `finalize`."""

import pytest
from faults import run_script

START = """
    import multiprocessing, pathlib, sys, time
    import numpy as np
    import tntcomm as tnt
    folder = pathlib.Path(sys.argv[0]).parent

    def wait_for(name):
        deadline = time.monotonic() + 20
        while not (folder / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def send_and_leave(afterwards):
        tnt.Group().timeout = 10
        if tnt.get_rank() == 0:
            for number in range(600):
                tnt.send(np.full(4000, number), 1)
            tnt.finalize()
            (folder / "left").touch()
        else:
            wait_for("left")
            print(sum(tnt.recv(0)[-1] == number for number in range(600)))
            try:
                tnt.recv(0)
            except tnt.PeerLostError:
                (folder / "received").touch()
            tnt.finalize()
        afterwards()
"""
AFTERWARDS = {"idles": "lambda: wait_for('received')", "starts anew": "lambda: join('second')"}


@pytest.mark.parametrize("afterwards", AFTERWARDS)
def test_under_a_launcher(tmp_path, afterwards):
    source = f"""
        join = lambda store: tnt.barrier()
        send_and_leave({AFTERWARDS[afterwards]})
    """
    job = run_script(tmp_path, START, source)
    assert (job.status, job.out) == (0, "600\n")


@pytest.mark.parametrize("afterwards", AFTERWARDS)
def test_with_a_store(tmp_path, afterwards):
    source = f"""
        def work(rank):
            join = lambda store: tnt.init(rank=rank, size=2, store=folder / store)
            join("first")
            send_and_leave({AFTERWARDS[afterwards]})

        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(2), chunksize=1)
    """
    job = run_script(tmp_path, START, source, ranks=1)
    assert (job.status, job.out) == (0, "600\n")
