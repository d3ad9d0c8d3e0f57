# A node of an open run. This image has never been built or run; docs/open-runs.md says how to use it.
# torch's own wheels bring CUDA. The full Python image has the C compiler and the headers that Triton needs.
FROM python:3.11-bookworm

COPY . /opt/hf-detonation
RUN pip install --no-cache-dir --constraint /opt/hf-detonation/constraints.txt '/opt/hf-detonation[open]'

WORKDIR /work
ENTRYPOINT ["hf-detonation"]
