# Fine-tunes T5-small to translate the column `de` into `en`. Add --train_file or --dataset_name.
model_name_or_path: google-t5/t5-small
source_column: de
target_column: en
source_prefix: "translate German to English: "
max_source_length: 128
max_target_length: 128

output_dir: runs/t5_translation
per_device_train_batch_size: 8
per_device_eval_batch_size: 64
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_steps: 5
logging_steps: 10
save_strategy: "no"
