"""What must hold in a simulated run, whatever goes wrong.

Each view descends from the one that it replaces. A new coordinator that has not heard of the latest view may start a
second line of descent, and the views that the run's last one does not descend from are then **abandoned**. Only commits
in those may differ from the run's, and only as `_judge_abandoned` allows.
"""

from collections import defaultdict
from typing import NamedTuple

# These are the documented figures, and on purpose not the code's.
LEASE_SECONDS, LISTENING_SECONDS = 8, 9


class Commit(NamedTuple):
    node: str
    bodies: dict[str, bytes]
    view: int
    time: float
    is_settling: bool
    """Whether the view itself has decided it, by its reports."""


class Referee:
    def __init__(self, world):
        self._world, self.run = world, None
        self.views, self.commits, self.abandoned = {}, defaultdict(list), 0
        self.has_survived = False
        self._sent, self._put_out = {}, []
        self._lines = {}
        """By a view's number, that and the numbers of all views that it descends from."""
        self._current_until, self._last_commit = defaultdict(float), {}
        self._listening_until, self._heard_of, self._served_until = {}, defaultdict(set), {}
        self._given_at, self._latest, self._known_members = {}, 0, defaultdict(set)

    def note_view(self, view, before):
        self.run, number = view["run"], view["number"]
        self._world.note(f"view {number} follows {before and before['number']}: {_summary(view)}")
        self.views[number], self._given_at[number] = view, self._world.now
        self._lines[number] = {number, *(self._lines[before["number"]] if before else ())}

    def note_call(self, coordinator, method, arguments):
        now = self._world.now
        if method == "introduce" and now < self._listening_until.setdefault(coordinator, now + LISTENING_SECONDS):
            self._heard_of[coordinator] |= self._lines[arguments["view"]["number"]]
        elif method == "beat" and arguments["news"]["holds"] and arguments["instance"] == coordinator.real._instance:
            self._known_members[coordinator].add(arguments["node"])

    def note_coordinator(self, coordinator, before):
        if before is not None:
            if coordinator.view is not before:
                self.note_view(coordinator.view, before)
                members = {*before["holders"], *self._known_members[coordinator]}
                self._put_out += [node for node in coordinator.view["gone"] if node in members]
            self._latest = coordinator.view["number"]
            self._current_until[self._latest] = self._served_until[coordinator] = self._world.now

    def note_installed(self, node, before):
        assert before is None or before in self._lines[node.installed], f"{node.id} has changed to another line"

    def note_suspects(self, node):
        if any(sick for _, sick in node.table.suspects.values()):  # an error of the table's own would end as that
            self._world.after(0, _fail, f"{node.id} takes a healthy node for sick")

    def note_start(self, round, body):
        self._sent[round.sender, round.lane, round.key] = body

    def note_commit(self, round, bodies, view, is_settling):
        place, own = (round.lane, round.key), Commit(round.sender, bodies, view, self._world.now, is_settling)
        self._world.note(f"{own.node} commits {place} with {list(bodies)}")
        for sender, body in bodies.items():
            assert body == self._sent.get((sender, *place)), f"{own.node} commits what {sender} has not sent"
        staying = {each["id"] for each in self.views[view]["members"]}.intersection(round.members)
        assert staying <= bodies.keys(), f"{own.node} commits without a member's message"
        for other in self.commits[place]:
            is_excused = not self._are_related(view, other.view)
            assert other.bodies == bodies or is_excused, f"a split: {own.node} and {other.node} differ in {place}"
        self.commits[place].append(own)
        if not is_settling:
            self._last_commit[view] = own.time
            for rival, time in self._last_commit.items():
                is_stale = not self._are_related(view, rival) and time > self._current_until[view]
                assert not is_stale, f"a split: the views {view} and {rival} both go on"

    def judge(self, members, spares_nodes):
        """The faults are over, and those members have all taken some more steps."""
        assert not (spares_nodes and self._put_out), f"the healthy members {self._put_out} were put out"
        self.has_survived = bool(members)
        if not members:
            # Each of two lines may have put out the members of the other.
            rivals = [view for view in self.views if not self._are_related(view, self._latest)]
            assert rivals or not all(node.is_alive for node in self._world.nodes), "the run is lost for no reason"
            return
        epoch = min(node.epoch for node in members)
        for place, commits in self.commits.items():
            for commit in commits:
                if commit.view not in self._lines[self._latest]:
                    self._judge_abandoned(commit)
                    continue
                for node in members if place[1][0] < epoch else ():
                    assert node.history.get(place) == commit.bodies, f"{node.id} has lost {place} of {commit.node}"

    def _judge_abandoned(self, commit):
        """A later coordinator was not told of that view in time, and the commit was within the lease of an earlier."""
        self.abandoned += 1
        later = [each for each in self._listening_until if self._served_until[each] > self._given_at[commit.view]]
        assert any(commit.view not in self._heard_of[each] for each in later), f"the known view {commit.view} is lost"
        is_leased = commit.time <= self._current_until[commit.view] + LEASE_SECONDS
        assert is_leased or commit.is_settling, f"a split: {commit.node} went on without a lease in view {commit.view}"

    def _are_related(self, one, other):
        return one in self._lines[other] or other in self._lines[one]


def _summary(view):
    return {"members": [each["id"] for each in view["members"]]} | {
        name: view[name] for name in ("holders", "doubted", "gone", "reports")
    }


def _fail(text):
    raise AssertionError(text)
