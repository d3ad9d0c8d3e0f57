"""FSDP's private state: the parameters that it gathers together, and the two collectives that it makes for them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ParamModuleInfo, unsafe_setattr_param

from ..distributed.parameters import FILLED_IN
from . import gradient_hooks
from .classes import set_class
from .dtensor_internals import count_holders, set_rows, share_memory, unseen_rows, unwatched
from .patching import changed, replace_method, wrap_method
from .torch_internals import outside_inference_mode

Places = Sequence[tuple[nn.Module, str]]


class Watcher(Protocol):
    """What a block tells of its parameters. `copy` is the gathered one, which the modules hold during a call."""

    def on_gathered(self, shard: Tensor, copy: Tensor) -> None: ...
    def on_hidden(self, shard: Tensor, freed: bool) -> None: ...
    def on_graph(self, shard: Tensor, gradient: Tensor) -> None: ...
    def begin_backward(self) -> None: ...


class Reducer(Protocol):
    """What averages a block's gradients into its shards, in FSDP's place."""

    def reduce(self, gradients: Sequence[tuple[Tensor, Tensor, torch.dtype]], factor: float) -> None: ...
    def finish(self) -> None: ...


class Kept(Protocol):
    """A copy of an offloaded shard that may stay on the device."""

    def fill(self) -> None:
        """Upload it, if it is missing and can be kept."""

    def is_ready(self) -> bool: ...
    def take(self) -> Tensor | None:
        """Give it if it is ready, for the current stream to read."""


class OffloadedParam(FSDPParam):
    """One that is gathered from its `kept` copy, while that is ready."""

    kept: Kept

    @property
    def flat(self) -> Tensor:
        """The shard with its padding."""
        return self._sharded_param_data

    @property
    def gathered_dtype(self) -> torch.dtype:
        return self.param_dtype or self.orig_dtype

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        return super().all_gather_inputs if (copy := self.kept.take()) is None else [copy]

    @property
    def _sharded_local_tensor(self) -> Tensor:
        return unseen_rows(self.sharded_param)  # FSDP only asks whether it is of a subclass

    def is_private(self) -> bool:
        """Whether only the sharded parameter and FSDP can reach the shard's memory."""
        return count_holders(self.sharded_param) == 1 and share_memory(self._sharded_local_tensor, self.flat)


