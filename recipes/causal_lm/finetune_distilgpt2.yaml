# Fine-tunes DistilGPT2. Add --train_file or --dataset_name.
model_name_or_path: distilbert/distilgpt2
block_size: 128

output_dir: runs/distilgpt2
per_device_train_batch_size: 2
per_device_eval_batch_size: 2
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_steps: 5
logging_steps: 10
save_strategy: "no"
