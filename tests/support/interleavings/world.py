"""A simulated clock, the network on it, and the coordinator's process, which stands in for `coordinator/server.py`."""

import heapq
import itertools
import json
import random
from collections import deque

from hf_detonation.elastic.coordinator.coordinator import BEAT_SECONDS, Coordinator, Held
from hf_detonation.elastic.protocol.views import Clocks, first_view, launch_of
from hf_detonation.elastic.transport.node import CALL_SECONDS

from .referee import Referee

HUB = "the coordinator"
_LARGE_BYTES = 100


class Process:
    """What it is to do waits while it is paused, and is dropped once it is dead."""

    def __init__(self, world):
        self.world, self.is_alive, self.paused_until = world, True, 0.0

    def after(self, seconds, work, *arguments):
        self.world.after(seconds, work, *arguments, process=self)


class World:
    def __init__(self, seed):
        self.chance, self.now, self.trace = random.Random(seed), 0.0, []
        self.calm_from = 0.0
        """When the last fault ends."""
        self.nodes, self.referee = [], Referee(self)
        self.latency = self.chance.choice([0.1, 0.2, 0.4])
        self.call_latency = self.chance.choice([0.002, 0.02, 0.15])
        self.call_mishaps = 0.0
        """The part of the calls and answers that is lost, and the part that is late or doubled."""
        self._cut_until, self._relayed = {}, {}
        self._relayed_part = self.chance.choice([0, 0, 0.5, 1])
        self._events, self._order = [], itertools.count()
        self.coordinator = CoordinatorProcess(self)

    def note(self, text):
        self.trace.append(f"{self.now:8.3f} {text}")

    def after(self, seconds, work, *arguments, process=None):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), process, work, arguments))

    def run_until(self, is_done):
        """That is asked twice a second."""
        while not is_done():
            end = self.now + 0.5
            while self._events and self._events[0][0] < end:
                self.now, _, process, work, arguments = heapq.heappop(self._events)
                if process is not None and process.paused_until > self.now:
                    process.after(process.paused_until - self.now + 0.1 * self.chance.random(), work, *arguments)
                elif process is None or process.is_alive:
                    work(*arguments)
            self.now = end

    def trouble_for(self, seconds):
        self.calm_from = max(self.calm_from, self.now + seconds)
        return self.now + seconds

    def cut(self, ones, others, seconds):
        """Replaces any earlier cut between those launches, so 0 seconds mend it."""
        self.note(f"{ones} and {others} are cut apart for {seconds:.1f} s")
        for one, other in itertools.product(ones, others):
            self._cut_until[one, other] = self._cut_until[other, one] = self.trouble_for(seconds)

    def reaches(self, one, other):
        if self._cut_until.get((one, other), 0) > self.now:
            return False
        if other == HUB:
            return self.coordinator.is_alive and self.coordinator.paused_until <= self.now
        if (pair := (min(one, other), max(one, other))) not in self._relayed:
            self._relayed[pair] = self.chance.random() < self._relayed_part
        return not self._relayed[pair] or (self.reaches(one, HUB) and self.reaches(other, HUB))

    def call(self, node, method, arguments, then=lambda answer: None):
        """`then` gets the first answer, or `None` if the call fails."""
        waiting, text, chance = [then], json.dumps(arguments), self.chance

        def hear(answer):
            if waiting and (answer is None or node.deaf_until <= self.now):
                waiting.pop()(answer and json.loads(answer))

        def travel(process, work, *arguments):
            mishap = chance.random() / self.call_mishaps if self.call_mishaps and self.now < self.calm_from else 2
            if mishap > 1 and self._cut_until.get((node.launch, HUB), 0) <= self.now:
                seconds = 10 * chance.random() if mishap < 1.5 else self.call_latency * 2 * chance.random()
                process.after(seconds, work, *arguments)
                if 1.5 <= mishap < 2:
                    process.after(10 * chance.random(), work, *arguments)

        if self.coordinator.is_alive:
            travel(self.coordinator, self.coordinator.serve, method, text, lambda answer: travel(node, hear, answer))
        node.after(CALL_SECONDS if self.coordinator.is_alive else self.call_latency, hear, None)


