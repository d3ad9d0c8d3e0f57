"""Actions that read or write weights and gradients."""

import copy

import torch
from torch import nn

from .run import MOMENTS, WEIGHTS
from .script import action

WITH_GRADIENTS = ("on_pre_optimizer_step", "on_pre_optimizer_step", "on_substep_end", "on_optimizer_step")


def plain(like):
    """An ordinary tensor, the same on every process."""
    return torch.arange(like.numel()).sin().view(like.shape) / 5


def mask(like):
    return plain(like) > 0.1


def most(tensor):
    """A number of rows that ends inside a later shard."""
    return 2 * len(tensor) // 3 + 1


def ends(tensor):
    return torch.tensor(sorted({0, len(tensor) - 1}))


def _assign_data(t):
    t.data = t.data * 0.9


def _augment_row(t):
    t[-1] *= 0.5


# Each is affine, so replicas may apply it to their own gradients, and their mean is what one process would have.
AFFINE_WRITES = {
    "mul_": lambda t: t.mul_(0.9),
    "slice.zero_": lambda t: t[: most(t)].zero_(),
    "slice=": lambda t: t.__setitem__(slice(1, most(t)), 0.1),
    "row*=": _augment_row,
    "column=": lambda t: t.__setitem__((..., 0), 0.0),
    "stride.mul_": lambda t: t[::2].mul_(0.5),
    "data[slice]=": lambda t: t.data.__setitem__(slice(most(t)), plain(t)[: most(t)]),
    "data=": _assign_data,
    "detach.add_": lambda t: t.detach().add_(plain(t), alpha=0.1),
    "view.mul_": lambda t: t.view(-1)[3:-2].mul_(0.8),
    "transpose.zero_": lambda t: t.transpose(0, -1)[-1:].zero_(),
    "narrow.fill_": lambda t: t.narrow(0, len(t) // 2, 1).fill_(0.2),
    "chunk.neg_": lambda t: t.chunk(2)[-1].neg_(),
    "mask=": lambda t: t.__setitem__(mask(t), 0.0),
    "masked_fill_": lambda t: t.masked_fill_(mask(t), 0.0),
    "mul_(mask)": lambda t: t.mul_(~mask(t)),
    "indices=": lambda t: t.__setitem__(ends(t).tolist(), 0.1),
    "index_fill_": lambda t: t.index_fill_(0, ends(t), 0.0),
    "index_add_": lambda t: t.index_add_(0, ends(t), plain(t)[ends(t)], alpha=0.1),
    "index_copy_": lambda t: t.index_copy_(0, ends(t), plain(t)[ends(t)]),
    "copy_": lambda t: t.copy_(plain(t)),
    "copy_(flip)": lambda t: t.copy_(t.flip(0)),
    "row=mean": lambda t: t.__setitem__(-1, t.mean(0)),
    "lerp_": lambda t: t.lerp_(plain(t), 0.1),
    "out=": lambda t: torch.mul(t, 0.9, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 0.9),
    "init.constant_": lambda t: nn.init.constant_(t[:1], 0.1),
    "init.normal_": lambda t: nn.init.normal_(t, std=0.2, generator=torch.Generator().manual_seed(0)),
}
OTHER_WRITES = {
    "clamp_": lambda t: t.clamp_(-0.1, 0.1),
    "div_(norm)": lambda t: t.div_(1 + t.norm() / 10),
    "where": lambda t: t.copy_(torch.where(mask(t), t.tanh(), t)),
}
WRITES = AFFINE_WRITES | OTHER_WRITES
READS = {
    "norm.item": lambda t: t.norm().item(),
    "float(sum)": lambda t: float(t.abs().sum()),
    "max": lambda t: t.abs().max(),
    "mean_square": lambda t: t.square().mean(0),
    "var": lambda t: t.var(correction=0).item(),
    "entry": lambda t: t.flatten()[-1].item() + t.norm().item(),
    "slice": lambda t: t[: most(t)],
    "indices": lambda t: t[ends(t)],
    "mask": lambda t: t[~mask(t)],
    "tolist": lambda t: t.tolist(),
    "numpy": lambda t: t.detach().cpu().numpy(),
    "data.clone": lambda t: t.data.clone(),
    "deepcopy": lambda t: copy.deepcopy(t.detach()),
    "product": lambda t: t * plain(t),
    "matmul": lambda t: t.reshape(len(t), -1).T @ t.reshape(len(t), -1),
    "isfinite": lambda t: bool(t.isfinite().all()),
    "foreach": lambda t: torch._foreach_norm([t])[0].item(),
    "stack": lambda t: torch.stack([t.norm(), t.norm(1)]).norm().item(),
    "format": lambda t: float(f"{t.norm():.9f}"),
    "shape": lambda t: [*t.shape, t.numel()],
}


def _is_ordinary(tensor):
    return tensor.ndim and not tensor.is_complex()


@torch.no_grad()
def _write(tensor, how):
    if tensor is not None:
        WRITES[how if _is_ordinary(tensor) else "mul_"](tensor)


@torch.no_grad()
def _read(run, name, tensor, how, main_only):
    """`tensor` is called only by the processes that read."""
    if (not main_only or run.trainer.is_world_process_zero()) and (found := tensor()) is not None:
        run.note("main: " * main_only + name, READS[how if _is_ordinary(found) else "float(sum)"](found))


@action(how=WRITES, weight=WEIGHTS, moment=MOMENTS, frequency=5)
def write_weight(run, how, weight, moment):
    """Amid a pass it goes through `.data`, or autograd would refuse it on one process too."""
    if moment == "in_loss" and "bf16" in run.arguments:
        return  # what the backward pass then sees depends on which copies autocast happens to have made
    amid_pass = moment in ("before_forward", "inside_layer", "in_loss") and how != "data="
    run.at(moment, lambda: _write(run.weight(weight).data if amid_pass else run.weight(weight), how))


@action(
    one_replica=lambda how, **_: how in OTHER_WRITES, how=WRITES, weight=WEIGHTS, moment=WITH_GRADIENTS, frequency=4
)
def write_gradient(run, how, weight, moment):
    run.at(moment, lambda: _write(run.weight(weight).grad, how))


NEW_GRADIENTS = {
    "None": lambda weight: None,
    "scaled": lambda weight: weight.grad * 0.5,
    "zeros_like": lambda weight: torch.zeros_like(weight),
    "plain": lambda weight: plain(weight).to(weight.dtype),
    "decayed": lambda weight: weight.grad + 0.1 * weight.detach(),
}


@action(how=NEW_GRADIENTS, weight=WEIGHTS, frequency=2)
def assign_gradient(run, how, weight):
    def assign():
        if (found := run.weight(weight)).grad is not None:
            found.grad = NEW_GRADIENTS[how](found)

    run.at("on_pre_optimizer_step", assign)


@action(one_replica=lambda **_: True, by=("norm", "value"))
def clip_in_callback(run, by):
    def clip():
        real = [each for each in run.model.parameters() if each.grad is not None and not each.is_complex()]
        if real and by == "norm":
            run.note("the norm before clipping", nn.utils.clip_grad_norm_(real, 0.1).item())
        elif real:
            nn.utils.clip_grad_value_(real, 0.01)

    run.at("on_pre_optimizer_step", clip)


@action(how=READS, weight=WEIGHTS, moment=MOMENTS, main_only=(False, False, True), frequency=4)
def read_weight(run, how, weight, moment, main_only):
    run.at(moment, lambda: _read(run, "a weight", lambda: run.weight(weight), how, main_only))


@action(
    one_replica=lambda **_: True,
    how=READS,
    weight=WEIGHTS,
    moment=WITH_GRADIENTS,
    main_only=(False, False, True),
    frequency=2,
)
def read_gradient(run, how, weight, moment, main_only):
    run.at(moment, lambda: _read(run, "a gradient", lambda: run.weight(weight).grad, how, main_only))


@action(how=("read", "write", "load"), weight=WEIGHTS, moment=("on_step_end", "on_evaluate", "after_train"))
def state_dict(run, how, weight, moment):
    def use():
        tensor = run.model.state_dict()[run.name(weight)]
        if how == "read":
            _read(run, "the state dict", lambda: tensor, "tolist", main_only=False)
        elif how == "write":
            _write(tensor, "slice.zero_")
        else:
            run.model.load_state_dict({run.name(weight): plain(tensor).to(tensor.dtype)}, strict=False)

    run.at(moment, use)


@action(weight=WEIGHTS, start=("before_train", "on_train_begin"))
def moving_average(run, weight, start):
    """Keeps a running mean of a weight, and ends the training with it."""
    kept = []
    run.at(start, lambda: kept.append(run.weight(weight).detach().clone()))
    run.at("on_step_end", lambda: kept[0].mul_(0.5).add_(run.weight(weight).detach(), alpha=0.5))
    run.at("on_train_end", lambda: run.weight(weight).data.copy_(kept[0]))


@action(weight=WEIGHTS, start=("before_train", "on_train_begin"))
def kept_reference(run, weight, start):
    """A callback holds on to the parameter itself, and does not look it up again."""
    kept = []
    run.at(start, lambda: kept.append(run.weight(weight)))
    run.at("on_step_end", lambda: _write(kept[0], "mul_"))
    run.at("on_step_end", lambda: _read(run, "a kept weight", lambda: kept[0], "norm.item", main_only=False))


# As under DistributedDataParallel, such a hook sees the gradient of its process's rows. So these are linear.
HOOKS = {
    "scale": lambda gradient, step: gradient * 0.5,
    "entries": lambda gradient, step: gradient * ~mask(gradient),
    "column": lambda gradient, step: gradient.index_fill(-1, torch.tensor([0]), 0),
    "rows from step 2": lambda gradient, step: gradient.index_fill(0, ends(gradient), 0) if step >= 2 else None,
}


@action(how=HOOKS, weight=WEIGHTS, moment=("before_train", "on_train_begin"), frequency=2)
def gradient_hook(run, how, weight, moment):
    def register():
        if (found := run.weight(weight)).requires_grad:
            found.register_hook(lambda gradient: HOOKS[how if gradient.ndim else "scale"](gradient, run.step))

    run.at(moment, register)


@action(how=("slice.zero_", "mul_(mask)", "column="), weight=WEIGHTS, moment=("before_train", "on_train_begin"))
def hook_after_accumulation(run, how, weight, moment):
    def register():
        if (found := run.weight(weight)).requires_grad and _is_ordinary(found):
            found.register_post_accumulate_grad_hook(lambda own: _write(own.grad, how))

    run.at(moment, register)
