"""How `hf-detonation fetch` gets a model or a checkpoint from the disk of a node."""
