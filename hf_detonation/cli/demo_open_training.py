"""What each process of the open demo runs: an ordinary script, but for the sleep that makes one node slow."""

import sys
import time
from typing import Any

from transformers import PrinterCallback, TrainingArguments, default_data_collator

from ..config import DetonationConfig
from ..trainer import DetonationTrainer
from .demo_training import Progress, english, small_llama


def train(steps: int, folder: str, seconds_per_row: float) -> None:
    def collate(rows: list[Any]) -> Any:
        time.sleep(seconds_per_row * len(rows) * model.training)
        return default_data_collator(rows)

    args = TrainingArguments(
        output_dir=folder,
        max_steps=steps,
        learning_rate=2e-3,
        warmup_steps=steps // 10,
        eval_strategy="steps",
        eval_steps=max(1, steps // 4),
        eval_on_start=True,
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to="none",
        disable_tqdm=True,
    )
    model, config = small_llama(), DetonationConfig(global_batch_size=16)
    trainer = DetonationTrainer(model, args, collate, *english(), callbacks=[Progress("Open run")], detonation=config)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
