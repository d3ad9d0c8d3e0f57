"""Rehearses steps of Llama-3-8B as one of 4 x 8 GPUs, with no GPU, and counts what the device is asked to do."""

import argparse
import gc
import math
import multiprocessing
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import fake_cluster
import numpy as np
import torch
from fake_gpu import FakeGpu
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from hf_detonation import FlexDeMo
from hf_detonation._upstream import dtensor_internals
from hf_detonation.cli.planning.gpus import GPUS
from hf_detonation.cli.planning.memory import kept_bytes, uploaded_bytes
from hf_detonation.cli.planning.shapes import describe_model
from hf_detonation.compression import kernels, stages
from hf_detonation.compression.kernels.gpu import TritonKernel
from hf_detonation.compression.kernels.portable import TorchKernel
from hf_detonation.config.memory_choices import MEMORY_CHOICES, WEIGHT_BITS
from hf_detonation.distributed import agreement, gradient_sums
from hf_detonation.distributed.parameters import local
from hf_detonation.distributed.run import current_run
from hf_detonation.fitting.activations import measured
from hf_detonation.fitting.choosing import USABLE, Fit
from hf_detonation.fitting.needs import Job, Need, Passes, peak_of
from hf_detonation.fitting.payloads import Layout
from hf_detonation.fitting.state_sizes import sizes_under
from hf_detonation.fsdp import prepared_model, sharding, uploads
from hf_detonation.fsdp.prepared_model import PreparedModel
from hf_detonation.fsdp.reducing import Reducer
from hf_detonation.fsdp.wrap_policy import checkpoint_activations
from hf_detonation.optimizer import metrics
from hf_detonation.optimizer.exchange.notes import Notes
from hf_detonation.optimizer.idle_weights import marks
from hf_detonation.optimizer.idle_weights.masks import Verdict
from hf_detonation.optimizer.updates import muon
from hf_detonation.plugin.launch import lay_out
from hf_detonation.plugin.sharded_models import ShardedModels

LLAMA_3_8B = Path(__file__).parents[1] / "recipes/causal_lm/llama3_8b.json"
# Rounds are cut short, which changes the work of no step. Each step of streaming DiLoCo then sends a fragment.
METHODS = {
    "default": {},
    "delay=1": {"delay": 1},
    "muon_demo": {"method": "muon_demo", "sync_every": 2},
    "dense": {"method": "dense"},
    "diloco": {"method": "diloco", "sync_every": 2},
    "streaming_diloco": {"method": "streaming_diloco", "sync_every": 4, "fragments": 4, "delay": 1},
    "sparseloco": {"method": "sparseloco", "sync_every": 2},
    "random": {"method": "demo", "replicator": "random"},
}
# The card, how many a node has, `memory`, `weight_bits` and `delay`.
CARDS = (
    ("A100", 1, "bf16", 32, 0),
    ("A100", 1, "host_momentum", 32, 0),
    ("A100", 1, "host_momentum", 32, 1),
    ("A100", 1, "bf16", 16, 0),
    ("RTX 3090", 4, "bf16", 32, 0),
    ("RTX 3090", 4, "host_momentum", 32, 0),
    ("RTX 3090", 4, "host_momentum", 32, 1),
    ("RTX 3090", 4, "bf16", 16, 0),
    ("RTX 3090", 4, "bf16", 16, 1),
    *(("RTX 4090", cards, "offload", bits, 0) for cards in (2, 1) for bits in (32, 16)),
)
CARD_TOKENS, PARAMETERS, HOST_BYTES = 2048, 8_030_261_248, {32: 96e9, 16: 64e9}
KINDS = ("weights", "gradients", "optimizer state", "gathered layers", "unreduced gradients", "activations", "scratch")
KINDS += ("kept weights",)


class Cost(NamedTuple):
    counts: Counter
    peak: Counter
    """Bytes by kind, on the GPU."""
    host_peak: Counter
    """Those of this process on the host."""


