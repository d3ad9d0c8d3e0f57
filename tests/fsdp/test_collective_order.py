"""The processes of a replica run different parts of the model, and still get one process's results."""

import peft
import torch
import transformers
from accelerate import Accelerator
from families import VISION
from gradients import assert_one_process_gradient
from processes import assert_all_refuse, attempt, rank, run
from torch import nn
from training import arguments, assert_trained, batch, language_model, weights

from hf_detonation import DetonationPlugin, DetonationTrainer, FlexDeMo

IMAGE = 130


def llava():
    text = language_model(num_hidden_layers=3).config
    vision = transformers.CLIPVisionConfig(**VISION)
    return transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE, image_seq_length=4)
    )


def llava_with_lora(**choices):
    return peft.get_peft_model(llava(), peft.LoraConfig(r=2, init_lora_weights=False, **choices))


def llava_projector():
    model = llava().requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(True)
    return model


def llava_inputs(process):
    inputs = batch(1, process)
    if process == 1:
        inputs["input_ids"][:, :4] = IMAGE
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return inputs


def llava_loss(model, process):
    return model(**llava_inputs(process)).loss


def qwen():
    torch.manual_seed(0)
    text = {"vocab_size": 131, "hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 19, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def qwen_loss(model, process):
    inputs = llava_inputs(process)
    if "pixel_values" in inputs:
        inputs["pixel_values"] = inputs["pixel_values"].repeat(2, 1, 1, 1).view(16, 24)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    return model(**inputs, mm_token_type_ids=(inputs["input_ids"] == IMAGE).int()).loss


class Choosing(nn.Module):
    _no_split_modules = ("Linear",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.scale, self.shift = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(5))

    def forward(self, chosen):
        x = self.shift
        for number in chosen:
            x = self.layers[number](x).tanh()
        return self.scale * x.sum()


def loss_after_extra_passes(model, process):
    for _ in range(process):
        with torch.no_grad():
            model(**batch(1, 5))
    return sum(model.model(batch(1, process + n)["input_ids"])[0].square().mean() for n in range(2 - process))


def dropping_loss(model, process):
    torch.manual_seed(process + 2)
    return model(**batch(1, process), use_cache=False).loss


def with_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def compare_gradients():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=60))
    both = {"target_modules": ["q_proj", "v_proj"]}
    cases = {
        "LoRA in both towers": (llava_with_lora(**both), llava_loss),
        "accumulated": (llava_with_lora(**both), llava_loss, 2),
        "checkpointed": (with_checkpointing(llava_with_lora(**both), True), llava_loss),
        "frozen first layers": (llava_with_lora(target_modules=r".*(tower.*0|model\.layers\.2).*v_proj"), llava_loss),
        "projector alone": (llava_projector(), llava_loss),
        "Qwen2.5-VL": (qwen(), qwen_loss),
        "LayerDrop": (language_model("opt", num_hidden_layers=4, layerdrop=0.5, dropout=0.0), dropping_loss),
        "more passes": (language_model(), loss_after_extra_passes),
        "other blocks": (Choosing(), lambda model, process: model([[0, 1], [0, 2]][process])),
        "another order": (Choosing(), lambda model, process: model([[0, 1, 2], [2, 2, 1, 0]][process]), 2),
        "no block": (Choosing(), lambda model, process: model([[], [1, 3]][process])),
    }
    for name, (model, loss_of, *micro_batches) in cases.items():
        assert_one_process_gradient(accelerator, model.train(), loss_of, name, *micro_batches)


def test_whatever_each_process_runs_the_gradient_is_one_processs():
    run(compare_gradients, per_node=2)


def compare_in_mixed_precision():
    plugin = DetonationPlugin(
        timeout_seconds=60,
        reshard_after_forward=False,
        cpu_offload=True,
        mixed_precision_policy={"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32},
    )
    chosen = [[0, 1], [2], [2, 0]]
    assert_one_process_gradient(
        Accelerator(fsdp_plugin=plugin), Choosing(), lambda model, process: model(chosen[process]), "", 2, 0.03
    )


def test_three_processes_accumulate_different_blocks_in_bf16():
    run(compare_in_mixed_precision, per_node=3)


class SkippingTrainer(DetonationTrainer):
    """Runs the first layer alone for the odd rows."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        model.config.num_hidden_layers = 2 - int(inputs.pop("odd"))
        return super().compute_loss(model, inputs, *args, **kwargs)


def skipping_rows():
    return [{name: row[0] for name, row in batch(1, number).items()} | {"odd": number % 2} for number in range(4)]


def train_and_predict():
    model = language_model()
    args = arguments(
        max_steps=2, per_device_train_batch_size=1, per_device_eval_batch_size=1, remove_unused_columns=False
    )
    trainer = SkippingTrainer(model, args, train_dataset=skipping_rows())
    predicted = trainer.predict(skipping_rows()).predictions
    trainer.train()
    return predicted, weights(model)


def test_a_trainer_predicts_and_trains_through_different_blocks():
    predicted, everyone = zip(*run(train_and_predict, per_node=2), strict=True)
    assert_trained(weights(language_model()), everyone)
    model = language_model()
    for number, logits in enumerate(predicted[0]):
        model.config.num_hidden_layers = 2 - number % 2
        torch.testing.assert_close(torch.tensor(logits), model(**batch(1, number)).logits[0])


def do_what_cannot_be_shared():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=60))

    def freeze_on_one_rank(model):
        model.layers[1].bias.requires_grad_(rank() == 0)
        model([0, 1]).backward()

    def add_on_one_rank(model):
        if rank() == 0:
            model.layers.append(nn.Linear(5, 5))
        model([0])

    def evaluate_amid_local_steps(model):
        optimizer = accelerator.prepare(FlexDeMo(model, lr=0.1, method="diloco"))
        model([0]).backward()
        optimizer.step()
        try:
            if rank() == 0:
                with torch.no_grad():
                    model.eval()([0])
            accelerator.wait_for_everyone()
        finally:
            optimizer.finish()

    acts = freeze_on_one_rank, add_on_one_rank, evaluate_amid_local_steps
    return [attempt(act, accelerator.prepare(Choosing())) for act in acts]


def test_what_no_peer_can_join_in_stops_every_process():
    causes = "reduce the gradients of layers.1", "changes to the model's parameters", "evaluate and generate on every"
    for results, cause in zip(zip(*run(do_what_cannot_be_shared, per_node=2), strict=True), causes, strict=True):
        assert_all_refuse(results, cause, kind="RuntimeError")
