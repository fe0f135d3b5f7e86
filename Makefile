PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
NATIVE := $(shell find kernels -name '*.cpp' -o -name '*.h')
STUBS ?= protos
GPU_PYTHON ?= 3.12
STANDIN := STANDIN_VENV=$(abspath $(VENV)-standin) standin/python

# The development install leaves Python to compile the few modules that are ever imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test pytest test-full test-gpu-offline test-gpu-standin standin standin-counts gpu-wheels gpu-check chaos mesh-test container-test conformance bench lint format protos check-protos clean

install: $(VENV)/installed

demo: install
	$(BIN)/python examples/demo.py

test:
	@$(MAKE) --jobs --no-print-directory lint check-protos pytest

pytest: $(VENV)/installed-dev
	$(PYTEST)

test-full: $(VENV)/installed-dev
	$(PYTEST) -m full

test-gpu-offline: $(VENV)/installed-dev
	$(BIN)/pytest -m triton

test-gpu-standin: standin
	$(STANDIN) -m pytest standin

standin-counts: standin
	@$(STANDIN) -m standin.counts $(COUNTS)

standin: build/standin/libcuda.so.1

gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --constraint constraints.txt --dest build/wheels --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(foreach glibc,2_17 2_27 2_28 2_31 2_34,--platform manylinux_$(glibc)_x86_64) \
		--platform manylinux2014_x86_64 --requirement benchmarks/gpu_check/requirements.txt

# It works offline: it runs the checkout, with the packages that are there and those in build/wheels.
gpu-check:
	@$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(STAGES)

chaos: $(VENV)/installed-dev
	$(BIN)/pytest -m chaos --capture=no

mesh-test: $(VENV)/installed-dev
	$(BIN)/pytest tests/mesh -m mesh --capture=no

container-test: $(VENV)/installed-dev
	$(BIN)/pytest tests/containers -m container -rs

conformance: $(VENV)/installed-dev $(VENV)-conformance/installed $(VENV)-conformance-smg/installed \
		$(VENV)-conformance-agents/installed
	$(BIN)/pytest conformance

# VLLM and LLAMA_CPP are commands that start those peers, LLAMA_CPP_PYTHON and OPENVINO_PYTHON are the
# interpreters of environments that have those, and LLAMA_SERVER is the path of llama.cpp's own
# server; see docs/performance.md.
bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.peers $(BENCH) $(if $(VLLM),--peer "vLLM=$$VLLM") \
		$(if $(LLAMA_CPP),--serial-peer "llama.cpp=$$LLAMA_CPP")
	$(if $(LLAMA_CPP_PYTHON),$(BIN)/python -m benchmarks.widths $(filter-out --avx2,$(BENCH)) \
		--llama-cpp $(LLAMA_CPP_PYTHON) $(if $(OPENVINO_PYTHON),--openvino $(OPENVINO_PYTHON)))
	$(BIN)/python -m benchmarks.features $(BENCH)
	$(BIN)/python -m benchmarks.speculation $(if $(LLAMA_SERVER),--llama-server $(LLAMA_SERVER))
	for name in kernels all_reduce experts families router_feed router_scaling recovery memory \
		pipeline updates rough; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/python -m docs.settings

protos: $(VENV)-protos/installed
	PATH="$(abspath $(VENV)-protos/bin):$$PATH" python -m grpc_tools.protoc \
		--proto_path=shardline_protos=protos --python_out=$(STUBS) --mypy_out=quiet:$(STUBS) \
		shardline_protos/inference.proto shardline_protos/wire.proto
	PATH="$(abspath $(VENV)-protos/bin):$$PATH" python -m grpc_tools.protoc \
		--proto_path=shardline_protos=protos --grpc_python_out=$(STUBS) --mypy_grpc_out=quiet:$(STUBS) \
		shardline_protos/inference.proto

check-protos:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) --silent protos STUBS=build/stubs
	@diff -r -x __init__.py -x access.py -x gguf_header.py -x py.typed -x __pycache__ build/stubs/shardline_protos protos/shardline_protos \
		|| { echo 'The stubs are stale: run `make protos`.'; exit 1; }

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info
	find kernels -name '*.so' -delete

# The pip that comes with Python 3.11 takes minutes to resolve the dependencies.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --no-compile --upgrade pip

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/pip
	@echo 'Installing into $(VENV) and compiling the kernels. The first time takes a few minutes.'
	$(PIP) --editable .
	touch $@

# In two halves, so that the kernels can compile while the dependencies download.
$(VENV)/installed-dev: $(VENV)/installed-dependencies $(VENV)/installed-checkout
	touch $(VENV)/installed $@

$(VENV)/installed-dependencies: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")' \
		< pyproject.toml > $(VENV)/dependencies.txt
	$(PIP) --no-compile --requirement $(VENV)/dependencies.txt
	$(PIP) --no-compile --no-deps trl  # only for its copies of published chat templates
	$(BIN)/python -c 'import fastapi, torch; from transformers import AutoTokenizer'
	touch $@

$(VENV)/installed-checkout: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(PIP) --no-deps --editable .
	touch $@

# Tools whose own dependencies would fight ours get environments of their own.
$(VENV)-protos/installed: protos/requirements.txt
$(VENV)-conformance/installed: conformance/requirements.txt
$(VENV)-conformance-smg/installed: conformance/requirements-smg.txt
$(VENV)-conformance-agents/installed: conformance/requirements-agents.txt
$(VENV)-protos/installed $(VENV)-conformance/installed $(VENV)-conformance-smg/installed \
		$(VENV)-conformance-agents/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	touch $@

# It has the GPU machine's torch, so not constraints.txt, and of this project only the dependencies.
$(VENV)-standin/installed: standin/requirements.txt pyproject.toml
	@echo 'Installing into $(@D). The first time downloads 3 GB.'
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
		< pyproject.toml > $(@D)/dependencies.txt
	$(@D)/bin/pip install --quiet --no-compile --requirement $< --requirement $(@D)/dependencies.txt
	touch $@

# CUDA's headers come with torch, but for the crt folder, which comes with Triton.
build/standin/libcuda.so.1: $(wildcard standin/driver/*) | $(VENV)-standin/installed
	mkdir -p $(@D)
	packages=$$(echo $(VENV)-standin/lib/python*/site-packages) && \
	$(CC) -std=gnu2x -O2 -Wall -Werror -shared -fPIC -Wl,-soname,$(@F),-Bsymbolic -o $@.new \
		-isystem $$packages/nvidia/cu13/include -isystem $$packages/nvidia/nccl/include \
		-idirafter $$packages/triton/backends/nvidia/include $(filter %.c,$^) -ldl -lpthread
	mv $@.new $@
