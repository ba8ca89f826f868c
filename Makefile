PYTHON ?= python3
VENV := .venv
GROUP := dev
BIN := $(VENV)/bin
CXX_FILES := $(shell find csrc tests benchmarks/remote -name '*.cpp' -o -name '*.h' -o -name '*.cu')
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Most installed modules are never imported. So pip compiles none, and Python keeps what it compiles.
unexport PYTHONDONTWRITEBYTECODE

COMMA := ,
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
native = CXXFLAGS='-g1 -fno-sanitize-recover=all $(3)' $(BIN)/cmake -S . -B build/$(1) -G Ninja \
  -DTOKENFEED_PROGRAM=$(2) --log-level=WARNING && $(BIN)/cmake --build build/$(1) -- --quiet
# ThreadSanitizer fails to start where addresses are too random, and some containers forbid this.
NO_ASLR = $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: run test test-tokenizers-1 test-peers test-install test-gpu test-arm sanitize fuzz lint types format bench peers rivals seaweedfs build wheel clean

## Stream a corpus through the loader: make run [DATA='shards/*.bin'] [ARGS='--eos-id 2']
run: build
	$(BIN)/tokenfeed bench $(if $(DATA),'$(DATA)') $(ARGS)

# Tests often wait, so it takes three workers to fill two cores. More threads for torch only hinder.
test: lint test-tokenizers-1
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

## The tests of tokenizers, under version 1 of that library.
test-tokenizers-1: build build/tokenizers-1/.installed
	build/tokenizers-1/bin/python -m pytest --quiet tests/engines

## Train with the real torchtitan and litgpt, compare with megatron-core, litdata, datatrove, datasets
## and Lightning, and read from servers for S3, Azure and GCS. Then run the framework tests under the
## newest and the oldest transformers.
test-peers: peers build build/oldest/.installed seaweedfs build/azurite/.installed
	.venv-peers/bin/pip install --quiet --no-deps --group trainers
	.venv-peers/bin/pytest tests/peers tests/frameworks $(ARGS)
	build/oldest/bin/python -m pytest -p no:huggingface_hub tests/frameworks $(ARGS)

## Build wheels, install them outside the checkout, and try every extra. The script explains ARGS.
test-install: ARGS ?= oldest 3.10 3.11 3.12 3.13 3.14 git
test-install: $(VENV)/.cmake
	$(BIN)/pip install --quiet --group packaging
	tests/install/run $(ARGS)

## With the Python on PATH as it is. The script says what that needs.
test-gpu: PATH := $(SYSTEM_PATH)
test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run $(ARGS)

## The golden order on aarch64. Needs aarch64-linux-gnu-g++ and qemu-aarch64.
test-arm: build
	$(BIN)/pytest tests/arm $(ARGS)

## The core under AddressSanitizer with UBSan, then under ThreadSanitizer, for SECONDS each.
sanitize: SECONDS ?= 60
sanitize: $(VENV)/.cmake
	$(call native,address,stress,-fsanitize=address$(COMMA)undefined -D_GLIBCXX_ASSERTIONS)
	build/address/stress $(SECONDS)
	$(call native,thread,stress,-fsanitize=thread)
	$(NO_ASLR) build/thread/stress $(SECONDS)

## libFuzzer on each parser for SECONDS, all at once. Needs clang; findings go to build/fuzz.
fuzz: SECONDS ?= 600
fuzz: export CXX := clang++
fuzz: build
	$(BIN)/pip install --quiet atheris
	$(call native,fuzz,fuzz -DTOKENFEED_LINK_FLAGS=-fsanitize=fuzzer,-O1 -fsanitize=fuzzer-no-link$(COMMA)address$(COMMA)undefined)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/run.py build/fuzz $(SECONDS)

lint: build types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache

types: $(VENV)/.tools
	$(BIN)/mypy

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

## ARGS may name benchmarks or their groups, and --help lists them. If they need peers or a server,
## it installs those apart. Results go to build/bench.
bench: NEEDS = $(filter rivals seaweedfs build/%,$(shell $(BIN)/python -m benchmarks --needs $(ARGS)))
bench: build
	$(if $(NEEDS),$(MAKE) $(NEEDS))
	$(if $(NEEDS),.venv-peers,$(VENV))/bin/python -m benchmarks $(ARGS)

peers:
	$(MAKE) VENV=.venv-peers GROUP=peers build

rivals: peers
	.venv-peers/bin/pip install --quiet --no-deps --group rivals

# An S3 server: `weed` from PATH, or else from conda-forge.
seaweedfs: $(if $(shell command -v weed),,build/seaweedfs/bin/weed)

build/seaweedfs/bin/weed:
	@command -v micromamba >/dev/null || { echo "This needs SeaweedFS. Put its program, weed, on" \
	  "PATH, or install micromamba, which will fetch it from conda-forge." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/seaweedfs \
	  --override-channels --channel conda-forge seaweedfs=4.18

# Real text for the benchmarks of `prepare`, from NLTK's corpora.
build/prose.jsonl: benchmarks/prepare/nltk_prose.py
	micromamba create --quiet --yes --no-deps --prefix $(CURDIR)/build/nltk \
	  --override-channels --channel conda-forge nltk_data=2022.05.27
	$(BIN)/python -m benchmarks.prepare.nltk_prose build/nltk/lib/nltk_data/corpora $@
	rm -rf build/nltk

# An emulator of Azure's storage. Later versions need a Node.js newer than 20.
build/azurite/.installed:
	@command -v npm >/dev/null || { echo "This needs Node.js and npm, to install Azurite." >&2; exit 1; }
	npm install --loglevel=error --no-audit --no-fund --ignore-scripts --prefix $(@D) azurite@3.35.0
	touch $@

build: $(VENV)/.built

wheel: $(VENV)/.cmake
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

clean:
	rm -rf .venv .venv-peers build dist

# A new environment's pip may be too old to know --group.
$(VENV)/.cmake: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --group cmake
	touch $@

# litdata asks for torchvision, which it needs only for images, and which breaks other builds of torch.
$(VENV)/.tools: pyproject.toml | $(VENV)/.cmake
	$(BIN)/pip install --quiet --no-compile --group $(GROUP)
	$(BIN)/pip uninstall --quiet --quiet --yes torchvision
	touch $@

# Environments with one dependency group, which take whatever they lack, such as torch, from $(VENV).
# For "oldest" that includes the newer huggingface_hub's pytest plugin, which must be turned off.
build/oldest/.installed build/tokenizers-1/.installed: build/%/.installed: pyproject.toml | $(VENV)/.cmake
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D) install --quiet --no-deps --group $*
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE)')')" \
	  > "$$($(@D)/bin/python -c '$(SITE)')/development.pth"
	touch $@

# The folders are listed so that adding or removing a file installs again.
$(VENV)/.built: $(VENV)/.tools CMakeLists.txt $(shell find csrc)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
	  --config-settings build-dir=build/dev$(VENV:.venv%=%) \
	  --config-settings cmake.define.TOKENFEED_WERROR=$(if $(WERROR),ON,OFF)
	touch $@
