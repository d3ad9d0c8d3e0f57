"""Copies of offloaded weights on the device change no result, whatever writes to the weights, and give way."""

import math
import warnings
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from processes import rank, run
from torch.distributed.tensor import DTensor
from training import arguments, assert_identical, batch, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, FlexDeMo
from hf_detonation.compression import buckets
from hf_detonation.distributed.parameters import UPLOADS, local
from hf_detonation.fsdp import uploads
from hf_detonation.fsdp.prepared_model import PreparedModel, find_prepared
from hf_detonation.optimizer.exchange import drift as drifting
from hf_detonation.optimizer.exchange.exchange import Exchange
from hf_detonation.plugin import fsdp_plugin

# No band straddles two shards of the matrices that are 128 high.
SIZES = {"num_hidden_layers": 1, "hidden_size": 128, "vocab_size": 128}


@contextmanager
def device_with(room):
    """The CPU stands in for a device with so much to spare. Gives a list of what happens from then on."""
    events = []

    def prepared(model, context, device, formats):
        assert bool(formats.device_limit) == (device.type == "cuda"), "a CPU would hold its weights twice"
        return PreparedModel(model, context, device, formats._replace(device_limit=room and math.inf))

    def told(kind, name, describe):
        def call(own, *args):
            result = original(own, *args)
            events.append(describe(own, result))
            return result

        original = getattr(kind, name)
        return patch.object(kind, name, call)

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Weights were changed while")
        for each in (
            patch.object(fsdp_plugin, "PreparedModel", prepared),
            patch.object(uploads, "spare_bytes", lambda device: room - uploads._held_bytes()),
            patch.object(torch.cpu, "max_memory_allocated", lambda device: 0, create=True),
            patch.object(buckets, "BUCKET_ENTRIES", 1 << 15),
            told(uploads.Upload, "take", lambda own, copy: "missed" if copy is None else "taken"),
            told(uploads.Upload, "start", lambda own, _: "no room" if own._copy is None else "started"),
            told(Exchange, "_apply", lambda own, _: "bucket"),
        ):
            stack.enter_context(each)
        yield events


def prepare(model, weight_bits=32, **settings):
    plugin = DetonationPlugin(memory="offload", weight_bits=weight_bits, timeout_seconds=60)
    accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=1e-2, **settings))
    return model, optimizer.optimizer


def held_bytes(model):
    return find_prepared(model)[0].blocks.uploads.held_bytes


def backward(model, number=0, count=1):
    model(**batch(count, 2 * number + rank())).loss.backward()


def step(model, optimizer, number=0):
    for part in range(2):
        backward(model, 2 * number + part)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def write_in_every_way(model, optimizer, room):
    """Gives the loss after each write, which has found a copy of the weight where there is room for one."""
    layer, losses = model.model.layers[0].self_attn.q_proj, []

    def scale(tensor):
        with torch.no_grad():
            tensor.mul_(-1.5)

    def through_alias(take):
        """It is older than the copy, and gone by the next pass."""
        with torch.no_grad():
            alias = take()
        step(model, optimizer)
        scale(alias)

    def amid_a_pass():
        with layer.register_forward_pre_hook(lambda own, args: scale(own.weight.data)):
            backward(model)

    def load():
        state = {name: -each for name, each in model.state_dict().items() if "q_proj" in name}
        model.load_state_dict(state, strict=False)

    def after_moving():
        model.to(layer.weight.device_mesh.device_type)
        backward(model)
        scale(layer.weight)

    writes = [
        lambda: scale(layer.weight),
        lambda: scale(layer.weight.data),
        lambda: scale(layer.weight[3:90, ::2]),
        lambda: scale(layer.weight.to_local()),
        lambda: scale(layer.weight._local_tensor.data),
        lambda: setattr(layer.weight, "data", -layer.weight.data),
        lambda: through_alias(lambda: layer.weight.data),
        lambda: through_alias(lambda: DTensor.to_local(layer.weight)),
        lambda: through_alias(lambda: layer.weight.to_local().detach().view(-1)),
        load,
        after_moving,
        amid_a_pass,
    ]
    for write in writes:
        backward(model)
        assert not room or UPLOADS[id(layer.weight)].is_ready(), writes.index(write)
        write()
        losses.append(model(**batch(1)).loss.item())
    return losses


def train(room, writes=False, model=SIZES, **settings):
    with device_with(room) as events:
        model, optimizer = prepare(language_model(**model), **settings)
        for number in range(4):
            events.clear()
            if settings.get("delay") and number != 2:
                optimizer.controls.begin_passes()
            step(model, optimizer, number)
        optimizer.controls.begin_passes()
        backward(model)
        latest, held = list(events), room and held_bytes(model)
        losses = write_in_every_way(model, optimizer, room) if writes else []
        step(model, optimizer)
        optimizer.finish()
        return weights(model) | {"losses": torch.tensor(losses)}, latest, held


