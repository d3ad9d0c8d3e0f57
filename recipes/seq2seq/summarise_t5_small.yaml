# Fine-tunes T5-small to turn the column `text` into `summary`. Add --train_file or --dataset_name.
model_name_or_path: google-t5/t5-small
source_column: text
target_column: summary
source_prefix: "summarize: "
max_source_length: 512
max_target_length: 128

output_dir: runs/t5_summarisation
per_device_train_batch_size: 4
per_device_eval_batch_size: 32
num_train_epochs: 1
learning_rate: 5.0e-4
warmup_steps: 2
logging_steps: 10
save_strategy: "no"
