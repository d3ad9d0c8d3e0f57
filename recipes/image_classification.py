"""Train a model to classify images, on several machines.

accelerate launch --config_file recipes/accelerate/emulated_nodes.yaml recipes/image_classification.py \
    --config recipes/image_classification/finetune_vit_base.yaml --dataset_name my_folder_of_class_folders
"""

import random
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification, TrainingArguments, default_data_collator, set_seed

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.data import (
    ClassMetrics,
    Column,
    DataArguments,
    ImageModelArguments,
    MetricArguments,
    load_image_processor,
    load_model,
    load_rows,
    parse_arguments,
    run_recipe,
    train_and_report,
)


@dataclass
class ImageArguments(DataArguments):
    image_column: str = field(default="image", metadata={"help": "The column of images, or of their paths."})
    label_column: str = field(default="label", metadata={"help": "The column of classes: names or numbers."})
    random_flip: bool = field(default=False, metadata={"help": "Mirror half of the training images."})
    random_shift: int = field(default=0, metadata={"help": "Move each by up to this many pixels, before scaling."})


def augmented(image: Image.Image, data: ImageArguments) -> Image.Image:
    """Checkpoints hold the state of `random`, so a resumed run sees the same images."""
    if data.random_flip and random.random() < 0.5:
        image = ImageOps.mirror(image)
    left, top = (random.randint(-data.random_shift, data.random_shift) for _ in range(2))
    return image.crop((left, top, left + image.width, top + image.height))


def main() -> None:
    model_args, data, metric_args, detonation, args = parse_arguments(
        ImageModelArguments, ImageArguments, MetricArguments, DetonationConfig, TrainingArguments
    )
    if data.random_shift < 0:
        raise ValueError(f"random_shift={data.random_shift} is not allowed; choose a number of at least 0.")
    args.remove_unused_columns = False  # images become the model's inputs only when a batch is read
    processor = load_image_processor(model_args)
    metrics = ClassMetrics(metric_args)
    columns = {
        "image": Column(data.image_column, "--image_column", "image"),
        "label": Column(data.label_column, "--label_column", "label"),
    }
    train, held_out = load_rows(data, columns, seed=args.seed, timeout_seconds=args.ddp_timeout)

    set_seed(args.seed)
    names = train.features["label"].names
    model = load_model(AutoModelForImageClassification, model_args, labels=names, for_sharding=True)
    metrics.names = model.config.id2label
    numbers = [model.config.label2id[name] for name in names]
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"

    def encode(batch: dict[str, list[Any]], training: bool) -> dict[str, Any]:
        images = [(augmented(image, data) if training else image).convert(mode) for image in batch["image"]]
        return {**processor(images, return_tensors="pt"), "labels": [numbers[label] for label in batch["label"]]}

    if data.streaming:
        train = train.map(partial(encode, training=True), batched=True, batch_size=1, remove_columns=list(columns))
    else:
        train = train.with_transform(partial(encode, training=True))

    trainer = DetonationTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=held_out.with_transform(partial(encode, training=False)),
        data_collator=default_data_collator,
        processing_class=processor,
        compute_metrics=metrics,
        preprocess_logits_for_metrics=metrics.reduce,
        detonation=detonation,
    )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
