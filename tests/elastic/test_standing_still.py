"""A node's `launch` vouches for a script that holds the interpreter, and not for one that is stopped or gone."""

import ctypes
import os
import signal
import time

from cluster import Cluster, wait_until
from cluster_scripts import assert_learned, play, with_optimizer


def hold_the_interpreter(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def die_and_leave_a_loader(number):
    if not os.fork():
        time.sleep(60)
    os.kill(os.getpid(), number)


def stand_still():
    with Cluster(with_optimizer) as cluster:
        a, b, c = cluster.found(1, 1, 1)
        cluster.go_on(a, b, c)
        a.order(hold_the_interpreter, 4)  # twice the silence that puts a node out here
        cluster.go_on(a, b, c, steps=20)
        assert not cluster.events()
        b.order(die_and_leave_a_loader, signal.SIGKILL)
        cluster.go_on(a, c)
        c.order(signal.raise_signal, signal.SIGSTOP)
        cluster.go_on(a)
        assert "nothing was heard" in wait_until(lambda: cluster.status()["events"][1:], "its event")[0]["cause"]
        b.signal(signal.SIGKILL)
        return cluster.finish(a)


def test_a_busy_script_stays_in_and_a_stopped_one_is_put_out():
    assert_learned(play(stand_still, haste=0.2))
