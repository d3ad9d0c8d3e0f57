"""The models behind `hf-detonation plan`."""
