# Pretrains an OLMo2 of 7M parameters with GPT-2's tokenizer. Add --train_file or --dataset_name.
config_name: recipes/causal_lm/small_olmo2.json
tokenizer_name: distilbert/distilgpt2
block_size: 128

output_dir: runs/small_olmo2
per_device_train_batch_size: 2
per_device_eval_batch_size: 2
num_train_epochs: 1
learning_rate: 8.0e-3
lr_scheduler_type: cosine
warmup_steps: 10
weight_decay: 0.1
logging_steps: 10
save_strategy: "no"
