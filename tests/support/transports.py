"""The transports of a few nodes in this process, each with a stand-in for its script, on the loopback interface."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

from cluster import wait_until

from hf_detonation.elastic.protocol.peer import Peer
from hf_detonation.elastic.transport.addresses import Address
from hf_detonation.elastic.transport.launch_client import LaunchClient
from hf_detonation.elastic.transport.node import NodeTransport


class Script:
    """Takes the peer table's place, and keeps what arrives."""

    def __init__(self, transport):
        self.transport, self.client = transport, LaunchClient(transport.launch)
        self.peers, self.arrived, self.losses, self.error = {}, SimpleQueue(), [], None
        self.client.set_pulse({"kind": "pulse"})
        self.client.start(self, lambda: None)

    def connect(self, other):
        name = other.transport.launch
        self.peers[other] = Peer(name, name, 0.0)
        self.client.connect(self.transport.launch, self.peers[other])

    def send(self, other, header, *bodies, **options):
        self.client.send([self.peers[other]], {"kind": "data"} | header, *bodies, **options)

    def next(self):
        return self.arrived.get(timeout=30)

    def receive(self, peer, header, body):
        if header["kind"] != "pulse":
            self.arrived.put((header, body))

    def lose(self, peer, cause):
        self.losses.append(cause)

    def tick(self, has_coordinator):
        pass

    def step_out(self, error):
        self.error = error


@contextmanager
def connected(coordinator, names="ab", through=None):
    """A script for each name, connected to all others. `through` has other addresses of the coordinator, by name."""
    with ExitStack() as stack:
        scripts = []
        for name in names:
            launch, address = f"{name}{coordinator.port}", (through or {}).get(name, coordinator)
            scripts.append(Script(stack.enter_context(NodeTransport(launch, address))))
            stack.callback(scripts[-1].client.close)
        for script in scripts:
            for other in (each for each in scripts if each is not script):
                script.connect(other)
        wait_until(lambda: all(peer.connected for each in scripts for peer in each.peers.values()), "the paths", 30)
        yield scripts


class Proxy:
    """Forwards TCP to an address, keeps a copy of what passes, and can cut all connections."""

    def __init__(self, target):
        self._target, self._listening = target, socket.create_server(("127.0.0.1", 0))
        self.address, self.recorded, self._open = Address(*self._listening.getsockname()), [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._open.append(self._listening)
        self.cut()

    def cut(self):
        closing, self._open = self._open, []
        for each in closing:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError), self._listening:
            while True:
                ends = self._listening.accept()[0], socket.create_connection(self._target)
                self._open += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                self.recorded.append(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
