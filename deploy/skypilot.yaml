# One rented machine as a node of an open run. This task passes SkyPilot's validation, but has never been run.
# Launch it once for each node, from a clone of this package:
#
#   sky launch --cluster node-1 deploy/skypilot.yaml --workdir ~/my-project \
#       --env COORDINATOR=HOST:29510 --env SCRIPT=train.py --secret HF_DETONATION_KEY
#
# `sky cancel` kills a node after 30 seconds, so end it with `hf-detonation leave`. The machine costs money until
# `sky down`, which also deletes the model and the checkpoints in its ~/sky_workdir.
resources:
  accelerators: {L4:1, A10G:1, A100:1}  # whichever is cheapest
  # Lets other nodes connect directly. Remove it for a cloud that cannot open ports; the coordinator then relays.
  ports: 29511

workdir: .  # your script, its data, and perhaps a requirements.txt

file_mounts:
  ~/hf-detonation/hf_detonation: hf_detonation
  ~/hf-detonation/LICENSE: LICENSE
  ~/hf-detonation/README.md: README.md
  ~/hf-detonation/constraints.txt: constraints.txt
  ~/hf-detonation/pyproject.toml: pyproject.toml

envs:
  COORDINATOR: null
  SCRIPT: null  # with its flags
  START_NODES: 2

secrets:
  HF_DETONATION_KEY: null

setup: |
  set -e
  export PATH="$HOME/.local/bin:$PATH"  # SkyPilot installs uv there
  export UV_TORCH_BACKEND=auto  # some clouds' drivers are too old for PyPI's torch
  uv venv --managed-python --python 3.11 --allow-existing ~/hf-detonation-venv  # with the headers that Triton needs
  source ~/hf-detonation-venv/bin/activate
  uv pip install --constraint ~/hf-detonation/constraints.txt --reinstall-package hf-detonation "$HOME/hf-detonation[recipes]"
  if [ -f requirements.txt ]; then uv pip install --requirement requirements.txt; fi

run: |
  source ~/hf-detonation-venv/bin/activate
  hf-detonation launch --join "$COORDINATOR" --start_nodes "$START_NODES" $SCRIPT
