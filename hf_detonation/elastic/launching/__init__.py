"""What `hf-detonation launch` and the script that it starts tell each other."""
