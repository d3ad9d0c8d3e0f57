"""Where each process takes batches of its own, a node that joins goes on from the place of one that has gone."""

import signal
import time

import datasets
import pytest
import transformers
from cluster import Cluster, wait_until
from cluster_scripts import Journal, assert_one_model, play, with_plugin, with_trainer
from training import ENGLISH, assert_trained, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationTrainerMixin

FILES, ROWS_PER_FILE, SECONDS_PER_ROW = 64, 10_000, 0.004


def read(files):
    texts = rows(60)
    for number in (file * ROWS_PER_FILE + row for file in files for row in range(ROWS_PER_FILE)):
        time.sleep(SECONDS_PER_ROW)
        yield texts[number % 60] | {"row": number}


def stream():
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"files": list(range(FILES))})


def trainer_on_stream():
    return with_trainer({}, {"accelerator_config": {"dispatch_batches": False}}, stream)


def loop_on_stream():
    return with_plugin({}, stream)


def join_a_stream(script):
    with Cluster(script) as cluster:
        a, b = cluster.found(1, 1)
        wait_until(lambda: a.step > 60, "some steps")
        b.kill()
        c = cluster.start("c")
        cluster.go_on(a, c, steps=5)
        c.signal(signal.SIGSTOP)
        cluster.go_on(a, steps=20)
        c.signal(signal.SIGCONT)
        cluster.go_on(a, c)
        spare = cluster.start("spare")
        cluster.go_on(a, c, spare)
        results = cluster.finish(a, c, spare)
        assert "rows may be trained twice" in spare.log and "twice" not in c.log
        # A journal's first rows, and those after a return, include the ones that were passed over.
        taken = {node.name: {own["step"]: own["rows"][-2:] for own in node.journal[2:]} for node in cluster.nodes}
        return results, taken


@pytest.mark.parametrize("script", [trainer_on_stream, loop_on_stream])
def test_no_row_of_a_stream_is_trained_twice(script):
    results, taken = play(join_a_stream, script)
    assert_one_model(results)
    everything = [row for own in taken.values() for of_step in own.values() for row in of_step]
    assert len(set(everything)) == len(everything)
    last = max(taken["c"])
    assert taken["c"][last][0] % ROWS_PER_FILE == taken["a"][last][0] % ROWS_PER_FILE


def lose_a_node_while_another_copies():
    with Cluster(trainer_on_stream) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b, steps=20)
        cluster.limit(0.5, [2], inward=True)
        c = cluster.start("c")
        wait_until(lambda: "copying a snapshot" in c.log, "a snapshot")
        b.kill()
        cluster.go_on(a, steps=1)
        cluster.limit(1000, [c.place], inward=True)
        cluster.go_on(a, c)
        cluster.kill_coordinator()  # its successor must know that the part is taken
        cluster.start_coordinator()
        wait_until(lambda: cluster.status()["state"] == "training", "the new coordinator's run")
        spare = cluster.start("spare")
        cluster.go_on(a, c, spare)
        results = cluster.finish(a, c, spare)
        assert "rows may be trained twice" in spare.log and "twice" not in c.log
        return results, [row for node in (a, b, c) for own in node.journal[2:] for row in own["rows"][-2:]]


def test_a_node_takes_a_part_that_is_freed_while_it_copies():
    results, everything = play(lose_a_node_while_another_copies)
    assert_one_model(results)
    assert len(set(everything)) == len(everything)


def low_tokens(completion_ids, **unused):
    return [-sum(ids) / len(ids) / 384 for ids in completion_ids]


def policy():
    return language_model(vocab_size=384, hidden_size=16, intermediate_size=23, num_hidden_layers=1)


def with_grpo():
    import trl

    options = {"num_generations": 2, "max_completion_length": 3, "num_iterations": 2, "per_device_train_batch_size": 4}
    options |= {"max_steps": 10**4, "use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    trainer = type("Ours", (DetonationTrainerMixin, trl.GRPOTrainer), {})(
        policy(),
        low_tokens,
        trl.GRPOConfig("out", learning_rate=3e-3, save_strategy="no", gradient_checkpointing=False, **options),
        datasets.Dataset.from_dict({"prompt": ENGLISH.split()[:24]}),
        processing_class=transformers.ByT5Tokenizer(),
        callbacks=[Journal()],
        detonation=DetonationConfig(),
    )
    trainer.train()
    return weights(trainer.model), [each["reward"] for each in trainer.state.log_history if "reward" in each]


def replace_under_grpo():
    with Cluster(with_grpo) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b, steps=12)
        c = cluster.start("c", 2)
        cluster.go_on(a, b, c)
        a.kill()
        cluster.go_on(b, c)
        results = cluster.finish(b, c)
        cluster.check_journals()
        return results


def test_grpo_goes_on_with_other_nodes():
    everyone, rewards = zip(*play(replace_under_grpo), strict=True)
    assert_trained(weights(policy()), everyone)
    assert rewards[0] == rewards[-1] and len(rewards[0]) > 2
