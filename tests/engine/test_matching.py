"""The matcher, over a transport that delivers in random orders."""

import collections
import os

import numpy as np
from in_process import network
from jobs import on_ranks

import tntcomm as tnt

SEEDS = range(int(os.environ.get("EXAMPLES", "150")))
EAGER, RENDEZVOUS, PIPELINED = 3, 5_000, 200_000  # float64s


@on_ranks(1, timeout=300)
def test_messages_with_one_peer_and_tag_match_in_order():
    for seed in SEEDS:
        with network(3, seed) as net:
            draw, lengths = net.random, collections.defaultdict(list)
            for _ in range(12):
                key = draw.randrange(3), draw.randrange(3), draw.randrange(2)
                lengths[key].append(draw.choice([0, EAGER, EAGER, RENDEZVOUS, PIPELINED]))
            calls = [(key, sends) for key in lengths for sends in (0, 1) for _ in lengths[key]]
            made, requests, expected = collections.Counter(), [], []
            for key, sends in draw.sample(calls, len(calls)):
                (source, dest, tag), index = key, made[key, sends]
                made[key, sends] += 1
                x = np.arange(lengths[key][index]) + float(f"{source}{dest}{tag}.{index + 1}")
                if sends:
                    requests.append(tnt.start_send(x, dest, tag=tag, group=net.groups[source]))
                else:
                    out = draw.choice([None, np.empty_like(x)])
                    requests.append(
                        tnt.start_recv(source, out=out, tag=tag, group=net.groups[dest])
                    )
                expected.append(None if sends else x)
                for _ in range(draw.randrange(3)):
                    net.poll(requests)
            np.testing.assert_equal(net.outcomes(requests), expected)


@on_ranks(1, timeout=300)
def test_a_message_of_another_form_stays_for_the_next_receive():
    for seed in SEEDS:
        with network(2, seed) as net:
            x, (sender, receiver) = np.ones(net.random.choice([EAGER, RENDEZVOUS])), net.groups
            requests = [tnt.start_recv(0, out=np.ones(1), group=receiver)]
            requests += [tnt.start_send(value, 1, group=sender) for value in (x, 7)]
            requests += [tnt.start_recv(0, group=receiver) for _ in range(2)]
            refusal, *rest = net.outcomes(requests)
            assert "The message stays for the next receive" in str(refusal)
            np.testing.assert_equal(rest, [None, None, x, 7])


@on_ranks(1, timeout=300)
def test_a_departure_does_not_overtake_the_messages_before_it():
    for seed in SEEDS:
        with network(3, seed) as net:
            sends = [tnt.start_send(number, 1, group=net.groups[0]) for number in range(3)]
            receives = [tnt.start_recv(0, group=net.groups[1]) for _ in range(4)]
            net.outcomes(sends)
            net.leave(0)
            receives.append(tnt.start_recv(0, group=net.groups[2]))  # to which it sent nothing
            outcomes = net.outcomes(receives)
            assert outcomes[:3] == [0, 1, 2]
            for error in outcomes[3:]:
                assert isinstance(error, tnt.PeerLostError)
                assert str(error).startswith("rank 0 exited or left the group before recv(source=0")


@on_ranks(1, timeout=300)
def test_a_large_send_fails_once_its_receiver_has_left():
    for seed in SEEDS:
        with network(2, seed) as net:
            send = tnt.start_send(np.ones(RENDEZVOUS), 1, group=net.groups[0])
            for _ in range(net.random.randrange(4)):
                net.poll([send])
            net.leave(1)
            (error,) = net.outcomes([send])
            assert str(error).startswith("rank 1 exited or left the group before send(dest=1")


@on_ranks(1, timeout=300)
def test_a_sender_that_stops_in_mid_message_holds_up_no_other():
    for seed in SEEDS:
        with network(3, seed) as net:
            net.stopped.add(2)
            late = [
                tnt.start_send(2, 0, group=net.groups[2]),
                tnt.start_recv(2, group=net.groups[0]),
            ]
            for _ in range(20):
                net.poll(late)
            healthy = [
                tnt.start_send(1, 0, group=net.groups[1]),
                tnt.start_recv(1, group=net.groups[0]),
            ]
            assert (net.outcomes(healthy), late[1].done()) == ([None, 1], False)
            net.stopped.clear()
            assert net.outcomes(late) == [None, 2]


@on_ranks(1)
def test_an_error_of_the_transport_is_named():
    with network(2, seed=0) as net:
        net.transports[0].error = 17
        (error,) = net.outcomes([tnt.start_send(1, 1, group=net.groups[0])])
        assert str(error).startswith("the test returned error code 17, so send(dest=1, tag=0)")
