# Tunes a LoRA adapter on SmolLM2-135M-Instruct. Add --train_file or --dataset_name.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 1024
lora_r: 16

output_dir: runs/smollm2_lora
per_device_train_batch_size: 2
per_device_eval_batch_size: 8
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_steps: 2
logging_steps: 5
save_strategy: "no"
