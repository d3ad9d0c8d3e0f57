# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Test files that run at once. Each file stays with one job, so that its tests share their fixtures.
# With more jobs than cores, nodes in the tests of open runs miss their shortened deadlines.
JOBS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
# Or each of the tests' processes would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE
# A GPU machine may have no network. So until .venv exists, the targets for a GPU take a Python that has the libraries.
HAS_LIBRARIES := import importlib.util as u; print("yes" * all(map(u.find_spec, "accelerate numba torch transformers wrapt".split())))
READY := $(if $(wildcard .venv/has-package),,$(shell $(PYTHON) -c '$(HAS_LIBRARIES)'))
GPU_PYTHON := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(READY),$(PYTHON),$(BIN)/python)

.PHONY: demo demo-open doctor-gpu test test-quick test-gpu lint benchmark benchmark-gpu

demo: .venv/has-package
	$(BIN)/hf-detonation demo

demo-open: .venv/has-package
	$(BIN)/hf-detonation demo --open

doctor-gpu: $(if $(READY),,.venv/has-package)
	$(GPU_PYTHON) -m hf_detonation.cli doctor --gpu $(FLAGS)

test: .venv/has-dev
	$(PYTEST)

test-quick: .venv/has-dev
	$(PYTEST) -m "quick and not gpu"

test-gpu: $(if $(READY),,.venv/has-dev)
	$(GPU_PYTHON) -m pytest -m gpu $(FLAGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/has-benchmarks
	$(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/optimizer_step.py $(FLAGS)

benchmark-link: .venv/has-benchmarks
	PYTHONPATH=benchmarks $(BIN)/python -m link $(FLAGS)

benchmark-quality: .venv/has-dev
	PYTHONPATH=benchmarks $(BIN)/python -m quality $(FLAGS)

# 141 GPT-2 blocks are 1.0B parameters.
benchmark-gpu: $(if $(READY),,.venv/has-benchmarks)
	$(GPU_PYTHON) -m torch.distributed.run --standalone --nproc-per-node 2 \
		benchmarks/optimizer_step.py --device cuda --blocks 141 $(FLAGS)

benchmark-open: .venv/has-package
	$(BIN)/python benchmarks/open_speed.py $(FLAGS)

benchmark-layouts benchmark-turnover benchmark-open_soak benchmark-other_tools benchmark-newcomer: benchmark-%: .venv/has-dev
	OMP_NUM_THREADS=1 PYTHONPATH=tests/support $(BIN)/python benchmarks/$*.py $(FLAGS)

benchmark-transport benchmark-true_size: benchmark-%: .venv/has-dev
	OMP_NUM_THREADS=1 PYTHONPATH=benchmarks:tests/support $(BIN)/python -m $* $(FLAGS)

benchmark-recipes: .venv/has-dev
	$(BIN)/python benchmarks/recipes.py $(FLAGS)

benchmark-%: .venv/has-package
	$(BIN)/python benchmarks/$*.py $(FLAGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing the package and its dependencies in .venv. This takes a few minutes, once."
	$(INSTALL) '.[recipes]'
	@touch $@

.venv/has-dev .venv/has-benchmarks: .venv/has-%: .venv/has-package
	$(INSTALL) '.[$*]'
	@touch $@
