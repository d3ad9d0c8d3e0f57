"""A link that is slow, but steady, keeps its connections and shows its true rate."""

import pytest
from cluster import Cluster, wait_until
from cluster_scripts import play, with_optimizer
from internet import NAT

from hf_detonation.elastic.transport.meter import Meter
from hf_detonation.elastic.transport.streams import WINDOW_BYTES, Outbox


def carry(meter, outbox, rate, trip, now):
    """Over a path with one queue. Gives the time at the end, and the longest that a chunk has waited."""
    on_way, free, longest = [], now, 0
    while outbox.backlog_bytes:
        while chunk := outbox.take(meter, meter.window_bytes, now):
            free = max(free, now) + len(chunk.data) / rate
            on_way.append((free + trip, chunk))
        now, chunk = on_way.pop(0)
        longest = max(longest, now - chunk.sent_at)
        meter.note_delivered(outbox.acknowledge(chunk.number + 1), now, outbox.backlog_bytes > 0)
    return now, longest


@pytest.mark.quick
@pytest.mark.parametrize("trip", [0.001, 0.1, 1.0])
@pytest.mark.parametrize("rate", [2e4, 1e6, 1e7])
def test_the_window_fills_any_path_and_queues_only_a_few_seconds(rate, trip):
    meter, outbox, seconds = Meter(is_direct=True), Outbox(), 60
    meter.note_round_trip(trip)
    message = memoryview(bytes(int(rate)))
    for is_first in (True, False):
        for _ in range(seconds):
            outbox.put(message)
        ended, longest = carry(meter, outbox, rate, trip, 0.0 if is_first else 1000.0)
        assert ended % 1000 < seconds + (4 if is_first else 1.01) * trip
        assert meter.bytes_per_second == pytest.approx(rate, rel=0.05) and meter.window_bytes <= WINDOW_BYTES
    assert longest < 1.3 * (2 + 2 * trip)  # the window, and the chunk that starts within it


def train_through_a_narrow_link(mbit):
    with Cluster(with_optimizer, {"method": "dense"}, 300, places=[NAT, NAT]) as cluster:
        cluster.limit(mbit, [1], inward=True)
        nodes = cluster.found(1, 1)
        cluster.go_on(*nodes, steps=2)
        sender = wait_until(lambda: (own := cluster.status()["nodes"][0])["bytes_per_second"] and own, "the rate")
        cluster.check_journals()
        return 8e-6 * sender["bytes_per_second"], cluster.events()


def test_a_relayed_run_trains_through_a_narrow_link_and_shows_its_rate():
    mbit, events = play(train_through_a_narrow_link, 2, haste=0.3)
    assert 1 < mbit < 2.5 and not events