class Rehearsal:
    """One for a process. The model computes in bf16 and reduces in fp32, and is sharded as the plugin does it."""

    def __init__(
        self,
        nodes=4,
        per_node=8,
        tokens=4096,
        checkpointing=True,
        back_end="triton",
        dtype="bfloat16",
        memory="fp32",
        weight_bits=32,
        config=LLAMA_3_8B,
        room=0,
    ):
        """An offloaded model keeps copies of its weights within the GPU's `room`, in bytes."""
        self.gpu = gpu = FakeGpu()
        self._formats = {"memory": memory, "weight_bits": weight_bits}
        fake_cluster.join(nodes, per_node, gpu)
        _take_the_path_of_cuda(gpu, back_end)
        with gpu, _without_checksums():
            topology, mesh = lay_out(current_run().connect_world(60), None, gpu.device, 60)
            with torch.device("meta"):
                self.model = model = LlamaForCausalLM(LlamaConfig.from_pretrained(config, use_cache=False))
            for parameter in model.parameters():
                parameter.data = parameter.data.to(getattr(torch, dtype))
            precision, layers = MixedPrecisionPolicy(torch.bfloat16, torch.float32), list(model.model.layers)
            options = {"precision": precision, "offload": OffloadPolicy(), "reshard_after_forward": True}
            options |= {"memory": MEMORY_CHOICES[memory], "weight_bits": weight_bits}
            # There are no weights to load, and so none to check.
            with patch.object(sharding, "_check"), patch.object(sharding, "from_first_process", self._unloaded):
                formats = sharding.shard_model(model, layers, topology, mesh, gpu.device, **options)
            self._models = ShardedModels(topology, mesh)
            PreparedModel(model, self._models.context, gpu.device, formats._replace(device_limit=room))
            for layer in layers if checkpointing else ():
                checkpoint_activations(layer)
            self._tokens = torch.empty((1, tokens), dtype=torch.int64, device=gpu.device)

    def optimizer_steps(self, settings):
        """A new optimizer, and the cost of each kind of step once its state is complete. The model does not run."""
        gc.collect()
        with self.gpu, _without_checksums():
            optimizer = FlexDeMo(self.model, lr=1e-4, weight_decay=0.1, **settings, **self._formats)
            dtype = torch.bfloat16 if optimizer.controls.memory.is_narrow else torch.float32
            for parameter in self.model.parameters():
                parameter.grad_dtype = None
                parameter.grad = _empty_like(parameter, dtype)
            # The exchanges that start before the first has arrived still carry the notes on columns.
            first = settings.get("sync_every", 1 + settings.get("delay", 0)) + settings.get("delay", 0)
            steps = []
            for _ in range(first + settings.get("sync_every", 1) // settings.get("fragments", 1)):
                optimizer.controls.begin_passes()
                steps.append(self._step(optimizer))
            optimizer.zero_grad()
        return optimizer, steps[first:]

    def whole_step(self, optimizer, micro_batches=1, reducing_each=True):
        """The costs of the passes, of clipping and of the optimizer."""
        with self.gpu:
            with self._measuring(optimizer, "activations") as passes:
                for left in reversed(range(micro_batches)):
                    optimizer.controls.begin_passes()
                    self.model.set_requires_gradient_sync(reducing_each or not left)
                    self.model(input_ids=self._tokens, labels=self._tokens).loss.backward()
            with self._measuring(optimizer, "scratch") as clipping:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            step = self._step(optimizer)
            optimizer.zero_grad()
        return passes, clipping, step

    def _unloaded(self, tensor, replica, dtype):
        return torch.empty_like(tensor, dtype=dtype, device=self.gpu.device)

    def _step(self, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.99
        with self._measuring(optimizer, "scratch") as cost:
            optimizer.step()
        return cost

    @contextmanager
    def _measuring(self, optimizer, kind):
        gpu, cost = self.gpu, Cost(Counter(), Counter(), Counter())
        gpu.kind = kind
        gpu.counts.clear()
        gpu.memory.restart()
        gpu.host_memory.restart()
        yield cost
        cost.counts.update(gpu.counts)
        parameters, states = list(self.model.parameters()), optimizer.state.values()
        state = [each for own in states for each in own.values() if torch.is_tensor(each)]
        for memory, peak in ((gpu.memory, cost.peak), (gpu.host_memory, cost.host_peak)):
            memory.label(parameters, "weights")
            memory.label([each.grad for each in parameters], "gradients")
            memory.label(state, "optimizer state")
            peak.update(memory.peak())


def costs_of_step(delay=0, micro_batches=2, **options):
    """Those of `whole_step`, for a process of two nodes. Once a process."""
    rehearsal = Rehearsal(**{"nodes": 2} | options)
    optimizer, _ = rehearsal.optimizer_steps({"delay": delay})
    # The sums of a long accumulation come at once.
    with patch.object(gradient_sums, "NEAREST", 1):
        if options.get("room") and MEMORY_CHOICES[options["memory"]].offloads:  # the room for copies is measured
            rehearsal.whole_step(optimizer, 2)
        return rehearsal.whole_step(optimizer, micro_batches)


def peaks(**options):
    """The most that it holds in a step, by kind: on its GPU and on the host."""
    return _peaks_of(costs_of_step(**options))


def _in_a_new_process(function, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, **options).result()


peaks_in_a_new_process = partial(_in_a_new_process, peaks)


def _peaks_of(costs):
    return [max((cost[side] for cost in costs), key=Counter.total) for side in (1, 2)]


def _empty_like(parameter, dtype):
    own = torch.empty_like(local(parameter), dtype=dtype)
    return dtensor_internals.with_rows(parameter, own) if isinstance(parameter, DTensor) else own


def _take_the_path_of_cuda(gpu, back_end):
    """Where the code goes by the name of the device, or by values."""

    class Counted(TritonKernel):
        def _run(self, *args, **options):
            gpu.counts["launches"] += 1

    kernels._FUSED[gpu.device.type] = (Counted if back_end == "triton" else TorchKernel, back_end, "")

    class Idle(TorchKernel):
        """The host's weights have no values."""

        all_finite = encode_blocks = apply_blocks = encode_spans = apply_spans = descend = lambda *args: True

    kernels._FUSED["cpu"] = (Idle, "CPU", "")
    sharding.use_own_cores = lambda replica: None
    uploads.spare_bytes = lambda device: math.inf  # no other process takes any
    prepared_model.is_packed = lambda parameter: False  # a fake one has a class of its own
    marks._count_by_rows = partial(torch.linalg.vector_norm, ord=0, dim=1, dtype=torch.float32)
    reduce = Reducer.reduce

    def label_and_reduce(reducer, gradients, factor):
        gpu.memory.label([whole for _, whole, _ in gradients], "unreduced gradients")
        with patch.object(gpu, "kind", "scratch"):
            reduce(reducer, gradients, factor)

    Reducer.reduce = label_and_reduce
    kernels.self_check = lambda kernel: None
    # Fake tokens cannot show that they are one text with no padding, which needs no mask.
    modeling_llama.create_causal_mask = lambda *args, **options: None
    # A fake tensor must keep its class. These are FSDP's gathered copies and norms, which the model uses plainly.
    set_class = dtensor_internals.set_class
    dtensor_internals.set_class = lambda tensor, kind: isinstance(tensor, DTensor) and set_class(tensor, kind)
    muon.fastest_dtype = lambda *args: torch.bfloat16
    stages.Merger.merge = _notes_alone
    read, measuring = Notes.read, metrics.Meter.measuring
    Notes.read = lambda *args: _without_masks(read(*args))
    metrics.Meter.measuring = lambda *args, **options: torch.gpu.synchronize() or measuring(*args, **options)


def _notes_alone(merger, ranges, owner, parts, remember):
    """A fake device's records hold nothing that the host could merge."""
    result = np.zeros(ranges.result_sizes[owner], np.uint8)
    ranges.notes_in(result, owner)[:] = ranges.notes_in(parts[0], owner)
    return result


def _without_masks(news):
    """The node's other processes are fake, and cannot tell their shares of the notes on columns."""
    verdict = Verdict().to_bits()
    for bits in news.columns.values():
        bits[: -len(verdict)], bits[-len(verdict) :] = True, verdict
    return news


def _without_checksums():
    """At the start, they would take every weight through the host."""
    return patch.object(agreement, "checksum", lambda tensor: 0)


def _row(name, cost):
    counts = cost.counts
    cells = [f"{counts[each]:,}" for each in ("launches", "copies", "waits")]
    cells += [f"{counts['gpus calls']} ({counts['gpus bytes'] / 1e6:,.0f})", counts["hosts calls"]]
    cells += [f"{counts['link calls']} ({counts['link bytes'] / 1e6:,.0f})", f"{cost.peak.total() / 1e9:.2f}"]
    return [name, *cells]


def print_table(header, rows):
    print(*(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")


def _job(weight_bits, per_node, delay=0, micro_batches=2):
    model = describe_model(str(LLAMA_3_8B), 0, False)
    settings = model.settings_for({"weight_bits": weight_bits, "delay": delay})
    sizes = sizes_under(model, settings, Layout(2, per_node, True))
    return measured(Job(model, sizes, per_node, Passes(CARD_TOKENS, per_step=micro_batches)), None, (True,))


def _fit(job, memory):
    return Fit(MEMORY_CHOICES[memory], True, peak_of(job, MEMORY_CHOICES[memory], True), True)


def _planned(memory, weight_bits, per_node, delay, room):
    fit = _fit(job := _job(weight_bits, per_node, delay), memory)
    return fit.need.plus(Need(kept_bytes(job, fit, room)))


def _room_of(card):
    return USABLE * GPUS[card].gigabytes * 2**30


def _print_uploads(micro_batches):
    """What one process of an offloading node uploads in a step, without room for copies and with its card's."""
    rows = []
    for card, per_node, memory, weight_bits, _ in (each for each in CARDS if MEMORY_CHOICES[each[2]].offloads):
        options = {"memory": memory, "weight_bits": weight_bits, "per_node": per_node, "micro_batches": micro_batches}
        both = [
            _in_a_new_process(costs_of_step, tokens=CARD_TOKENS, room=room, **options) for room in (0, _room_of(card))
        ]
        without, sent = (sum(cost.counts["uploaded"] for cost in costs) for costs in both)
        fit = _fit(job := _job(weight_bits, per_node, 0, micro_batches), memory)
        planned = uploaded_bytes(job, fit, _room_of(card))
        early, kept = both[1][-1].counts["uploaded"], _peaks_of(both[1])[0]["kept weights"]
        cells = [f"{without / 1e9:.1f}", f"{sent / 1e9:.1f} ({planned / 1e9:.1f})", f"{early / 1e9:.1f}"]
        rows.append([f"{per_node} x {card}", weight_bits, f"{kept / 1e9:.1f}", *cells, f"{early / sent:.0%}"])
    header = ["Node", "`weight_bits`", "GB of copies", "GB uploaded without them", "With them (`plan`)"]
    print_table([*header, "Of that, amid the CPU's step", "Its share"], rows)


def _print_cards():
    """A node must fit, `delay=1` may take a byte per parameter, and `plan` must be within 10%."""
    rows, without_delay = [], {}
    for card, per_node, memory, weight_bits, delay in CARDS:
        options = {"memory": memory, "weight_bits": weight_bits, "per_node": per_node, "delay": delay}
        room, offloads = _room_of(card), MEMORY_CHOICES[memory].offloads
        on_gpu, on_host = (each.total() for each in peaks_in_a_new_process(tokens=CARD_TOKENS, room=room, **options))
        planned = _planned(room=room, **options)
        host_room = HOST_BYTES[weight_bits]
        more = (on_gpu - without_delay.setdefault((per_node, memory, weight_bits), on_gpu)) * per_node / PARAMETERS
        targets = {
            "room": on_gpu <= room and per_node * on_host <= host_room,
            "`delay`": round(more, 2) <= 1,
            "`plan`": max(abs(planned.device / on_gpu - 1), offloads * abs(planned.host / on_host - 1)) <= 0.1,
        }
        cells = [f"{on_gpu / 1e9:.1f} ({planned.device / 1e9:.1f})", f"{room / 1e9:.1f}"]
        cells += [f"{per_node * on_host / 1e9:.1f} ({per_node * planned.host / 1e9:.1f})", f"{host_room / 1e9:.0f}"]
        names = [f"{per_node} x {card}", f"`{memory}`", weight_bits, f"1: +{more:.2f} bytes" if delay else 0]
        rows.append([*names, *cells, ", ".join(name for name, is_met in targets.items() if not is_met) or "none"])
    header = ["Node", "`memory`", "`weight_bits`", "`delay`", "GB on a GPU (`plan`)", "90% of it"]
    print_table([*header, "GB on the host (`plan`)", "Allowed", "Targets missed"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--per_node", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096, help="in a micro-batch, which is one row")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--back_end", choices=["triton", "torch"], default="triton")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="that it is loaded in")
    parser.add_argument("--memory", choices=MEMORY_CHOICES, default="fp32")
    parser.add_argument("--weight_bits", type=int, choices=WEIGHT_BITS, default=32)
    parser.add_argument("--micro_batches", type=int, default=2, help="in a step with accumulation")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--cards", action="store_true", help="print the peaks on small nodes, and take no other option")
    parser.add_argument("--uploads", action="store_true", help="print those of offload, and take only --micro_batches")
    options = vars(parser.parse_args())
    warnings.filterwarnings("ignore", "FlexDeMo.finish")
    if options.pop("cards"):
        _print_cards()
        return
    if options.pop("uploads"):
        _print_uploads(options["micro_batches"])
        return
    methods, parts = options.pop("methods"), options.pop("micro_batches")
    rehearsal, costs = Rehearsal(**options), {}
    for name in methods:
        optimizer, steps = rehearsal.optimizer_steps(METHODS[name])
        if name == methods[0]:
            rehearsal.whole_step(optimizer)  # FSDP sets itself up
            costs["Forward and backward"], costs["Clipping"], _ = rehearsal.whole_step(optimizer)
            costs[f"{parts} micro-batches"] = rehearsal.whole_step(optimizer, parts)[0]
            costs["The same under `no_sync`"] = rehearsal.whole_step(optimizer, parts, reducing_each=False)[0]
        costs |= {f"`{name}`, a local step": step for step in steps[:-1]} | {f"`{name}`": steps[-1]}
        del optimizer
    header = ["", "Launches", "Copies", "Waits", "Among GPUs (MB)", "Among hosts", "On the link (MB)", "Peak, GB"]
    print_table(header, [_row(name, cost) for name, cost in costs.items()])
    sizes = {name: [*(cost.peak[kind] for kind in KINDS), cost.host_peak.total()] for name, cost in costs.items()}
    rows = [[name, *(f"{size / 1e9:.2f}" for size in own)] for name, own in sizes.items()]
    print_table(["GB at the peak", *(kind.capitalize() for kind in KINDS), "On the host"], rows)


if __name__ == "__main__":
    main()
