# DeMo as in its authors' code (Peng et al., arXiv 2411.19870). Give this as a second --config, after a recipe's own.
method: demo
replicator: demo
chunk: 64
topk: 32
value_bits: 32
momentum_decay: 0.999
subtract: 1.0
