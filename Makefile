PYTHON ?= python3
VENV ?= .venv
SERVER ?= build/server
BIN := $(VENV)/bin
# The source under its package name, as links. Editors, mypy and import-linter cannot follow the `package-dir` mapping
# in pyproject.toml, so they read this. So does a machine where nothing can be installed.
TREE := build/tree
FROM_TREE := PYTHONPATH=$(TREE):build/wheels/unpacked
# What trtfuse needs beyond the packages that docs/performance.md asks of a GPU machine.
GPU_WHEELS := msgspec onnx-graphsurgeon platformdirs loky cloudpickle

export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: test lint serve-test gpu tune gpu-wheels tree

# Each core has a worker, so the libraries' own threads would only spin. A test of threads asks for them.
test: $(VENV)/installed tree
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 $(BIN)/pytest -n auto --dist worksteal

lint: $(VENV)/installed tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(TREE) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p trtfuse
	$(BIN)/lint-imports --no-cache

serve-test: $(VENV)/installed $(SERVER)/installed
	$(BIN)/python -m tests.serve_check $(SERVER)

gpu: tree
	$(FROM_TREE) $(PYTHON) -m benchmarks.gpu --output $(or $(OUT),build)/gpu.json $(ARGS)

tune: tree
	$(FROM_TREE) $(PYTHON) -m benchmarks.gpu.tune $(ARGS)

# The wheels are unpacked, since compiled code cannot load from a zip. Those of both Pythons fit in one folder.
gpu-wheels: $(VENV)/installed
	rm -rf build/wheels build/downloads
	for python in 3.11 3.12; do \
		$(BIN)/pip download --quiet --no-deps --python-version $$python --dest build/downloads $(GPU_WHEELS) || exit; \
	done
	for wheel in build/downloads/*.whl; do $(BIN)/python -m zipfile --extract $$wheel build/wheels/unpacked || exit; done
	$(BIN)/python -m benchmarks.gpu.checkpoint

tree:
	rm -rf $(TREE) && mkdir -p $(TREE)/trtfuse
	cd $(TREE)/trtfuse && ln -s ../../../optimizer/* ../../../passes ../../../plugins ../../../models .

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	echo "$(abspath $(TREE))" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/trtfuse-tree.pth"
	touch $@

# The server's Python stub corrupts the tensors of NumPy 2, so it has an environment of its own.
$(SERVER)/installed: pyproject.toml
	$(PYTHON) -m venv $(SERVER)
	$(SERVER)/bin/pip install --quiet nvidia-pytriton 'numpy<2' --editable .
	touch $@
