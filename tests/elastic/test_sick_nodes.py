"""A payload that cannot be right is left out by all, and a node that keeps sending such is put out."""

import pytest
import torch
from cluster import Cluster, wait_until
from cluster_scripts import assert_learned, play, with_optimizer


def not_finite(message):
    message[:2] = 255


def absurd(message):
    message[:2] = torch.tensor([1e9]).bfloat16().view(torch.uint8)


def misplaced(message):
    message[2:400] = 255


def bad_trailer(message):
    message[-8:] = 255


DAMAGES = {not_finite: "not finite", absurd: "times as large", misplaced: "positions", bad_trailer: "trailer"}


def send_damaged(damage, times):
    from hf_detonation.elastic.gateway.lanes import EXCHANGES, Lane

    send, left = Lane._send, [damage] * times

    def damage_and_send(lane, message):
        if lane.name == EXCHANGES and left:
            message.own = message.own.clone()  # the node looks ahead along the original
            left.pop()(message.own)
        send(lane, message)

    Lane._send = damage_and_send


def wait_until_named(node, words, nodes):
    said = f"payload of node {node.name} is left out by all"
    wait_until(lambda: all(said in each.log for each in nodes), said)
    assert words in node.log.partition(said)[2]


def fall_sick(settings):
    with Cluster(with_optimizer, settings) as cluster:
        nodes = cluster.found(1, 1, 1, 1)
        cluster.go_on(*nodes)
        for node, (damage, words) in zip(nodes, DAMAGES.items(), strict=True):
            node.order(send_damaged, damage, 1)
            wait_until_named(node, words, nodes)
            cluster.go_on(*nodes)
        sick, *healthy = nodes
        sick.order(send_damaged, absurd, 1000)
        assert sick.wait() == 1 and "have put this one out: 3 of its payloads" in sick.log
        cluster.go_on(*healthy)
        results = cluster.finish(*healthy)
        cluster.check_journals()
        return results


@pytest.mark.parametrize("settings", [{}, {"delay": 1}, {"delay": 1, "merge_in_stages": True}], ids=str)
def test_each_kind_of_damage_is_named_and_a_node_that_goes_on_so_is_put_out(settings):
    assert_learned(play(fall_sick, settings))


def spoil_result(damage):
    from hf_detonation.compression.stages import Merger

    merge, left = Merger.merge, [damage]

    def merge_and_damage(merger, *args):
        result = merge(merger, *args)
        if left:
            left.pop()(torch.from_numpy(result)[:-4])
        return result

    Merger.merge = merge_and_damage


def merge_badly():
    with Cluster(with_optimizer, {"merge_in_stages": True}, 200) as cluster:
        nodes = cluster.found(1, 1, 1, 1)
        cluster.go_on(*nodes)
        for node, (damage, words) in zip(nodes, DAMAGES.items(), strict=True):
            node.order(spoil_result, damage)
            wait_until_named(node, words, nodes)
        cluster.go_on(*nodes)
        results = cluster.finish(*nodes)
        cluster.check_journals()
        return results


def test_the_range_of_a_sick_owner_is_merged_by_the_others():
    assert_learned(play(merge_badly))


def cut_messages_short():
    from hf_detonation.elastic.transport import mail

    send = mail.send
    mail.send = lambda to, envelope, own=None: send(to, envelope, mail.Contents(b"!") if "pairs" in envelope else own)


def spoil_gradients():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def spoil(optimizer, *unused):
        optimizer.param_groups[0]["params"][0].grad.fill_(torch.nan)

    register_optimizer_step_pre_hook(spoil)


def break_down():
    with Cluster(with_optimizer) as cluster:
        a, b, c, d = cluster.found(1, 1, 1, 1)
        cluster.go_on(a, b, c, d)
        a.order(spoil_gradients)
        assert a.wait() == 1 and "has not been finite" in a.log
        b.order(cut_messages_short)
        cluster.go_on(c, d)
        assert "damaged message" in cluster.status()["events"][1]["cause"]
        results = cluster.finish(c, d)
        cluster.check_journals()
        return results


def test_a_node_whose_gradients_or_messages_are_all_bad_is_gone_soon():
    assert_learned(play(break_down))
