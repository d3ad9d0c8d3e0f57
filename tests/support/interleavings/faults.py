"""What goes wrong in a simulated run. A fault comes at any moment, or just as the coordinator gives a view."""

from .nodes import Node
from .world import HUB, CoordinatorProcess


class Faults:
    def __init__(self, world):
        self._world, self._chance, self._at_next_view = world, world.chance, []
        self.spares_nodes = self._chance.random() < 0.2
        """Whether the only fault is the coordinator's absence."""
        kinds = [self._replace_coordinator, self._cut_off_coordinator, self._pause_coordinator, self._arrive]
        if self.spares_nodes:
            kinds.append(self._arrive)
        else:
            kinds += [self._replace_coordinator, self._arrive, self._kill, self._kill, self._leave, self._pause]
            kinds += [self._cut_pair, self._cut_from_coordinator, self._split, self._start_over]
            kinds += [self._fork, self._fork, self._hide_views]
            world.call_mishaps = self._chance.choice([0, 0, 0.03, 0.1])
        world.coordinator.on_new_view = self._on_new_view
        seconds = 0.0
        for _ in range(self._chance.randint(2, 6)):
            seconds += self._chance.choice([0.3, 2, 8]) * self._chance.random()
            fault, waits = self._chance.choice(kinds), self._chance.random() < 0.25
            self._later(seconds, *((self._at_next_view.append, fault) if waits else (fault,)))

    def _later(self, seconds, fault, *arguments):
        self._world.trouble_for(seconds + 1)
        self._world.after(seconds, fault, *arguments)

    def _on_new_view(self, view):
        while self._at_next_view and self._world.now < self._world.calm_from:
            self._later(self._chance.choice([0, 0, 0, 2]) * self._chance.random(), self._at_next_view.pop())

    def _seconds(self):
        """Some faults end before anyone's patience does, some about then, and some after."""
        return self._chance.uniform(*self._chance.choice([(0, 3), (7, 13), (13, 24)]))

    def _living(self):
        return [node for node in self._world.nodes if node.is_alive]

    def _any(self):
        return self._chance.choice(self._living() or self._world.nodes)

    def _arrive(self):
        node = Node(self._world)
        self._world.note(f"{node.launch} arrives")
        node.enter()

    def _kill(self):
        if len(self._living()) > 1:
            self._any().die(is_noticed=self._chance.random() < 0.7)

    def _leave(self):
        if len(self._living()) > 1:
            self._world.trouble_for(4)
            (node := self._any()).after(0, node.leave, self._chance.choice(["left", "finished"]))

    def _start_over(self):
        """A follower does that when its source has gone."""
        for node in self._living():
            node.after(0, lambda table=node.table: table.holds or table.view is None or table.step_out())

    def _pause(self, process=None):
        process = process or self._any()
        process.paused_until = max(process.paused_until, self._world.trouble_for(self._seconds()))
        self._world.note(f"{getattr(process, 'id', HUB)} is paused until {process.paused_until:.1f}")

    def _cut_pair(self):
        self._world.cut([self._any().launch], [self._any().launch], self._seconds())

    def _cut_from_coordinator(self):
        self._world.cut([self._any().launch], [HUB], self._seconds())

    def _split(self, seconds=None):
        """Gives the side that has the coordinator, and the other."""
        launches = [node.launch for node in self._living()]
        self._chance.shuffle(launches)
        near = launches[: self._chance.randint(1, max(len(launches) - 1, 1))]
        far = launches[len(near) :]
        self._world.cut([*near, HUB], far, seconds or self._seconds())
        return near, far

    def _fork(self):
        """One side goes on in a new view. The coordinator is then replaced by one that only the other side reaches."""
        near, far = self._split(16)

        def change_sides():
            self._world.cut([HUB], far, 0)
            self._deafen(far, seconds := self._chance.choice([0, 0, 1.5, 7]))
            self._later(seconds, replace)

        def replace():
            self._world.cut([*far, HUB], near, self._chance.uniform(5, 20))
            self._replace_coordinator(self._chance.random())
            if self._chance.random() < 0.3:
                self._later(self._chance.uniform(9, 16), self._replace_coordinator)

        self._at_next_view.append(change_sides)

    def _hide_views(self):
        """Coordinators die as they give a view, and the few nodes that have it are slow to find the next one."""

        def hide():
            launches = [node.launch for node in self._living()]
            told = [each for each in launches if self._chance.random() < 0.3] or [self._any().launch]
            self._deafen([each for each in launches if each not in told], 1)
            self._world.cut([HUB], launches, 0)
            self._world.cut([HUB], told, self._chance.uniform(10, 20))
            self._replace_coordinator(self._chance.random())
            if self._chance.random() < 0.6:
                self._at_next_view.append(hide)

        self._chance.choice([self._arrive, self._cut_pair])()
        self._at_next_view.append(hide)

    def _deafen(self, launches, seconds):
        self._world.note(f"{launches} get no answers for {seconds} s")
        for node in (each for each in self._living() if each.launch in launches):
            node.deaf_until = self._world.trouble_for(seconds)

    def _cut_off_coordinator(self):
        """The nodes that arrive meanwhile cannot reach it either."""
        self._world.cut([HUB], "abcdefghij", self._seconds())

    def _pause_coordinator(self):
        self._pause(self._world.coordinator)

    def _replace_coordinator(self, seconds=None):
        def start():
            self._world.note("a new coordinator starts")
            self._world.coordinator = CoordinatorProcess(self._world)
            self._world.coordinator.on_new_view = self._on_new_view

        if self._world.coordinator.is_alive:
            self._world.note("the coordinator dies")
            self._world.coordinator.is_alive = False
            self._later(seconds or self._chance.choice([0.1, 1, self._seconds()]), start)
