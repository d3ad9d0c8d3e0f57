"""A script reads and writes sharded weights and gradients as it does whole ones on one process."""

import copy
import gc
import io
import tempfile
import weakref
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from peft import AdaLoraConfig, get_peft_model
from processes import assert_all_refuse, rank, run
from resuming import OnEvents
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector, prune, vector_to_parameters
from training import arguments, language_model, rows, weights, whole
from transformers import Trainer

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer

pytestmark = pytest.mark.usefixtures("reused_workers")
SHAPE = (5, 4)  # which three processes hold as 2, 2 and 1 rows
OTHER = torch.linspace(-1, 1, 20).view(SHAPE)
ROWS = torch.tensor([4, 1])


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(t):
    with torch.inference_mode():
        return (t * 2).sum() + t[1:].T.max() + t.data.clone().norm()


READS = {
    "norms": lambda t: [
        t.norm().item(),
        float(t.detach().norm(1)),
        torch.norm(t, float("inf")).item(),
        f"{t.norm():.3f}",
    ],
    "norms of torch.linalg": lambda t: torch.linalg.norm(t) + torch.linalg.vector_norm(t, 3) + t.norm(0),
    "moments": lambda t: [t.sum().item(), t.mean().item(), t.std().item(), t.abs().max().item(), t.median().item()],
    "along an axis": lambda t: torch.cat([t.sum(0), t.norm(dim=1), t.max(0).values, t.argmax(1), t.cumsum(0)[-1]]),
    "truth": lambda t: [bool(t.isnan().any()), bool((t > 0).all()), torch.equal(t, OTHER), torch.allclose(t, t)],
    "truth of one shard": lambda t: bool((t == t[4, 1].item()).any()),
    "counts": lambda t: [int((t > 0).sum()), int(t.count_nonzero()), len(t.nonzero()), len(torch.where(t > 0)[0])],
    "entries": lambda t: [t[4, 1].item(), t[-1].tolist(), t.tolist(), [row[0].item() for row in t]],
    "numpy": lambda t: np.asarray(t.detach()) + t.detach().cpu().float().numpy() + t.data[1].numpy(),
    "selections": lambda t: torch.cat([t[ROWS].flatten(), t[t > 0], t.flatten().topk(3).values, t.view(-1)[3::4]]),
    "with others": lambda t: F.cosine_similarity(t, OTHER) + (t @ t.T)[0] + ((1 - t) ** 2 / 3 - OTHER).sum(1),
    "joined": lambda t: torch.cat([t, 2 * t]).sum(0) + torch.stack([t.norm(), t.sum()]).norm(),
    "new": lambda t: t.new_ones(2).sum() + torch.ones_like(t).sum() + OTHER.double().type_as(t).sum(),
    "saved": lambda t: saved_and_loaded([t.detach(), t.data[1:]])[1] + copy.deepcopy(t.detach())[1:],
    "inference mode": in_inference_mode,
    "constructors": lambda t: [
        each.sum().item()
        for each in (torch.tensor(t), torch.Tensor(t.data), t.new_tensor(t), torch.as_tensor(t, dtype=float))
    ],
    "torch.func": lambda t: torch.func.grad(lambda own: (own.T @ OTHER).square().sum())(t.detach()),
    "safetensors": lambda t: safetensors.torch.load(safetensors.torch.save({"t": t.detach().cpu()}))["t"],
}


def through_a_kept_view(t):
    view = t.data[1:4].T
    t.data.mul_(2)
    view[1] += view[0]


def swapped_and_back(t):
    before, t.data = t.data, OTHER.clone()
    t.data = before + t.data


def with_a_mask_of_its_own(t):
    mask = torch.zeros_like(t)
    mask[ROWS] = 1
    mask.view(-1)[2] = 3
    t.mul_(mask)


def drawn(t):
    torch.manual_seed(0)
    nn.init.kaiming_uniform_(t)
    t[:3].normal_()
    t.add_(torch.randn_like(t))


def through_a_file(model):
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_model(model, f"{folder}/model")
        model[0].weight.data.zero_()
        safetensors.torch.load_model(model, f"{folder}/model")


