PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install
BUILD_INPUTS := pyproject.toml hatch_build.py server/trtserve/backends/onnxruntime/block_allocator.c
TORCH_VENV := .venv-torch
TORCH_PYTHON := $(TORCH_VENV)/bin/python
# For a PyTorch that still loads TorchScript, which 2.16 no longer does.
JIT_VENV := .venv-jit
# The build cache of the reference tests, which keeps their exports.
EXPORTS := exports
OCR := examples/ocr
VAD := examples/vad
# The GPU kit runs on the version of Python that makes it.
KIT_PYTHON ?= python3.12
KIT_VENV := dist/gpu-kit-venv
# What runs the server beside PyTorch. Nothing is installed into one that you name.
SERVER_PYTHON := $(TORCH_PYTHON)
BENCHMARKS := speed.against_peers memory.ledger memory.strategies memory.eviction memory.thousand \
	memory.python memory.tuned memory.placement speed.first_start speed.precision speed.shared_memory speed.sequences \
	speed.grpc_calls speed.workers speed.proxy speed.ray_fleet speed.lone_run \
	overload.responsiveness overload.crowding

.PHONY: serve example test test-gpu lint docs bench bench-peers bench-gpu soak clean
.PHONY: test-workers test-external test-reference bench-embeddings bench-hub gpu-kit example-ocr serve-ocr
.PHONY: example-vad serve-vad

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: $(VENV)/.examples
	$(BIN)/trtserve serve engines $(ARGS)

example: $(VENV)/.examples
	$(BIN)/python examples/similarity.py $(ARGS)

# It starts and stops a server of its own. For your own picture: make example-ocr ARGS=picture.png
example-ocr: $(VENV)/.examples $(OCR)/.venv/.assembled
	$(OCR)/.venv/bin/python $(OCR)/client.py --trtserve $(BIN)/trtserve $(ARGS)

# Then: make example-ocr ARGS="--url 127.0.0.1:8000 picture.png"
serve-ocr: $(VENV)/.examples $(OCR)/.venv/.assembled
	$(BIN)/trtserve serve $(OCR)/models $(ARGS)

# It too has a server of its own. For your own recordings: make example-vad ARGS="one.wav two.wav"
example-vad: $(VENV)/.examples $(VAD)/.silero/.assembled
	$(BIN)/python $(VAD)/client.py --trtserve $(BIN)/trtserve $(ARGS)

# Then: make example-vad ARGS="--url 127.0.0.1:8001 one.wav"
serve-vad: $(VENV)/.examples $(VAD)/.silero/.assembled
	$(BIN)/trtserve serve $(VAD)/models --grpc-port 8001 $(ARGS)

test: SELECTION := not external
# What needs a cluster, a browser, another program or a fresh install.
test-external: SELECTION := external
# Tests start hundreds of processes. Without bytecode each would compile the source, and without
# huge pages a third of their time in the kernel would go on page faults.
test test-workers test-external: export PYTHONDONTWRITEBYTECODE :=
test test-workers test-external: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1
test test-external: $(VENV)/.dev
	$(BIN)/pytest -m "$(SELECTION)" --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# The server's tests again, with workers. Of those left out, the first always has its own, and the
# rest test only what the core does, which is the same in either process.
test-workers: LEFT_OUT := workers hub_models memory minilm pipeline_budget python_calls python_habits \
	python_processes
test-workers: $(VENV)/.dev
	$(BIN)/pytest -m "not external" --server-workers 2 --numprocesses 3 --dist loadfile \
		$(LEFT_OUT:%=--ignore tests/server/test_%.py) tests/server $(ARGS)

# On a machine with a GPU. See docs/architecture.md for what to install first.
test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu $(ARGS)

# One archive that tests a GPU host with no network. See docs/operations/gpu-kit.md.
gpu-kit:
	$(KIT_PYTHON) -m venv --clear $(KIT_VENV)
	$(KIT_VENV)/bin/python -P tools/gpu_kit/build.py $(ARGS)

# Against the models' own libraries, and through real clients. Its first run installs several GB.
test-reference: $(TORCH_VENV)/.installed $(JIT_VENV)/.installed
	$(TORCH_PYTHON) -m pytest tests/reference --server-python=$(SERVER_PYTHON) --exports=$(EXPORTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The config reference, the options' tables, the JSON Schemas and the dashboard, from the code.
docs: $(VENV)/.dev
	$(BIN)/python tools/docs/generate.py
	$(BIN)/python deploy/grafana/dashboard.py

bench: $(VENV)/.bench
	@status=0; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

# One row, quickly: make bench-peers ARGS="--rows tiny-json --servers triton --trials 0 --seconds 1"
bench-peers: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed.against_peers $(ARGS)

# Quickly: make bench-embeddings ARGS="--sentences 64 --rounds 1"
bench-embeddings: $(TORCH_VENV)/.installed
	$(SERVER_PYTHON) -m benchmarks.speed.embeddings --torch-python $(TORCH_PYTHON) $(ARGS)

# Its first run exports six models.
bench-hub: $(TORCH_VENV)/.installed $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed.hub_models --torch-python $(TORCH_PYTHON) --cache-dir $(EXPORTS) $(ARGS)

bench-gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed.bare_tensorrt $(ARGS)

# At least ten minutes. A short one: make soak ARGS="--seconds 60 --requests 0"
soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak.run $(ARGS)

clean:
	rm -rf $(VENV) $(TORCH_VENV) $(JIT_VENV) .peers dist
	rm -rf $(OCR)/.venv $(OCR)/models/*/1/model.onnx $(OCR)/models/read/1/characters.txt
	rm -rf $(VAD)/.silero $(VAD)/models/vad/1

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "trtserve needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Each stamp file stands for one extra of pyproject.toml, installed.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --quiet --editable '.[$*]'
	@touch $@

$(TORCH_VENV)/.installed: tests/reference/requirements.txt $(BUILD_INPUTS)
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_PYTHON) -m pip install --quiet --requirement $<
	@touch $@

$(JIT_VENV)/.installed:
	$(PYTHON) -m venv $(JIT_VENV)
	$(JIT_VENV)/bin/pip install --quiet torch==2.13.0 numpy
	@touch $@

$(OCR)/.venv/.assembled: $(OCR)/requirements.txt $(OCR)/assemble.py
	$(PYTHON) -m venv $(OCR)/.venv
	$(OCR)/.venv/bin/pip install --quiet --requirement $<
	$(OCR)/.venv/bin/python $(OCR)/assemble.py
	@touch $@

# Nothing imports the library, so it needs no environment, and none of its dependencies.
$(VAD)/.silero/.assembled: $(VAD)/requirements.txt $(VAD)/assemble.py | $(VENV)/.examples
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	$(BIN)/python $(VAD)/assemble.py
	@touch $@
