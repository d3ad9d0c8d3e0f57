# OLMo2-1B on Dolma, after DeToNATION (From et al., arXiv 2502.06728). This has never been run: it needs GPUs.
# [paper] is from the paper, as summarised at papernotes.org. [code] is a default of benchmarks/OLMo2/train.py in
# github.com/schneiderkamplab/DeToNATION, which the paper's runs may have changed. All else is ours.
config_name: recipes/causal_lm/olmo2_1b.json  # [paper]; the sizes of allenai/OLMo-2-0425-1B
tokenizer_name: allenai/OLMo-2-0425-1B
# Download Dolma's files on every node: `datasets` no longer runs the loading script of allenai/dolma.
train_file: data/dolma/*.json.gz  # [paper]: Dolma v1.6
streaming: true  # [code]
max_eval_samples: 2000  # [code]
block_size: 1024  # [code], which pads each document; we pack them

method: demo  # [paper], with sign updates
topk: 128  # [paper]: 1/32 of the coefficients, here of a 64 x 64 block
value_bits: 32  # [code]
momentum_decay: 0.999  # [code]

output_dir: runs/olmo2_1b
max_steps: 10000  # [paper], on 2 nodes
per_device_train_batch_size: 2  # [code]
per_device_eval_batch_size: 2
learning_rate: 1.0e-3  # [code]
lr_scheduler_type: cosine
warmup_steps: 400
bf16: true  # [code]
logging_steps: 10
save_steps: 500
save_total_limit: 2
