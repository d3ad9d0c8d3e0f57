# One rented machine as a node of an open run, joined to the others by Tailscale. This task has never been run;
# docs/open-runs.md says how to use it.
resources:
  accelerators: {L4:1, A10G:1, A100:1}  # whichever is cheapest

workdir: .

envs:
  COORDINATOR: null  # its address in Tailscale, as in 100.64.0.1:29510
  START_NODES: 2
  SCRIPT: train.py

secrets:
  HF_DETONATION_KEY: null
  TAILSCALE_AUTH_KEY: null

setup: |
  set -e
  command -v tailscale || curl -fsSL https://tailscale.com/install.sh | sh
  sudo tailscale up --auth-key "$TAILSCALE_AUTH_KEY"
  uv venv --python 3.11 --allow-existing ~/hf-detonation
  uv pip install --python ~/hf-detonation --constraint constraints.txt '.[open]'

run: |
  ~/hf-detonation/bin/hf-detonation launch --join "$COORDINATOR" --start_nodes "$START_NODES" $SCRIPT