WRITES = {
    "slice": lambda t: t[:3].zero_(),
    "slice of data": lambda t: t.data.__setitem__(slice(3), OTHER[:3]),
    "entry": lambda t: t.data[4].__setitem__(1, 7),
    "columns": lambda t: t[:, 1:3].mul_(2),
    "by a mask": lambda t: t.__setitem__(t > 0, 0),
    "by rows": lambda t: t.__setitem__(ROWS, t[ROWS.flip(0)]),
    "indexed": lambda t: t.index_fill_(0, ROWS, 2).index_add_(0, ROWS, OTHER[:2]).masked_fill_(OTHER > 0.5, 1),
    "flat": lambda t: t.detach().view(-1)[3::4].fill_(1),
    "diagonal": lambda t: t.fill_diagonal_(3).T.narrow(1, 1, 3).neg_(),
    "arithmetic": lambda t: t.add_(OTHER, alpha=2).mul_(OTHER[0]).div_(t.norm()).clamp_(-0.2, 0.3).lerp_(OTHER, 0.5),
    "by its own norms": lambda t: t.div_(t.norm(dim=1, keepdim=True)).copy_(F.normalize(t, dim=0)),
    "out": lambda t: torch.mul(t, OTHER, out=t),
    "inplace": lambda t: F.relu(t, inplace=True),
    "lists": lambda t: (torch._foreach_add_([t], [OTHER]), torch._foreach_zero_([t[:1], t[3:4]])),
    "chunks": lambda t: [chunk.add_(number) for number, chunk in enumerate(t.chunk(3))],
    "inference mode": torch.inference_mode()(lambda t: t.data[2:].add_(1)),
    **{each.__name__: each for each in (through_a_kept_view, swapped_and_back, with_a_mask_of_its_own, drawn)},
}
ON_MODELS = {
    "assigned gradient": lambda model: setattr(model[0].weight, "grad", OTHER.clone()),
    "shared gradient": lambda model: setattr(model[0].weight, "grad", model[0].weight.detach() * 2),
    "clipping": lambda model: clip_grad_norm_(model.parameters(), 0.01).item(),
    "clipping one by one": lambda model: clip_grad_norm_(model.parameters(), 0.01, "inf", foreach=False).item(),
    "clipping values": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "file": through_a_file,
    "vector": lambda model: vector_to_parameters(parameters_to_vector(model.parameters()).flip(0), model.parameters()),
    "state": lambda model: model.state_dict()["0.weight"][1:].zero_().sum().item(),
    "loading": lambda model: bool(model.load_state_dict({key: 2 * each for key, each in model.state_dict().items()})),
    "scaled loss": lambda model: (
        (scaler := torch.amp.GradScaler("cpu")).scale(OTHER).numel()
        and scaler.unscale_(torch.optim.SGD(model.parameters()))
    ),
    "zeroing": lambda model: model.zero_grad(set_to_none=False),
    "moving": lambda model: model.to("cpu").float()[0].weight.norm().item(),
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.1).step(),
    "AdamW on lists": lambda model: torch.optim.AdamW(model.parameters(), 0.1, foreach=True).step(),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.1, fused=True).step(),
    "pruning": lambda model: bool(prune.remove(prune.l1_unstructured(model[0], "weight", 7), "weight")),
}


