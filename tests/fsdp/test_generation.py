"""`generate` waits for the processes of its own replica, and for no others."""

import torch
import transformers
from accelerate import Accelerator
from families import build, with_lora
from processes import rank, run
from training import arguments, assert_trained, batch, language_model, rows, weights

from hf_detonation import DetonationPlugin, DetonationTrainer


def generate_with(prepare, process):
    models = [prepare(model.eval()) for model in (language_model(), build("t5")[0], with_lora(torch.float32))]
    if process >= 2:  # the second replica never generates
        return None
    options = {"input_ids": batch(1, process)["input_ids"], "max_new_tokens": 1 + 3 * process}
    tokens = [model.generate(**options) for model in models]
    tokens.append(models[0].generate(**options, num_beams=2))
    tokens.append(models[0].train().generate(**options, synced_gpus=torch.distributed.is_initialized()))
    tokens.append(models[2].get_base_model().generate(**options, synced_gpus=False))
    return [each.tolist() for each in tokens]


def generate_on_one_replica():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=60))
    tokens = generate_with(accelerator.prepare, rank())
    accelerator.wait_for_everyone()
    return tokens


def test_one_replica_generates_alone_to_unequal_lengths():
    everyone = run(generate_on_one_replica, nodes=2, per_node=2)
    assert everyone == [generate_with(lambda model: model, process) for process in range(4)]


class Sampling(transformers.TrainerCallback):
    @torch.inference_mode()
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.is_world_process_zero:
            self.tokens = model.generate(batch(1)["input_ids"], max_new_tokens=2)

    on_train_begin = on_step_end


def train_and_sample():
    model, sampling = language_model(), Sampling()
    DetonationTrainer(model, arguments(max_steps=2), train_dataset=rows(8), callbacks=[sampling]).train()
    return weights(model), getattr(sampling, "tokens", None)


def test_a_callback_generates_on_rank_0_alone():
    everyone, tokens = zip(*run(train_and_sample, per_node=2), strict=True)
    assert_trained(weights(model := language_model()), everyone)
    model.load_state_dict(everyone[0])
    assert torch.equal(tokens[0], model.generate(batch(1)["input_ids"], max_new_tokens=2))
