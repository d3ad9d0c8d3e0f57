# A node of an open run, or its coordinator, on x86 or Arm. This file is linted, but has never been built or run.
#
#   docker build --tag hf-detonation --file deploy/Dockerfile .
#   docker run --network host --volume hf-detonation:/home/node hf-detonation coordinate --bind 0.0.0.0:29510
#   docker run --gpus all --network host --ipc host --stop-timeout 600 --user "$(id -u):$(id -g)" \
#       --env HF_DETONATION_KEY --volume "$PWD:/work" hf-detonation launch --join HOST:29510 --start_nodes 2 train.py
#
# Docker's defaults are too small for a node: 64 MB of shared memory, and 10 seconds to save after `docker stop`.

# torch's own wheels bring CUDA. The full Python image has the C compiler and the headers that Triton needs.
FROM python:3.11-bookworm

# Debian's archive keeps only a package's latest version, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

COPY . /opt/hf-detonation
RUN pip install --no-cache-dir --constraint /opt/hf-detonation/constraints.txt '/opt/hf-detonation[recipes]'

# The home holds the caches and the coordinator's key. Any `--user` may write there, and has a name through USER.
RUN useradd --uid 1000 --create-home node && install --directory --mode 1777 /home/node /work
ENV HOME=/home/node USER=node PYTHONUNBUFFERED=1
USER 1000
WORKDIR /work

# The coordinator's port, and a node's.
EXPOSE 29510 29511
# Process 1 ignores any signal that it has no handler for, and must reap the workers of a script that has crashed.
ENTRYPOINT ["tini", "--", "hf-detonation"]
CMD ["--help"]
