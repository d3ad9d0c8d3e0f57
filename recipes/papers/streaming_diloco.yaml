# Streaming DiLoCo's outer step (Douillard et al., arXiv 2501.18512). Give this as a second --config, after a recipe's own.
method: streaming_diloco
outer_lr: 0.4
outer_momentum: 0.9
