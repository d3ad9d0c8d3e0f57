# Trains a ViT of 0.6M parameters from scratch, on images scaled to 28 x 28. Add --train_file or --dataset_name.
config_name: recipes/image_classification/small_vit

output_dir: runs/small_vit
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
num_train_epochs: 3
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 10
weight_decay: 0.05
logging_steps: 20
save_strategy: "no"
