PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/demo.done
	$(BIN)/python examples/demo.py scratch/demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make gpu-check IMAGES=dir CALIBRATION=dir [CHECKPOINT=file] [GPU_PYTHON=python3]
# GPU_PYTHON names an environment that already has the packages; nothing is then installed.
gpu-check: $(if $(GPU_PYTHON),,.venv/gpu.done)
	$(or $(GPU_PYTHON),$(BIN)/python) -m mfnet.cli.measure gpu-check \
		"$(or $(IMAGES),$(error give IMAGES=dir))" "$(or $(CALIBRATION),$(error give CALIBRATION=dir))" \
		$(if $(CHECKPOINT),--checkpoint "$(CHECKPOINT)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[export,cpu]"
	touch $@

# PySODMetrics, the tests' oracle, pins an old NumPy and OpenCV that it does not need.
.venv/dev.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps pysodmetrics==1.6.2
	touch $@

.venv/gpu.done: .venv/dev.done
	$(BIN)/pip install -q -e ".[tensorrt]"
	touch $@
