"""Answers one rank's MPI library in PMI-1, as a launcher would. It needs only the standard library.

It is a process of its own, because MPI also asks while its caller holds the GIL. Its arguments are
the descriptors of two sockets, to the library and to the rank's relay thread, the hosts' mapping
and the job's random number. At a barrier it sends the relay the keys that the rank has put, and
gets all ranks' back. The relay sends an empty line once MPI has started.
"""

import contextlib
import json
import socket
import sys

# As MPI ends, the store may be gone, or the relay may be unable to get the GIL.
_LAST_BARRIER_SECONDS = 10
_ANSWERS = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0",
    "get_appnum": "appnum appnum=0 rc=0",
    "get_universe_size": "universe_size size=-1 rc=0",
    "get": "get_result rc=1",
    "put": "put_result rc=0",
    "barrier_in": "barrier_out rc=0",
    "finalize": "finalize_ack rc=0",
}


def serve(library: socket.socket, relay: socket.socket, mapping: str, job: str) -> None:
    # MPICH names its shared memory after the kvsname, so two jobs must never have the same.
    answers = _ANSWERS | {"get_my_kvsname": f"my_kvsname kvsname=tntcomm-{job} rc=0"}
    known = {"PMI_process_mapping": mapping} if mapping else {}
    new: dict[str, str] = {}
    replies = relay.makefile()
    for line in library.makefile():
        fields = dict(word.partition("=")[::2] for word in line.split())
        command, key = fields.get("cmd", ""), fields.get("key", "")
        if command not in answers:
            return  # MPI aborts, or asks what only a launcher can do
        answer = answers[command]
        if command == "get" and key in known:
            answer = f"get_result rc=0 value={known[key]}"
        elif command == "put":
            known[key] = new[key] = fields["value"]
        elif command == "barrier_in":
            with contextlib.suppress(OSError):  # after a timeout, every read fails at once
                relay.sendall(json.dumps(new).encode() + b"\n")
                while (reply := replies.readline()) == "\n":
                    relay.settimeout(_LAST_BARRIER_SECONDS)
                known |= json.loads(reply or "{}")
            new.clear()
        library.sendall(f"cmd={answer}\n".encode())


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # the rank has died
        to_library, to_relay = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
        serve(to_library, to_relay, *sys.argv[3:])