def two_layers():
    """The second has one row, so that some shards are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


@torch.no_grad()
def without_gradients(write, tensor):
    write(tensor)


def outcomes(sharded):
    """For each case: what it returns, the weights and the gradients, and what the model then computes."""
    accelerator = sharded and Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30))
    model, found = accelerator.prepare(two_layers()) if sharded else two_layers(), {}

    def attempt(name, action, pick, alone=False):
        model.load_state_dict(two_layers().state_dict())
        model.zero_grad()
        model(OTHER).square().mean().backward()
        try:
            result = action(pick()) if rank() == 0 or not alone else None
        except Exception as error:
            raise AssertionError(name) from error
        if sharded:
            (torch.distributed.barrier if len(found) % 4 == 1 else accelerator.wait_for_everyone)()
        held = [whole(each) for p in model.parameters() for each in (p, p.grad) if each is not None]
        found[name] = copy.deepcopy(result.detach() if torch.is_tensor(result) else result), held, model(OTHER).detach()

    for kind, pick in {"weight": lambda: model[0].weight, "gradient": lambda: model[0].weight.grad}.items():
        for name, read in READS.items():
            attempt(f"{kind}: reads {name}", read, pick)
            attempt(f"{kind}: alone reads {name}", read, pick, alone=True)
        for name, write in WRITES.items():
            attempt(f"{kind}: writes {name}", partial(without_gradients, write), pick)
    for name, action in ON_MODELS.items():
        attempt(name, action, lambda: model)
    return found


def assert_same(found, expected, name):
    if isinstance(expected, list | tuple):
        for own, other in zip(found, expected, strict=True):
            assert_same(own, other, name)
    elif isinstance(expected, str | None):
        assert found == expected, name
    else:  # sums in another order
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, msg=lambda text: f"{name}: {text}")


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_reads_and_writes_give_what_they_give_on_one_process():
    expected = outcomes(sharded=False)
    for process, found in enumerate(run(outcomes, True, per_node=3)):
        for name, outcome in expected.items():
            skipped = process > 0 and "alone" in name
            assert_same(found[name][skipped:], outcome[skipped:], name)


def kept_shards():
    model = Accelerator(fsdp_plugin=DetonationPlugin()).prepare(two_layers())
    weight = model[0].weight
    before = weight.detach().clone()
    average = torch.zeros_like(weight).lerp_(weight.detach(), 0.5) + before.square()
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 0
    with pytest.raises(RuntimeError, match="Compute a new tensor"):
        before.t_()
    with pytest.raises(RuntimeError, match=r"Use torch\.autograd\.grad"):
        torch.func.jacrev(model)(OTHER)
    model(OTHER)
    torch.manual_seed(rank())
    weight.grad = torch.zeros_like(weight)
    weight.grad.add_(torch.randint_like(weight, 2))
    assert set(weight.grad.flatten().tolist()) == {0, 1}  # the processes' draws are not averaged
    with pytest.raises(TypeError, match="Copy it before"):
        copy.deepcopy(model)
    return isinstance(before, DTensor) and isinstance(average, DTensor), weight.norm().full_tensor().item()


def test_what_is_computed_entry_by_entry_takes_the_memory_of_a_shard():
    for sharded, norm in run(kept_shards, per_node=2):
        assert sharded and norm == pytest.approx(two_layers()[0].weight.norm().item())


def is_freed():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin())
    model = accelerator.prepare(two_layers())
    model(OTHER).sum().backward()
    clip_grad_norm_(model.parameters(), 1.0)
    memory = weakref.ref(model[0].weight.to_local().untyped_storage())
    (model,) = accelerator.free_memory(model)
    gc.collect()
    return memory() is None


def test_a_model_that_is_dropped_with_its_gradients_is_freed():
    assert all(run(is_freed, per_node=2))


def write_alone():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30))
    model = accelerator.prepare(two_layers())
    if rank() == 0:
        model[0].weight.data[:2] = 0
    accelerator.wait_for_everyone()


def test_a_write_on_one_process_is_refused():
    results = run(write_alone, per_node=2, may_fail=True)
    assert_all_refuse(results, "write to 0.weight", "on every process", kind="RuntimeError")


def with_writing_layers():
    """Each of these writes to a weight amid the forward pass."""
    model = language_model(num_hidden_layers=1)
    layer, kept = model.model.layers[0], model.model.layers[0].mlp.down_proj

    def clamp(module, _):
        module.weight.data.clamp_(-0.02, 0.02)

    def assign(module, _):
        module.weight.data = module.weight.data * 0.9

    @torch.no_grad()
    def set_rows(module, _):
        module.weight[3:40] = 0.5
        kept.weight[:, :9] = kept.weight.mean()

    for module, hook in {
        layer.mlp.up_proj: clamp,
        layer.self_attn.o_proj: assign,
        layer.input_layernorm: set_rows,
    }.items():
        module.register_forward_pre_hook(hook)
    model.lm_head.register_forward_pre_hook(clamp)
    model.model.norm.register_forward_pre_hook(assign)
    return model


def with_adalora():
    config = AdaLoraConfig(init_r=6, target_r=2, tinit=1, tfinal=1, total_step=4, target_modules=["q_proj", "up_proj"])
    return get_peft_model(language_model(num_hidden_layers=1), config)


def train(sharded, build, bf16=False):
    model, read = build(), []
    table, head = model.get_input_embeddings().weight, model.lm_head.weight.data  # kept from before sharding
    some_rows = model.model.layers[0].mlp.gate_proj.weight.data[20:70:3, 1:] if table.requires_grad else None

    def before_step(state, **_):
        if table.requires_grad:
            table.grad[:58].zero_()
            some_rows.mul_(0.9)
        else:
            model.base_model.update_and_allocate(state.global_step)
        read.append([p.grad.norm().item() for p in model.parameters() if p.requires_grad])

    def on_main(state, **_):
        if state.is_world_process_zero:
            read.append([head.abs().mean().item()])

    on_main_at = dict.fromkeys(("log", "step_begin", "optimizer_step", "prediction_step", "evaluate"), on_main)
    events = OnEvents(pre_optimizer_step=before_step, **on_main_at)
    options = {"max_steps": 4, "logging_steps": 2, "learning_rate": 0.1, "use_cpu": True, "bf16": bf16}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "train_sampling_strategy": "sequential"}
    data = {"train_dataset": rows(16), "eval_dataset": rows(4), "callbacks": [events]}
    if sharded:
        config = DetonationConfig(method="dense", update="sgd")
        trainer = DetonationTrainer(model, arguments(**options), detonation=config, **data)
    else:
        trainer = Trainer(model, arguments(**options, per_device_train_batch_size=4, optim="sgd"), **data)
    for call in (trainer.train, trainer.save_model):
        on_main(trainer.state)
        call()
    trained = weights(model)
    trainer.evaluate()
    return trained, read


@pytest.mark.parametrize(
    ("build", "bf16"), [(with_writing_layers, False), (with_writing_layers, True), (with_adalora, False)]
)
def test_callbacks_and_layers_read_and_write_under_the_trainer(build, bf16):
    ((expected, read),) = run(train, False, build, bf16)
    found = run(train, True, build, bf16, per_node=2, timeout=40)
    tolerance = {"rtol": 0.02, "atol": 3e-4} if bf16 else {"rtol": 1e-4, "atol": 1e-6}  # bf16 has 8 bits
    for trained, _ in found:
        torch.testing.assert_close(trained, expected, **tolerance)
    torch.testing.assert_close(found[0][1], read, **tolerance)