def compare_with_and_without():
    cases = [
        {"writes": True},
        {"delay": 1},
        {"delay": 2, "weight_bits": 16},
        {"method": "muon_demo", "sync_every": 2},
        {"model": SIZES | {"tie_word_embeddings": True}, "method": "dense"},
    ]
    for case in cases:
        (without, *_), (found, events, held) = train(0, **case), train(1e9, **case)
        assert_identical([without, found])
        assert "taken" in events and "missed" not in events, case
        if "sync_every" not in case:
            last = len(events) - events[::-1].index("bucket") - 1
            amid = events[last - 1 :: -1]
            amid = amid[: amid.index("taken")]
            assert amid.count("started") >= 3, "uploads must begin before the kernel's last bucket"
    some, events, little = train(held, **case)
    assert_identical([without, some])
    assert 0 < little <= held / 2 and {"taken", "missed"} <= set(events)


@pytest.mark.parametrize("shard_size", [1, 2])
def test_copies_change_no_bit(shard_size):
    run(compare_with_and_without, per_node=shard_size)


def drift(room):
    """The repair comes after the uploads have begun."""
    with device_with(room) as events, patch.object(drifting, "STEPS_PER_CHECK", 1), pytest.warns(match="repaired"):
        model, optimizer = prepare(language_model(**SIZES))
        for number in range(4):
            if number == 2 and rank():
                local(model.model.embed_tokens.weight).mul_(2)
            events.clear()
            step(model, optimizer, number)
        assert not room or (events.count("started") and "missed" not in events)
        return weights(model)


def compare_repairs():
    assert_identical([drift(0), drift(1e9)])


def test_a_repair_of_drift_reaches_the_copies():
    run(compare_repairs, nodes=2)


def give_way():
    with device_with(1e9):
        model, optimizer = prepare(language_model(**SIZES))
        tokens, other = batch(1)["input_ids"], torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
        unknown = [
            lambda: model(**batch(2)),
            lambda: model(**torch.utils.data.default_collate(rows(1, length=40))),
            torch.no_grad()(lambda: model(**batch(1))),
            *[lambda: model.generate(tokens, max_new_tokens=1)] * 2,
            other.step,
            torch.cuda.empty_cache,
            lambda: prepare(language_model(**SIZES)),
            optimizer.finish,
        ]
        for work in unknown:
            step(model, optimizer), step(model, optimizer)
            assert held_bytes(model), unknown.index(work)
            work()
            assert not held_bytes(model), unknown.index(work)
        step(model, optimizer)
        with patch.object(uploads, "spare_bytes", lambda device: 0):  # as when another process fills the device
            backward(model)
        step(model, optimizer)
        assert not held_bytes(model)


def test_copies_give_way_to_work_whose_peak_is_not_known():
    run(give_way)


def train_and_resume(room, folder):
    with device_with(room) as events:
        model = language_model(**SIZES)
        model.model.embed_tokens.max_norm = 0.2
        args = arguments(
            output_dir=str(folder), max_steps=5, save_strategy="steps", save_steps=3, gradient_accumulation_steps=2
        )
        config = DetonationConfig(memory="offload")
        trainer = DetonationTrainer(model, args, train_dataset=rows(40), detonation=config)
        trainer.train()
        first = weights(model)
        assert not room or events.count("taken") > 2 * events.count("missed")
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
        return first, weights(model)


def compare_trainers(folder):
    assert_identical([*train_and_resume(0, folder / "without"), *train_and_resume(1e9, folder / "with")])


def test_a_trainer_takes_the_copies_and_resumes_past_them(tmp_path):
    run(compare_trainers, tmp_path)


def train_large_layers():
    """Their copies last long enough for a missing wait to show. Without attention, the passes repeat to the bit."""
    results = []
    for share in (0, uploads.SHARE_OF_SPARE):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8)))
        with patch.object(uploads, "SHARE_OF_SPARE", share):
            model, optimizer = prepare(model)
            for _ in range(5):
                for _ in range(2):
                    model(torch.randn(8, 4096, device="cuda")).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        assert bool(held_bytes(model)) == bool(share)
        results.append(weights(model))
    assert_identical(results)


@pytest.mark.gpu
@pytest.mark.parametrize("shard_size", [1, 2])
def test_copies_change_no_bit_on_cuda(shard_size):
    run(train_large_layers, per_node=shard_size, cuda=True)
