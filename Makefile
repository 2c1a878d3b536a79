PYTHON ?= python$(shell cat .python-version)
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

# make gpu-check [CHECKPOINT=file] [IMAGES=dir] [CALIBRATION=dir] [GPU_PYTHON=python3]
# GPU_PYTHON names an environment that already has the packages; nothing is then installed.
gpu-check: $(if $(GPU_PYTHON),,.venv/gpu.done)
	$(or $(GPU_PYTHON),.venv/gpu/bin/python) -m mfnet.cli.measure gpu-check \
		$(if $(CHECKPOINT),--checkpoint "$(CHECKPOINT)") $(if $(IMAGES),--images "$(IMAGES)") \
		$(if $(CALIBRATION),--calibration "$(CALIBRATION)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[export,cpu]"
	touch $@

# PySODMetrics, the tests' oracle, and PyTriton, whose server they start, pin an old NumPy that
# the tests do without. That server needs recent Linux and Python 3.13; elsewhere its test skips.
.venv/dev.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps pysodmetrics==1.6.2
	-PYENV_VERSION=3.13 python3.13 -m venv .venv/triton \
		&& .venv/triton/bin/pip install -q --no-deps numpy onnxruntime nvidia-pytriton==0.7.0
	touch $@

# An environment of its own, since the two builds of ONNX Runtime overwrite each other.
.venv/gpu.done: pyproject.toml
	$(PYTHON) -m venv .venv/gpu
	.venv/gpu/bin/pip install -q -e ".[export,tensorrt,tensorrt-rtx,onnxruntime-gpu]" pytest
	touch $@
