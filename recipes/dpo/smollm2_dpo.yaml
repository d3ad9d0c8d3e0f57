# Tunes a LoRA adapter on SmolLM2-135M-Instruct towards the chosen answers. Add --train_file or --dataset_name.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
lora_r: 16
beta: 0.1

output_dir: runs/smollm2_dpo
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
num_train_epochs: 1
learning_rate: 5.0e-4
warmup_steps: 2
logging_steps: 5
save_strategy: "no"
# TRL turns these on by default. On a GPU, leave them on.
bf16: false
gradient_checkpointing: false
