PYTHON ?= python3
VENV := .venv
REQUIREMENTS := requirements-dev.txt
BIN := $(VENV)/bin
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test test-peers test-gpu lint format bench build wheel clean

## Stream a corpus through the loader: make run [DATA='shards/*.bin'] [ARGS='--eos-id 2']
run: build
	$(BIN)/tokenfeed bench $(if $(DATA),'$(DATA)') $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

## Compare with the real megatron-core, litdata, datatrove, datasets and Lightning.
test-peers:
	$(MAKE) VENV=.venv-peers REQUIREMENTS=requirements-peers.txt build
	.venv-peers/bin/pytest tests/peers $(ARGS)

## With the Python on PATH as it is: it needs torch, pybind11, scikit-build-core, cmake, ninja, pytest.
test-gpu: PATH := $(SYSTEM_PATH)
test-gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
	  --target build/gpu .
	PYTHONPATH=build/gpu:tests $(PYTHON) -m pytest -ra -c tests/gpu/pytest.ini tests/gpu $(ARGS)
	PYTHONPATH=build/gpu $(PYTHON) benchmarks/gpu.py

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

bench: build
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/esm.py $(ARGS)
	$(BIN)/python benchmarks/prepare.py

build: $(VENV)/.built

wheel: $(VENV)/.tools
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

clean:
	rm -rf .venv .venv-peers build dist

# litdata asks for torchvision, which it needs only for images, and which breaks other builds of torch.
$(VENV)/.tools: requirements-dev.txt $(REQUIREMENTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r $(REQUIREMENTS)
	$(BIN)/pip uninstall --quiet --quiet --yes torchvision
	touch $@

# The folders are listed so that adding or removing a file installs again.
$(VENV)/.built: $(VENV)/.tools pyproject.toml CMakeLists.txt $(shell find csrc)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
	  --config-settings build-dir=build/dev$(VENV:.venv%=%) \
	  --config-settings cmake.define.TOKENFEED_WERROR=$(if $(WERROR),ON,OFF)
	touch $@
