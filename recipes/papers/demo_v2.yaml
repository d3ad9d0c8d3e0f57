# DeMo as in the second version of arXiv 2411.19870. Give this as a second --config, after a recipe's own.
method: demo
replicator: demo
chunk: 64
topk: 32
value_bits: 32
momentum_decay: 0.995
subtract: 0.2
