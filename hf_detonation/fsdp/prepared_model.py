"""A model after `prepare`. It catches up with what a script does to it later: new, removed and unfrozen parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .._upstream import fsdp_internals, model_internals, torch_internals
from .._upstream.patching import changed
from ..config.memory_choices import MemoryChoice
from ..distributed import agreement
from ..distributed.gradient_sums import hold_gradient
from ..distributed.parameters import are_sharded, is_packed, local, owners_of, reshard, stays_whole
from ..distributed.topology import Topology
from ..optimizer.model.uncopied import Uncopied, do_nothing, wrap_uncopied
from .collective_order import CollectiveOrder
from .formats import Formats
from .pass_writes import PassWrites
from .passes import Passes
from .precision import autocast, drop_casts, fit_norms, settle_policy
from .sharded_blocks import ShardedBlocks
from .sharding import from_first_process
from .whole.replaced import put_successors, replace
from .whole.rows import gather
from .whole.writes import Writes

_KEY = "_detonation"
# Accelerate calls the first on every model, and a script may call the others whatever its layout.
_FSDP_METHODS = ("set_requires_gradient_sync", "reshard", "unshard")


class PluginContext(NamedTuple):
    """What a model needs of the plugin that has prepared it last."""

    topology: Topology
    order: CollectiveOrder
    on_replaced: Callable[[], None]
    """Is called when shards may have replaced parameters."""


def find_prepared(model: nn.Module) -> list["PreparedModel"]:
    """What `model` is, is part of, or contains."""
    return list(dict.fromkeys(filter(None, (vars(module).get(_KEY) for module in model.modules()))))


class PreparedModel:
    """Every process must build this, for a model that `shard_model` has just been through."""

    def __init__(self, model: nn.Module, context: PluginContext, device: torch.device, formats: Formats) -> None:
        self.model, self.context, self._device, self.formats = model, context, device, formats
        self._computes_loss = False
        self._unequal: list[Tensor] = []
        """New tensors that are equal within this replica only."""
        self._noted: list[tuple[str, int]] = []
        """The name and the `id` of each parameter, when the model was last looked at."""
        self.blocks = (
            ShardedBlocks(model, context.order, context.topology.replica, formats, device)
            if isinstance(model, FSDPModule)
            else None
        )
        autocast(model, formats.policy.param_dtype, device)
        self._writes = PassWrites(self.blocks.order if self.blocks else None)
        if self.blocks:
            self._passes = Passes(self.blocks, self._writes, self._before_pass)
            for module in (module for module in model.modules() if isinstance(module, FSDPModule)):
                vars(module)["__deepcopy__"] = _refuse_copy
        else:
            drop_casts(model, formats.memory.is_narrow)
            model.register_forward_pre_hook(Uncopied(self._before_plain_pass), with_kwargs=True)
            model.register_forward_hook(Uncopied(self._after_plain_pass), always_call=True)
            if device.type != "cpu" and hasattr(type(model), "generate"):
                wrap_uncopied(model, "generate", partial(_call_on_device, model))
            vars(model).update(dict.fromkeys(_FSDP_METHODS, do_nothing) | {_KEY: self})
        self._note_parameters()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not prepared."""
        return do_nothing, ()

    def retire(self) -> None:
        """For a plain model, which can simply be prepared anew."""
        vars(self.model).pop(_KEY)
        self._writes.follow(())

    def prepare_again(self, model: nn.Module, context: PluginContext) -> None:
        """`model` may be a part, as after `merge_and_unload`, or a new wrapper. Every process must call this."""
        self.context = context
        if self.blocks:
            self.blocks.order.continue_as(context.order)
            self.blocks.free()
            if model not in set(self.model.modules()):
                self.model, self._noted = model, []
                autocast(model, self.formats.policy.param_dtype, self._device)
        self._catch_up(training=True)

    def hold_as(self, memory: MemoryChoice) -> None:
        """Change to a choice that has the weights in the same place. Every process of the node must call this."""
        self.formats = self.formats._replace(memory=memory)
        if self.blocks:
            self.blocks.hold_as(self.formats)
        else:
            drop_casts(self.model, memory.is_narrow)
            self._note_parameters()

    @property
    def casts(self) -> bool:
        """Whether its passes run in another type than its weights have."""
        return self.formats.policy.param_dtype is not None

    def take_in(self, widening: bool) -> None:
        """As the next training pass would, but with no change of types unless `widening`. A collective."""
        reshard(self.model)
        self._catch_up(widening)
        self._equalise_new()

    @contextmanager
    def computing_loss(self) -> Iterator[None]:
        """What a loss writes to the weights after a pass counts as that pass's write."""
        try:
            with changed(self, "_computes_loss", True), changed(Writes, "in_loss", True):
                yield
        finally:
            self._writes.end()

    def _before_pass(self, module: nn.Module) -> None:
        if torch_internals.in_func_derivative():
            raise RuntimeError(
                "torch.func cannot differentiate a sharded model, whose layers are gathered as they run. Use "
                "torch.autograd.grad or torch.autograd.functional, or choose shard_size=1."
            )
        self._catch_up(module.training and torch.is_grad_enabled())

    @torch.compiler.disable
    def _before_plain_pass(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if vars(model).get(_KEY) is self:
            self._writes.end()
            if model.training and torch.is_grad_enabled():
                self._catch_up(training=True)
            self._writes.begin()
        return None if self._device.type == "cpu" else _on_device(model, (args, kwargs))

    @torch.compiler.disable
    def _after_plain_pass(self, *unused: Any) -> None:
        if not self._computes_loss:
            self._writes.end()

    def _catch_up(self, training: bool) -> None:
        """Only `training` waits for other replicas, or changes a type: one may evaluate alone, or try an adapter."""
        present = [(name, id(parameter)) for name, parameter in self.model.named_parameters(remove_duplicate=False)]
        if present != self._noted and torch_internals.in_functional_call():
            return
        if present != self._noted or (training and any(parameter.requires_grad for parameter in self._to_convert)):
            self._take_in(training)
            self._note_parameters()
        if training:
            self._equalise_new()

    def _equalise_new(self) -> None:
        if self._unequal:
            tensors, self._unequal = self._unequal, []
            link = self.context.topology.link
            agreement.agree(link, {"the tensors added to the model": [list(tensor.shape) for tensor in tensors]})
            agreement.equalise(link, [local(tensor) for tensor in tensors], are_sharded(tensors))

    def _note_parameters(self) -> None:
        model, blocks = self.model, self.blocks
        named = list(model.named_parameters(remove_duplicate=False))
        self._noted = [(name, id(parameter)) for name, parameter in named]
        self._known = {id(parameter): parameter for _, parameter in named}  # which keeps their ids from being reused
        weights = [parameter for parameter in self._known.values() if not _is_quantised(parameter)]
        self._to_convert = [each for each in weights if each.dtype != self.formats.trained_dtype(each)]
        """These are frozen, and change their type when they are first trained."""
        for each in (each for each in weights if not isinstance(each, DTensor)):
            if each.dtype == self.formats.trained_dtype(each):
                hold_gradient(each, self.formats.memory.is_narrow and not stays_whole(each))
        fit_norms(model, self.formats.policy.param_dtype, self._device)
        self._buffer_names = {name for name, _ in model.named_buffers()}
        model_internals.generate_alone(model)
        self._writes.follow(model.named_parameters())
        if blocks is None:
            return
        blocks.scalars = [parameter for parameter in self._known.values() if stays_whole(parameter)]
        blocks.watch(model.named_parameters())
        blocks.set_precision(model, self.formats.policy)
        for name, module in _models_within(model):
            self._passes.allow_from(module, len(name.split(".")) if name else 0)
            vars(module)[_KEY] = self
            if not isinstance(module, FSDPModule):
                for method in _FSDP_METHODS:
                    own = getattr(blocks.root_module, method)
                    vars(module)[method] = Uncopied(own)

    def _take_in(self, training: bool) -> None:
        model, blocks, replica = self.model, self.blocks, self.context.topology.replica
        put_successors(model, is_sharded=True)
        named = {name: parameter for name, parameter in model.named_parameters() if not _is_quantised(parameter)}
        new = {name for name, parameter in named.items() if id(parameter) not in self._known}
        dtypes = {name: self.formats.trained_dtype(p) for name, p in named.items() if training and p.requires_grad}
        converted = {name for name, dtype in dtypes.items() if named[name].dtype != dtype}
        buffers = [buffer for name, buffer in model.named_buffers() if new and name not in self._buffer_names]
        if blocks:
            shapes = {name: (tuple(named[name].shape), named[name].dtype) for name in sorted(new | converted)}
            digest = agreement.text_checksum(f"{shapes} {list(named)} {[each.shape for each in buffers]}")
            blocks.order.require_all(f"take in changes to the model's parameters (checksum {digest})")
        if converted:
            self._settle_precision()
        owners = owners_of(model)
        homes = dict(self._homes(model, blocks.by_module.get(blocks.root_module))) if blocks else {}
        for name, old in named.items():
            if name not in new and name not in converted:
                continue
            if old.is_meta:
                raise ValueError(f"{name} is on the meta device. Load or initialise it on every process.")
            value = gather(old) if isinstance(old, DTensor) else old.detach()
            value = value.to(dtypes.get(name, value.dtype))
            if name in new:
                value = from_first_process(value, replica, value.dtype)
            places, current = owners[id(old)], old
            if blocks is None or stays_whole(old):
                old.data = value.to(self._device)
            elif (home := homes[places[0][0]]) is None:
                raise ValueError(f"{name} lies outside every sharded block. Add it before the model is prepared.")
            else:
                home.add(nn.Parameter(value.to(self._device), old.requires_grad), places, self.formats.placed)
                current = places[0][0].get_parameter(places[0][1])
                replace(old, current, by_sharding=False)
            if name in new or any(old is each for each in self._unequal):
                self._unequal.append(current)
        owners = owners_of(model)
        for block in blocks.by_module.values() if blocks else ():
            block.keep(lambda shard: owners.get(id(shard), ()))
        for buffer in buffers:
            buffer.data = from_first_process(buffer, replica, buffer.dtype).to(self._device)
        present = owners.keys() | map(id, model.buffers())
        self._unequal = [tensor for tensor in (*self._unequal, *buffers) if id(tensor) in present]
        self.context.on_replaced()

    def _settle_precision(self) -> None:
        """Weights that were frozen are about to change their type, and the others must be able to meet them."""
        policy = settle_policy(self.model, self.formats.policy, self._device, self.formats.weight_bits)
        if policy == self.formats.policy:
            return
        self.formats = self.formats._replace(policy=policy)
        autocast(self.model, policy.param_dtype, self._device)
        if not self.blocks and policy.param_dtype == torch.float32:
            for parameter in self._to_convert:
                parameter.data = parameter.data.float()

    def _homes(self, module: nn.Module, block: fsdp_internals.Block | None) -> Iterator[tuple[nn.Module, Any]]:
        """Each module with the innermost block around it."""
        assert self.blocks
        block = self.blocks.by_module.get(module, block)
        yield module, block
        for child in module.children():
            yield from self._homes(child, block)


def _refuse_copy(memo: Any) -> None:
    raise TypeError(
        "A sharded model cannot be copied. Copy it before it is prepared, trained or evaluated, and bring the copy up "
        "to date with load_state_dict(model.state_dict())."
    )


def _is_quantised(parameter: Tensor) -> bool:
    return not isinstance(parameter, DTensor) and is_packed(parameter)


def _models_within(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`model` itself, and the models in it that a script may call or keep on their own, such as an adapter's base."""
    blocks: tuple[str, ...] = ()
    for name, module in model.named_modules():
        root = _KEY in vars(module) or module is model
        if isinstance(module, FSDPModule) and not root:
            blocks += (f"{name}.",)
        elif root or (hasattr(type(module), "save_pretrained") and not name.startswith(blocks)):
            yield name, module


def _on_device(model: nn.Module, inputs: Any) -> Any:
    """As FSDP moves them, so that a script works in every layout."""
    device = next(model.parameters()).device
    if all(tensor.device == device for tensor in torch_internals.tensors_in(inputs)):
        return inputs
    return torch_internals.map_tensors(lambda tensor: tensor.to(device), inputs)


def _call_on_device(model: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _on_device(model, (args, kwargs))
    return method(*args, **kwargs)
