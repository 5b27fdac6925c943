# Each target installs its requirements in $(VENV), and skips the steps that are up to date.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

# Resolved before the environment is put on the PATH. Empty if $(PYTHON) is missing or too old.
INTERPRETER := $(shell $(PYTHON) -c \
	'import os, sys; sys.version_info < (3, 14) or print(os.path.realpath(sys.executable))')

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
export PATH := $(abspath $(BIN)):$(PATH)

LIBRARIES := llama_cffi/_native/lib/build.json
BUILD_FILES := setup.py build_llama.py third_party/llama.cpp/pin.toml llama_cffi/_cdef.h \
	$(wildcard build_support/*.py build_support/cmake/* llama_cffi/_native/shim/*)
BUILD_VARIABLES := LLAMA_CFFI_(BACKEND|PORTABLE|SOURCE)|CMAKE_ARGS|CC|CXX|(C|CXX|LD|CUDA)FLAGS|CUDAARCHS

.PHONY: run test test-gpu test-rpc test-packages bench reference install always

run: install
	@$(BIN)/llama-cffi predict "Once upon a time" --max-tokens 64 < /dev/null

test: install $(VENV)/.group-test $(VENV)/.group-latest-tokenizers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Fails if there is no GPU, because pytest would skip every test and report success.
test-gpu: install $(VENV)/.group-test
	$(BIN)/python -c 'import llama_cffi as c; \
		any(d.is_gpu for d in c.system_info().devices) or exit("llama.cpp detects no GPU")'
	$(BIN)/pytest tests/devices -m "gpu or rpc" $(ARGS)

test-rpc: export CMAKE_ARGS += -DGGML_RPC=ON
test-rpc: install $(VENV)/.group-test
	$(BIN)/pytest tests/devices -m "rpc and not gpu" $(ARGS)

test-packages: install $(VENV)/.group-test
	$(BIN)/pytest -m release $(ARGS)

reference: install $(VENV)/.group-test
	$(BIN)/python -m docs.write_reference

bench: install $(VENV)/.group-test
	$(BIN)/python -m benchmarks $(ARGS)

install: $(VENV)/.installed

# build_llama.py runs first because pip would hide its progress.
$(VENV)/.installed: $(VENV)/.group-build $(VENV)/.settings $(BUILD_FILES) $(LIBRARIES)
	$(BIN)/python build_llama.py
	PYTHONWARNINGS=ignore $(INSTALL) --no-build-isolation --editable .
	@touch $@

# With no recipe, a missing file only makes the install out of date.
$(LIBRARIES):

# Rewritten only when the checkout, its list of build files or a build variable changes.
$(VENV)/.settings: always | $(VENV)/.ready
	@{ pwd; echo $(BUILD_FILES); env | grep -E '^($(BUILD_VARIABLES))=' | sort; } > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(addprefix $(VENV)/.group-,build test): $(VENV)/.group-%: pyproject.toml $(VENV)/.ready
	$(INSTALL) --group $*
	@touch $@

# Transformers requires an older tokenizers, so tests import the latest from its own directory.
$(VENV)/.group-latest-tokenizers: pyproject.toml $(VENV)/.ready
	rm -rf $(VENV)/latest-tokenizers
	$(INSTALL) --no-deps --target $(VENV)/latest-tokenizers --group latest-tokenizers
	@touch $@

# An environment of another interpreter is recreated, but only if .created marks it as ours.
$(VENV)/.ready: always
	@test -n "$(INTERPRETER)" || { \
		echo "PYTHON=$(PYTHON) is missing or older than 3.14. Install it, or set PYTHON." >&2; exit 1; }
	@if [ $(BIN)/python -ef "$(INTERPRETER)" ] && $(BIN)/python -c 'import pip' 2> /dev/null; then \
		test -e $@ || touch $@; \
	elif [ -e $(VENV)/.created ] || [ -z "$$(ls -A $(VENV) 2> /dev/null)" ]; then \
		echo "creating $(VENV) with $(INTERPRETER)"; \
		"$(INTERPRETER)" -m venv --clear --without-pip $(VENV) && touch $(VENV)/.created && \
		$(BIN)/python -m ensurepip --default-pip > /dev/null && touch $@; \
	else \
		echo "VENV=$(VENV) is not an environment of $(INTERPRETER) with pip, and make did not" \
			"create it. Remove it, or set VENV or PYTHON." >&2; exit 1; \
	fi
