# Fine-tunes ViT-B, with a new head for your classes. Add --train_file or --dataset_name.
model_name_or_path: google/vit-base-patch16-224

output_dir: runs/vit_base
per_device_train_batch_size: 4
per_device_eval_batch_size: 8
num_train_epochs: 1
learning_rate: 2.0e-4
warmup_steps: 1
logging_steps: 5
save_strategy: "no"
