"""One pair's rate on a long, fast link, from script to script, beside that of a plain TCP connection."""

import os
import signal
import socket
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import network
import node_transport
import numpy as np
from cluster import fork, wait_until

from hf_detonation.elastic.coordinator.server import Server
from hf_detonation.elastic.protocol.peer_table import PeerTable
from hf_detonation.elastic.protocol.views import first_view
from hf_detonation.elastic.transport.addresses import Address
from hf_detonation.elastic.transport.launch_client import LaunchClient

MBIT, ROUND_TRIP_MS, WARM_UP_SECONDS = 1000, 100, 4
# A step of an 8B model sends about so many buckets of this size.
MESSAGES, MESSAGE_BYTES = 32, 2_000_000
COORDINATOR, PLAIN = Address(network.address_of(2), 29510), (network.address_of(1), 7000)
RECEIVE_BUFFER, USUAL_BUFFER_BYTES = Path("/proc/sys/net/ipv4/tcp_rmem"), 6 << 20


class Stopwatch:
    """Counts the bytes that arrive after the warm-up, and writes their rate to the file."""

    def __init__(self, seconds, file):
        self._seconds, self._file, self._first, self._began, self._bytes = seconds, file, None, None, 0

    def note(self, nbytes):
        now = time.monotonic()
        self._first = self._first or now
        if self._began is None:
            self._began = now if now - self._first > WARM_UP_SECONDS else None
            return
        self._bytes += nbytes
        if now - self._began > self._seconds and not self._file.exists():
            self._file.with_suffix(".part").write_text(str(self._bytes / (now - self._began)))
            self._file.with_suffix(".part").replace(self._file)


def send_plainly():
    def connect():
        return own if not (own := socket.socket()).connect_ex(PLAIN) else own.close()

    connection, message = wait_until(connect, "the receiver"), bytes(MESSAGE_BYTES)
    while True:
        connection.sendall(message)


def receive_plainly(stopwatch):
    connection, buffer = socket.create_server(PLAIN).accept()[0], bytearray(MESSAGE_BYTES)
    while nbytes := connection.recv_into(buffer):
        stopwatch.note(nbytes)


def run_script(is_idle, stopwatch=None):
    """As a gateway does, it sends through its `launch`. The receiver, which has the stopwatch, answers each message."""
    ids, body = [f"{role}{os.getppid()}" for role in ("sender", "receiver")], np.zeros(MESSAGE_BYTES, np.uint8)
    own = ids[stopwatch is not None]
    node_transport.start(own, COORDINATOR)
    table = PeerTable(client := LaunchClient(own), time.monotonic, 600)

    def take(peer, header, received):
        stopwatch.note(received.nbytes)
        table.send(peer, {"kind": "taken"})

    table.handlers |= {"bucket": take, "taken": lambda peer, *_: table.send(peer, {"kind": "bucket"}, body)}
    table.begin(own, first_view("run", [{"id": each, "name": each, "processes": 1} for each in ids]), holds=True)
    client.start(table, lambda: None)
    for _ in range(MESSAGES * (stopwatch is None)):
        table.handlers["taken"](table.peers[ids[1]])
    while True:
        time.sleep(1) if is_idle else sum(number * number for number in range(1000))


def measure(way, buffer_bytes, arguments):
    """The rate over the link's. A relayed pair has the same round trip as a direct one, half of it on each leg."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        net = stack.enter_context(closing(network.Network(3, burst_bytes=128_000)))
        net.shape(MBIT, ROUND_TRIP_MS / (4 if way == "relayed" else 2))
        if way == "relayed":
            net.separate(0, 1)

        def start(node, work):
            def inside():
                network.enter(net.holders[node])
                RECEIVE_BUFFER.write_text(" ".join([*RECEIVE_BUFFER.read_text().split()[:2], str(buffer_bytes)]))
                work()

            stack.callback(os.waitpid, pid := fork(inside, folder / "log"), 0)
            stack.callback(os.killpg, pid, signal.SIGKILL)

        stopwatch, script = Stopwatch(arguments.seconds, folder / "rate"), partial(run_script, arguments.idle_scripts)
        if way == "plain":
            start(1, partial(receive_plainly, stopwatch))
            start(0, send_plainly)
        else:
            start(2, lambda: Server(COORDINATOR).serve())
            start(1, partial(script, stopwatch))
            start(0, script)
        try:
            wait_until((folder / "rate").exists, "the rate", 60 + arguments.seconds)
        except AssertionError as error:
            error.add_note((folder / "log").read_text())
            raise
        relayed = network.bytes_sent(net.holders[2]) / network.bytes_sent(net.holders[0])
        assert (relayed > 0.5) == (way == "relayed"), f"{relayed:.0%} of the bytes were relayed"
        return 8e-6 * float((folder / "rate").read_text()) / MBIT


def rates_of_a_pair(arguments):
    os.environ["HF_DETONATION_KEY"] = "the key of the benchmark"
    default = int(RECEIVE_BUFFER.read_text().split()[2])
    for buffer_bytes in sorted({default, min(default, USUAL_BUFFER_BYTES)}, reverse=True):
        link = f"1 Gbit/s and {ROUND_TRIP_MS} ms, with `tcp_rmem` up to {buffer_bytes >> 20} MB"
        link += ", this kernel's default" * (buffer_bytes == default)
        rates = {way: measure(way, buffer_bytes, arguments) for way in ("direct", "relayed", "plain")}
        figure = "Direct {direct:.2f}, relayed {relayed:.2f}; one plain TCP connection {plain:.2f}".format(**rates)
        yield f"A pair's rate over the link's at {link}", figure, "At least 0.8"
