# DiLoCo's outer step (Douillard et al., arXiv 2311.08105). Give this as a second --config, after a recipe's own.
method: diloco
outer_lr: 0.7
outer_momentum: 0.9
