# Fine-tunes DistilBERT on the columns `text` and `label`. Add --train_file or --dataset_name.
model_name_or_path: distilbert/distilbert-base-uncased
max_length: 256

output_dir: runs/distilbert
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_steps: 3
logging_steps: 10
save_strategy: "no"
