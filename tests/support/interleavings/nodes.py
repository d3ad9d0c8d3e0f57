"""A node: the real `PeerTable` and `Beats`, with stand-ins for the threads that drive them and for the script.

The script runs epochs of a few rounds in each lane. The senders of an epoch's last step are the next epoch's members,
with the nodes that they have asked for in it. Those are sent the history, as a welcome.
"""

import json
from functools import partial

import numpy as np

from hf_detonation.elastic.protocol.beats import Beats
from hf_detonation.elastic.protocol.peer_table import PeerTable
from hf_detonation.elastic.protocol.rounds import Round
from hf_detonation.elastic.transport.pair import REDIALLING_SECONDS

from .world import HUB, Process, Transport

# Each lane's bytes are such that it has a stream of its own, though all confirmations take that for small messages.
_LANES = {"steps": 80, "exchanges": 160}
_ROUNDS = 2
_TIMEOUT_SECONDS, _RETRY_SECONDS, _GOODBYE_SECONDS = 1800, 0.25, 3


class Node(Process):
    def __init__(self, world):
        super().__init__(world)
        self.launch, self.entering, self._entries = chr(ord("a") + len(world.nodes)), None, 0
        world.nodes.append(self)
        self.transport, offset = Transport(world), 1000 * world.chance.random()
        self.table = PeerTable(self.transport, lambda: offset + world.now, _TIMEOUT_SECONDS)
        self.table.detector.training = True
        self.table.handlers["welcome"] = self._take_welcome
        self.table.on_view, self.table.on_suspicion = self._on_view, self._on_suspicion
        self._beats = Beats(self.table, {}, dict, None)
        self.epoch, self.history = 0, {}
        """By lane and key, each sender's bytes."""
        self.deaf_until = 0.0
        """Until then its calls arrive, and the answers do not."""
        self.installed = None
        """The view that it has finished installing."""
        self._members, self._unwelcomed, self._open = [], [], 0
        self._is_leaving, self._had_coordinator = False, world.now
        self.after(world.chance.random(), self._keep_ticking)
        self.after(0, self._keep_listening)

    @property
    def id(self):
        return self.table.id or self.launch

    def describe(self):
        return {"id": self.entering or self.launch, "name": self.launch, "processes": 1, "min_nodes": 1}

    def found(self, view):
        self.table.begin(self.launch, json.loads(json.dumps(view)), holds=True)
        self._begin_epoch(0, view["holders"], [])

    def enter(self):
        """Calls as a `Follower` does, until this node is in a view."""
        if self._is_leaving or self.table.view is not None:
            return
        if self.entering is None:
            self._entries += 1
            self.entering = f"{self.launch}.{self._entries}"

        def take(answer):
            if answer and "view" in answer:
                own, self.entering = self.entering, None
                self.table.begin(own, answer["view"], holds=False)
            else:
                self.entering = None if answer and answer.get("out") else self.entering
                self.after(_RETRY_SECONDS, self.enter)

        self.world.call(self, "enter", {"run": self.world.referee.run, "node": self.describe()}, take)

    def die(self, is_noticed, ending="failed"):
        """If it `is_noticed`, its `launch` lives to close the connections and tell the coordinator."""
        self.world.note(f"{self.id} has {ending}" + ", unnoticed" * (not is_noticed))
        self.is_alive = False
        for peer in self.table.peers.values():
            self.transport.disconnect(peer, is_noticed)
        if is_noticed:
            self.world.after(self.world.chance.random(), self.world.call, self, "end", self._ending(ending))

    def leave(self, ending):
        """Does what `Gateway.close` does."""

        def go(deadline):
            if self.transport.is_flushed or self.world.now > deadline:
                self.die(True, ending)
            else:
                self.after(0.1, go, deadline)

        if not self._is_leaving:
            self.world.note(f"{self.id} says goodbye")
            self._alert()
            self._is_leaving = True
            self.table.say_goodbye(ending)
            go(self.world.now + _GOODBYE_SECONDS)

    def _ending(self, ending):
        return {"node": self.launch, "ending": ending}

    def _keep_ticking(self):
        world = self.world
        if world.reaches(self.launch, HUB):
            self._had_coordinator = world.now
            world.coordinator.real.alive(self.launch, {})
        self.transport.pulse()
        self.table.tick(world.coordinator.is_alive and world.now - self._had_coordinator < REDIALLING_SECONDS)
        self._welcome()
        self.after(1.0, self._keep_ticking)

    def _keep_listening(self):
        def take(answer):
            if answer is not None and not self._is_leaving:
                self._beats.take(call, answer)
            self.after(_RETRY_SECONDS * (answer is None), self._keep_listening)

        if (call := self._beats.next_call(hold=True)) is None:
            take(None)
        elif not self._is_leaving:
            self.world.call(self, call.method, call.arguments, take)

    def _on_suspicion(self):
        self.world.note(f"{self.id} suspects {self.table.suspects}")
        self.world.referee.note_suspects(self)
        self.after(0, self._alert)

    def _alert(self):
        if not self._is_leaving and (call := self._beats.next_call(hold=False)):
            self.world.call(self, call.method, call.arguments)

    def _on_view(self):
        before, self.installed = self.installed, self.table.view and self.table.view["number"]
        if self.installed is not None:
            self.world.note(f"{self.id} is in view {self.installed}")
            self.world.referee.note_installed(self, before)
        elif before is not None:
            self.world.note(f"{self.id} is out")
            self.after(2 * self.world.chance.random(), self.enter)

    def _begin_epoch(self, epoch, members, new):
        self.epoch, self._members, self._open = epoch, members, len(_LANES) * _ROUNDS
        self._unwelcomed = [each for each in new if each != self.id]
        self._welcome_header = {"kind": "welcome", "epoch": epoch, "members": members, "new": new}
        self._welcome()
        for lane in _LANES:
            self.after(self._work_seconds(), self._start, self.id, lane, 1)

    def _work_seconds(self):
        return 4 * self.world.latency * self.world.chance.random() ** 2

    def _welcome(self):
        for node in [each for each in self._unwelcomed if each in self.table.peers and self.table.holds]:
            self._unwelcomed.remove(node)
            history = {place: bodies for place, bodies in self.history.items() if place[1][0] < self.epoch}
            self.table.send(self.table.peers[node], self._welcome_header, history, large=True)

    def _take_welcome(self, peer, header, history):
        if not self.table.holds:
            self.world.note(f"{self.id} is welcomed by {peer.id}")
            self.table.holds, self.history = True, dict(history)
            self._begin_epoch(header["epoch"], header["members"], header["new"])

    def _start(self, own, lane, number):
        if own != self.id or not self.table.holds or self._is_leaving:
            return
        wanted = [each for each in self.table.peers if each not in self._members]
        body = " ".join([f"{self.world.chance.getrandbits(32):x}", *wanted]).ljust(_LANES[lane]).encode()
        sizes = dict.fromkeys(self._members, len(body))
        round = Round(lane, (self.epoch, number), own, self._members, lane, sizes, _TIMEOUT_SECONDS, paced=True)
        round.outcome.add_done_callback(partial(self._on_outcome, round, body))
        self.world.referee.note_start(round, body)
        self.table.start(round, dict.fromkeys(self._members, np.frombuffer(body, np.uint8)))
        if number < _ROUNDS:
            self.after(self._work_seconds(), self._start, own, lane, number + 1)

    def _on_outcome(self, round, own, outcome):
        """A future swallows the errors of its callbacks, so the checks come as an event of their own."""
        if outcome.exception() is None and (arrived := outcome.result()) is not None:
            bodies = {sender: bytes(body) for sender, body in arrived.items()} | {round.sender: own}
            self.history[round.lane, round.key] = bodies = dict(sorted(bodies.items()))
            view = self.table.view["number"]
            self.world.after(0, self.world.referee.note_commit, round, bodies, view, view != self.installed)
            self.after(0, self._go_on, round.sender)

    def _go_on(self, own):
        if own == self.id and self.table.holds:
            self._open -= 1
            if not self._open:
                last = self.history["steps", (self.epoch, _ROUNDS)]
                new = sorted({each for body in last.values() for each in body.decode().split()[1:]})
                self._begin_epoch(self.epoch + 1, [*last, *new], new)
