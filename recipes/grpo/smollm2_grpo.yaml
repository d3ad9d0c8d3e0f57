# Tunes a LoRA adapter on SmolLM2-135M-Instruct to give short, right answers. Add --train_file or --dataset_name.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
lora_r: 16
num_generations: 4
num_generations_eval: 1
max_completion_length: 8

output_dir: runs/smollm2_grpo
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
max_steps: 16
learning_rate: 1.0e-3
warmup_steps: 2
logging_steps: 4
save_strategy: "no"
# TRL turns these on by default. On a GPU, leave them on.
bf16: false
gradient_checkpointing: false