class Root:
    """The outermost sharded module. We take its hooks over, so that a pass may also start at a module inside it."""

    def __init__(self, module: Any) -> None:
        self.state = module._get_fsdp_state()
        self.state._pre_forward_hook_handle.remove()
        self.state._post_forward_hook_handle.remove()
        self.state._lazy_init()  # or the first block to run would take itself for the root

    def begin(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self.state._pre_forward(module, args, kwargs)

    def end(self, module: nn.Module, output: Any) -> Any:
        return self.state._post_forward(module, (), output)

    def abandon(self) -> None:
        """After an exception in a pass. torch 2.16 would also drop what earlier passes have accumulated."""
        groups = [state._fsdp_param_group for state in self.state._state_ctx.all_states]
        params = [param for group in filter(None, groups) for param in group.fsdp_params]
        held = [each for param in params for each in (param.sharded_param, getattr(param, "_unsharded_param", None))]
        gradients = [(each, each.grad) for each in held if each is not None]
        if hasattr(self.state, "_reset_iter_state"):
            self.state._reset_iter_state()
        else:
            self.forget_forward_pass()
        for parameter, gradient in gradients:
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def forget_forward_pass(self) -> None:
        """For torch 2.11, which has no method for it."""
        context = self.state._state_ctx
        for state in context.all_states:
            state._training_state = TrainingState.IDLE
            if group := state._fsdp_param_group:
                group.device_handle.synchronize()  # a gather may still be writing to the buffers that are dropped here
                group._all_gather_result = group.comm_ctx.all_gather_state = None
                group.comm_ctx.post_forward_order.clear()
                group.finalize_backward()
                group._training_state = TrainingState.IDLE
                group._to_sharded()
        context.iter_forward_root, context.post_backward_final_callback_queued = None, False


def has_own_parameters(module: Any) -> bool:
    """Whether FSDP holds any for this module, besides those of the sharded modules inside it."""
    return isinstance(module, FSDPModule) and module._get_fsdp_state()._fsdp_param_group is not None


class Block:
    """The parameters of one sharded module. FSDP calls `before_gather` and `before_reduce` ahead of its collectives."""

    def __init__(
        self, module: Any, before_gather: Callable[[], object], before_reduce: Callable[[], object], watcher: Watcher
    ) -> None:
        self.state = module._get_fsdp_state()
        self.group = group = self.state._fsdp_param_group
        self.before_gather, self.before_reduce, self.watcher = before_gather, before_reduce, watcher
        self.showing_shards = False
        self.kept_for: list[Any] | None = None
        """While the gathered copies must not be freed: the hooks that wait for their gradients."""
        self.reduce_dtypes: dict[Any, torch.dtype | None] = {}
        """By the type of a gathered copy, that in which its gradient travels."""
        self.reducer: Reducer | None = None
        replace_method(group, "unshard", self.unshard)
        replace_method(group, "post_backward", self.post_backward)
        for param in group.fsdp_params:
            self.follow(param)

    def follow(self, param: Any) -> None:
        def show(original: Callable[[], None]) -> None:
            original()
            self.watcher.on_gathered(param.sharded_param, param._unsharded_param)

        def free(original: Callable[[], None]) -> None:
            self.watcher.on_hidden(param.sharded_param, freed=self.kept_for is None)
            if self.kept_for is None:
                original()

        def hand_out(tensor: nn.Parameter) -> None:
            """Unlike FSDP, leave in place what a script has put there, for good or for a `functional_call`."""
            info, own = param._module_info, (id(param.sharded_param), id(getattr(param, "_unsharded_param", param)))
            for module, name in zip(
                (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names), strict=True
            ):
                if id(module._parameters.get(name)) in own:
                    unsafe_setattr_param(module, name, tensor)

        replace_method(param, "_setattr_on_modules", hand_out)
        wrap_method(param, "to_unsharded", show)
        wrap_method(param, "free_unsharded_param", free)

    def reduce_with(self, reducer: Reducer) -> None:
        """In every backward pass: under `no_sync`, each process would keep a whole gradient."""

        def finalize(original: Callable[[], None]) -> None:
            reducer.finish()
            original()

        self.reducer = reducer
        wrap_method(self.group, "finalize_backward", finalize)

    def upload_on(self, stream: Any) -> None:
        """For offloaded weights that one process holds. FSDP would copy them only when the block before has run."""
        group, driver = self.group, self.group.device_handle

        def wait_for_unshard(original: Callable[[], None]) -> None:
            if not group._all_gather_result:
                return
            with ExitStack() as stack:
                with driver.stream(stream):
                    for param in filter(_needs_upload, group.fsdp_params):
                        near = param._sharded_param_data.to(group.device, non_blocking=True)
                        stack.enter_context(changed(param, "_sharded_param_data", near))
                driver.current_stream().wait_stream(stream)
                original()
                stream.wait_stream(driver.current_stream())  # the next block's weights may take this memory

        wrap_method(group, "wait_for_unshard", wait_for_unshard)

    def offloaded_params(self) -> list[OffloadedParam]:
        """The caller must give each its `kept`."""
        for param in self.group.fsdp_params:
            set_class(param, OffloadedParam)
        return self.group.fsdp_params

    def shards(self) -> list[nn.Parameter]:
        return [param.sharded_param for param in self.group.fsdp_params]

    def connect_hooks(self) -> None:
        """Between a forward and its backward pass."""
        for param in self.ever_gathered():
            gradient_hooks.call_for(param._unsharded_param, param.sharded_param)

    def show_shards(self) -> None:
        """Give the modules their real parameters back, and keep the gathered copies for the backward pass."""
        if self.group.is_unsharded:
            self.showing_shards = True
            for param in self.group.fsdp_params:
                param._setattr_on_modules(param.sharded_param)
                self.watcher.on_hidden(param.sharded_param, freed=False)

    def free(self) -> None:
        """Drop the gathered copies."""
        self.group._to_sharded()
        self.showing_shards = False

    def help_gather(self) -> None:
        """Take part in a peer's gather, and end as before."""
        group, showing = self.group, self.showing_shards
        was_whole = group.is_unsharded
        with changed(group, "_all_gather_result", None), group.use_training_state(TrainingState.IDLE):
            with changed(self, "kept_for", []):
                self.free()
            type(group).unshard(group)
            with outside_inference_mode():
                group.wait_for_unshard()
        if not was_whole:
            self.free()
        elif showing:
            self.show_shards()

    def help_reduce(self) -> None:
        """Take part in a peer's reduction with the gradient so far. The rest adds to the shards when it comes."""
        group = self.group
        with (
            changed(group, "reduce_grads", True),
            changed(group, "reshard_after_backward", False),
            group.use_training_state(group._training_state),
            torch.no_grad(),
        ):
            self.reduce()
        group.device_handle.synchronize()  # this process may be in no backward pass, whose end would wait

    def reduced(self) -> tuple[bool, ...]:
        """Which parameters a reduction would carry."""
        return tuple(map(_is_trained, self.ever_gathered()))

    def keep(self, places: Callable[[Tensor], Places]) -> None:
        """Tell FSDP which modules hold each parameter by now, and forget those that none holds."""
        for param in list(self.group.fsdp_params):
            if found := places(param.sharded_param):
                param._module_info = _module_info(found)
            else:
                param._post_load_hook_handle.remove()
                self.group.fsdp_params.remove(param)

    def add(self, whole: nn.Parameter, places: Places, move: Callable[[Tensor], Tensor]) -> None:
        """Shard one more parameter, and put the shard in its `places`."""
        group, policy = self.group, self.state._mp_policy
        meshes = group.mesh_info, group.post_forward_mesh_info
        param = FSDPParam(whole, _module_info(places), *meshes, group.device, None, policy, group.offload_policy)
        param.init_dtype_attrs(policy)
        _move_shard(param, move)
        group.fsdp_params.append(param)
        self.follow(param)

    def gather_as(self, dtype_of: Callable[[Tensor], torch.dtype]) -> None:
        """Choose each parameter's type, where FSDP has one for all. Gradients that wait add up in the shard's."""
        for param in self.group.fsdp_params:
            dtype = dtype_of(param.sharded_param)
            if dtype != (param.param_dtype or param.orig_dtype):
                param.param_dtype, param.all_gather_outputs = None if dtype == param.orig_dtype else dtype, []
                param.reduce_dtype = param.param_dtype and param.orig_dtype
                vars(param).pop("_unsharded_param", None)

    def keep_for_second_backward(self) -> None:
        """The graph of a gradient reads the gathered copies, and has none of FSDP's hooks to gather or reduce them."""

        def reduce_at_the_end(copy: Tensor) -> None:
            self.watcher.begin_backward()
            self.state._register_root_post_backward_final_callback()
            if self.group._training_state == TrainingState.POST_BACKWARD:
                self.group._training_state = TrainingState.IDLE

        copies = [param._unsharded_param for param in self.ever_gathered()]
        if self.kept_for is None:
            hooked = [copy for copy in copies if copy.requires_grad]
            self.kept_for = [copy.register_post_accumulate_grad_hook(reduce_at_the_end) for copy in hooked]
        for param, copy in zip(self.ever_gathered(), copies, strict=True):
            if copy.grad is not None and copy.grad.requires_grad:
                self.watcher.on_graph(param.sharded_param, copy.grad)

    def stop_keeping(self) -> None:
        if self.kept_for is not None:
            for handle in self.kept_for:
                handle.remove()
            self.kept_for = None
            for param in self.group.fsdp_params if self.group.is_sharded else ():
                param.free_unsharded_param()

    def ever_gathered(self) -> list[Any]:
        return [param for param in self.group.fsdp_params if hasattr(param, "_unsharded_param")]

    def unshard(self, async_op: bool = False) -> None:
        group = self.group
        if not group.fsdp_params:
            return
        if group.is_unsharded:
            for param in group.fsdp_params if self.showing_shards else ():
                param.to_unsharded()
        elif group._all_gather_result is None:
            if group._training_state == TrainingState.PRE_BACKWARD and not group.unshard_in_backward:
                return
            self.before_gather()
            for param in (each for each in group.fsdp_params if isinstance(each, OffloadedParam)):
                param.kept.fill()
            type(group).unshard(group, async_op)
            if torch.is_inference_mode_enabled():
                with outside_inference_mode():
                    group.wait_for_unshard()
        self.showing_shards = False

    def post_backward(self, *unused: Any) -> None:
        if torch.is_grad_enabled():  # which in a backward pass means `create_graph=True`
            self.keep_for_second_backward()
        if (self.group.reduce_grads or self.reducer) and any(self.reduced()):
            self.before_reduce()
        self.reduce()

    def reduce(self) -> None:
        """With zeros for parameters without a gradient, or a node's processes would send different sizes.

        torch has a switch for that, which fails under accumulation with a `reduce_dtype`.
        """
        group, by_type = self.group, defaultdict(list)
        with unwatched():
            for param in filter(_is_trained, self.ever_gathered()):
                whole, shard = param._unsharded_param, param.sharded_param
                if whole.grad is None and shard.grad is None:
                    FILLED_IN[shard] = True
                elif whole.grad is not None and shard.grad is not None:  # until then, it may hold our own zeros
                    FILLED_IN.pop(shard, None)
                if whole.grad is None:
                    whole.grad = torch.zeros_like(whole, dtype=whole.grad_dtype)
                elif whole.grad.is_sparse:
                    whole.grad = whole.grad.to_dense()
                by_type[whole.dtype].append(param)
        group._training_state = TrainingState.POST_BACKWARD
        if group.reshard_after_backward:
            group.reshard()
        if self.reducer:
            self.hand_over(self.reducer, [param for params in by_type.values() for param in params])
            return
        # FSDP takes one type at a time. The last reduction runs beside the next block, so that is the large one.
        for dtype in sorted(by_type, key=lambda dtype: -dtype.itemsize):
            group._orig_dtype, group._reduce_dtype = (
                by_type[dtype][0].orig_dtype,
                self.reduce_dtypes.get(dtype) or dtype,
            )
            with changed(group, "fsdp_params", by_type[dtype]):
                if hasattr(group, "_init_reduce_scatter_param_order"):  # torch 2.16 keeps places in that list
                    group._init_reduce_scatter_param_order()
                type(group).post_backward(group)

    def hand_over(self, reducer: Reducer, params: list[Any]) -> None:
        gradients, size = [], self.group.mesh_info.mesh.size()
        with unwatched():
            for param in params:
                whole = param._unsharded_param
                gradients.append((param.sharded_param, whole.grad, self.reduce_dtypes.get(whole.dtype) or whole.dtype))
                whole.grad = None
            if gradients:
                reducer.reduce(gradients, size / (self.group.gradient_divide_factor or size))
            for param in params:
                gradient_hooks.after_accumulation(param.sharded_param)


def move_shards(module: Any, move: Callable[[Tensor], Tensor]) -> None:
    """`move` gets each one's flat memory, and gives that which takes its place."""
    for param in module._get_fsdp_state()._fsdp_param_group.fsdp_params if has_own_parameters(module) else ():
        _move_shard(param, move)


def _move_shard(param: Any, move: Callable[[Tensor], Tensor]) -> None:
    with unwatched():
        padded = param._sharded_param_data = move(param._sharded_param_data)
        own = param.sharded_param._local_tensor
        set_rows(param.sharded_param, padded[: own.numel()].view(own.shape).detach())


def _needs_upload(param: Any) -> bool:
    return not (isinstance(param, OffloadedParam) and param.kept.is_ready())


def _is_trained(param: Any) -> bool:
    pending = param._unsharded_param.grad is not None or getattr(param, "unsharded_accumulated_grad", None) is not None
    return pending or param.sharded_param.requires_grad


def _module_info(places: Places) -> Any:
    first, *others = places
    return ParamModuleInfo(*first, [module for module, _ in others], [name for _, name in others])
