"""Actions that give the script a loss of its own."""

import torch
from torch.nn.functional import cross_entropy

from .run import WEIGHTS
from .script import action


def _main(outputs):
    return next(each for name, each in outputs.items() if name != "loss").float()


def _runs_without_labels(run):
    """These two losses take the labels away from the model, and T5's decoder needs them."""
    return run.has_token_labels and not run.model.config.is_encoder_decoder


@action()
def label_smoothing(run):
    if _runs_without_labels(run):
        run.arguments["label_smoothing_factor"] = 0.1


@action()
def loss_function(run):
    def loss(outputs, labels, num_items_in_batch):
        count = labels.ne(-100).sum() if num_items_in_batch is None else num_items_in_batch
        return cross_entropy(outputs.logits.flatten(0, 1).float(), labels.flatten(), reduction="sum") / count

    if _runs_without_labels(run):
        run.options["compute_loss_func"] = loss


@action(written_for_ddp=(False, True))
def term_over_count(run, written_for_ddp):
    """A sum over the labels, divided by `num_items_in_batch`."""

    def term(inputs, outputs, count):
        return 0.02 * (outputs.logits.float().logsumexp(-1).square() * inputs["labels"].ne(-100)).sum() / count

    if run.has_token_labels:
        run.terms.append(term)
        run.ddp_terms += [term] * written_for_ddp


PENALTIES = {
    "squares": lambda run, weight: run.weight(weight).abs().square().sum(),
    "norm": lambda run, weight: (run.weight(weight) + 1).norm(),
    "slice": lambda run, weight: run.weight(weight).flatten()[:9].abs().square().sum(),
    "all": lambda run, _: sum(each.abs().square().sum() for each in run.model.parameters()) / 10,
}


@action(how=PENALTIES, weight=WEIGHTS, frequency=2)
def weight_penalty(run, how, weight):
    run.terms.append(lambda *_: 0.05 * PENALTIES[how](run, weight))


@action(with_gradient=(False, True))
def second_forward(run, with_gradient):
    """As for a consistency loss, or for a teacher that is the model itself."""

    def term(inputs, outputs, count):
        with torch.set_grad_enabled(with_gradient):
            again = _main(run.trainer.model(**inputs))
        return 0.05 * _mean_over_rows((again.sin() - _main(outputs).cos()).square(), inputs)

    run.terms.append(term)


@action(create_graph=(False, True))
def second_backward(run, create_graph):
    """A penalty on the gradient of the outputs by a layer's activations."""
    seen = []
    run.inner.register_forward_hook(lambda layer, args, output: seen.append(output) if layer.training else None)
    run.model.register_forward_pre_hook(lambda *_: seen.clear())
    run.model.set_attn_implementation("eager")  # the fused attention has no second derivative

    def term(inputs, outputs, count):
        outputs = _main(run.trainer.model(**inputs))
        if not seen[0].requires_grad:  # frozen, or under reentrant checkpointing
            return 0
        total = _mean_over_rows(outputs.sin(), inputs) * len(outputs)
        run.counts_rows = False
        (gradient,) = torch.autograd.grad(total, seen[0], create_graph=create_graph, retain_graph=True)
        run.counts_rows = True
        return 0.1 * gradient.float().square().flatten(1).sum(1).mean()

    run.terms.append(term)


def _mean_over_rows(values, inputs):
    """Padding counts for nothing, so that a row's part does not depend on the others in its batch."""
    mask = inputs.get("attention_mask")
    return values.mean() if mask is None else (values.mean(-1) * mask).sum(1).mean() / 7
