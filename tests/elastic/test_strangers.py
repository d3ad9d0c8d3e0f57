"""Without the key, whoever reaches a coordinator's or a node's port gets nothing and stops nothing."""

import random
import socket
import ssl
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
from cluster import wait_until
from open_runs import KEY, coordinating
from transports import connected

from hf_detonation.elastic.transport import keys, sockets
from hf_detonation.elastic.transport.calls import Client

pytestmark = pytest.mark.quick
REQUESTS = [b"POST /call/status HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}", b"GET /relay HTTP/1.1\r\n\r\n"]


@pytest.fixture(params=["coordinator", "node"])
def port(request, caplog):
    """Afterwards the nodes still reach each other, a new node gets in, and nothing was logged."""
    with coordinating() as client, connected(client.address) as (a, b):
        yield client.address.port if request.param == "coordinator" else a.transport.port
        a.send(b, {}, np.zeros(1_000_000, np.uint8))
        assert len(b.next()[1]) == 1_000_000 and a.losses == b.losses == []
        assert b.transport.test_paths([a.transport.launch])[a.transport.launch]["direct"]
        assert Client(client.address).call("status")["nodes"] == []
    assert [each.getMessage() for each in caplog.get_records("call") + caplog.records] == []


@pytest.fixture
def held():
    """Connections that stay open while `port` checks the run."""
    with ExitStack() as stack:
        yield stack


def answer_to(port, data, context=None):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 10) as raw:
        connection = context.wrap_socket(raw) if context else raw
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR) if context is None else None
        return connection.recv(1 << 16)
    return b""


def test_garbage_and_oversized_messages_get_at_most_an_alert(port):
    chance = random.Random(0)
    records = [b"\x16\x03\x01\xff\xff" + bytes(1 << 24), b"\x16\x03\x01\x40\x00\x01\xff\xff\xff" * (1 << 16)]
    for data in (*REQUESTS, *records, *(chance.randbytes(chance.randint(1, 5000)) for _ in range(50))):
        assert len(answer_to(port, data)) <= 7


def test_tls_without_the_key_or_of_an_older_version_gets_no_answer(port):
    trusting, other = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), keys.tls_context.__wrapped__("another key" * 2, False)
    for context in (trusting, other):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    older = keys.tls_context.__wrapped__(*KEY.values(), False)
    assert answer_to(port, REQUESTS[0], older).startswith(b"HTTP")
    older.minimum_version = older.maximum_version = ssl.TLSVersion.TLSv1_2
    assert {answer_to(port, request, context) for request in REQUESTS for context in (trusting, other, older)} == {b""}


def test_many_idle_connections_take_few_files_and_shut_out_nobody(held, port):
    process, many = psutil.Process(), 6 * sockets.MOST_STRANGERS
    before = process.num_fds()
    for number in range(many):
        held.enter_context(socket.create_connection(("127.0.0.1", port), 10)).sendall(b"\x16\x03" * (number % 2))
    wait_until(lambda: process.num_fds() - before - many < sockets.MOST_STRANGERS + 20, "the oldest ones' end", 5)


def test_a_flood_from_many_hosts_does_not_single_out_a_host_with_a_few_connections(held, port):
    def connect(host):
        return held.enter_context(socket.create_connection(("127.0.0.1", port), 10, (host, 0)))

    hosts = (f"127.1.{number // 200}.{number % 200 + 1}" for number in range(sockets.MOST_STRANGERS + 50))
    flood = [connect(next(hosts)) for _ in range(sockets.MOST_STRANGERS)]
    honest = [connect("127.0.0.1") for _ in range(8)]
    flood += map(connect, hosts)
    assert flood[0].recv(1) == b""
    for each in honest:
        with keys.tls_context(*KEY.values(), False).wrap_socket(each) as connection:
            connection.sendall(REQUESTS[0])
            assert connection.recv(4) == b"HTTP"