class CoordinatorProcess(Process):
    def __init__(self, world):
        super().__init__(world)
        skew = world.chance.uniform(-1, 1)
        self.real = Coordinator(Clocks(lambda: world.now, lambda: 1000 + skew + world.now), lambda _: None)
        self.on_new_view = lambda view: None
        self._held = []
        self.after(0, self._keep_ticking)

    @property
    def view(self):
        return self.real._run and self.real._run.view

    def found(self, founders):
        joins = [self.real.join(each["id"], each["name"], 1, len(founders)) for each in founders]
        seat = joins[-1].answer()
        self.real.start_training(seat["run"])
        self.world.referee.note_view(view := first_view(seat["run"], seat["nodes"]), None)
        return view

    def serve(self, method, text, reply):
        arguments = json.loads(text)
        self.world.referee.note_call(self, method, arguments)
        answer = getattr(self.real, method)(**arguments)
        if not isinstance(answer, Held):
            answer = Held(lambda: True, lambda value=answer: value)
        self._held.append((answer, reply, self.world.now + BEAT_SECONDS))
        self._release()

    def _keep_ticking(self):
        self._release()
        self.after(0.2, self._keep_ticking)

    def _release(self):
        before = self.view
        self.real.tick()
        self.world.referee.note_coordinator(self, before)
        if self.view is not before:
            self.on_new_view(self.view)
        waiting, self._held = self._held, []
        for held, reply, until in waiting:
            if held.is_ready() or self.world.now >= until:
                reply(json.dumps(held.answer()))
            else:
                self._held.append((held, reply, until))


class Stream:
    """Carries messages from one node to another, once and in order. It holds them while there is no path."""

    def __init__(self, world, sender, receiver, large):
        self._world, self._sender, self._ends = world, sender, (launch_of(sender), launch_of(receiver))
        self._receiver, self._node = receiver, next(each for each in world.nodes if each.launch == self._ends[1])
        self._latency = world.latency * (1 + large) * world.chance.choice([0.1, 0.5, 1, 2])
        self.messages, self._is_moving = deque(), False

    def put(self, message):
        """`None` tells that the sender has hung up."""
        self.messages.append(message)
        if not self._is_moving:
            self._move()

    def _move(self, least_seconds=0.0):
        self._is_moving = True
        self._node.after(least_seconds + self._latency * 2 * self._world.chance.random() ** 3, self._deliver)

    def _deliver(self):
        table, self._is_moving = self._node.table, False
        peer = table.peers.get(self._sender) if table.id == self._receiver else None
        is_expected = self._receiver in (table.id, self._node.entering)
        if not is_expected or (self._receiver, self._sender) in self._node.transport.ended:
            self.messages.clear()
        elif self.messages and (peer is None or not self._world.reaches(*self._ends)):
            self._move(1.0)
        elif self.messages:
            message = self.messages.popleft()
            if self.messages:
                self._move()
            table.receive(peer, *message) if message else table.lose(peer, "its connection closed")


class Transport:
    """It keeps the contract of `protocol.peer.Transport`."""

    def __init__(self, world):
        self._world, self._own, self._streams, self._pulse = world, "", {}, None
        self.ended = set()

    @property
    def is_flushed(self):
        return not any(stream.messages for both in self._streams.values() for stream in both)

    def connect(self, own, peer):
        assert (own, peer.id) not in self.ended, f"{own} takes {peer.id} back, whose messages it has dropped"
        self._own, self._streams[peer] = own, [Stream(self._world, own, peer.id, large) for large in (False, True)]

    def disconnect(self, peer, is_noticed=True):
        self.ended.add((self._own, peer.id))
        small, large = self._streams.pop(peer)
        small.messages.clear()
        large.messages.clear()
        if is_noticed:
            small.put(None)

    def send(self, peers, header, *bodies, large=None):
        (body,), header = bodies or [b""], json.loads(json.dumps(header))
        for peer in peers:
            self._streams[peer][len(body) > _LARGE_BYTES if large is None else large].put((header, body))

    def set_pulse(self, header):
        self._pulse = header

    def pulse(self):
        for small, _ in self._streams.values():
            if not small.messages:
                small.put((self._pulse, b""))
