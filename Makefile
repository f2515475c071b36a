PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-triton test-install lint bench

demo: .venv/examples.installed
	$(BIN)/python examples/movielens.py $(ARGS)

test: .venv/test.installed
	$(BIN)/python -m pytest --quiet --numprocesses 2 $(ARGS)

# The tests that take a back end, on the GPU kernels, through Triton's interpreter.
test-triton: .venv/test.installed
	PADLESS_BACKEND=triton TRITON_INTERPRET=1 $(BIN)/python -m pytest --quiet --numprocesses 2 \
		-k triton tests/ops tests/gpu tests/optim \
		tests/nn/test_embedding_layers.py tests/nn/test_recurrent_cases.py $(ARGS)

test-install: .venv/test.installed
	scripts/check_install.sh wheel .venv

lint: .venv/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: .venv/bench.installed
	$(BIN)/python -m padless.bench $(ARGS)

.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch cmake ninja nanobind scikit-build-core
	touch $@

# An editable install with one extra. It builds in build/, so only what changed is compiled again.
.venv/%.installed: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable ".[$*]"
	touch $@
