PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
WORKERS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) $(INSTALL_FLAGS)
# An idle OpenMP thread would spin, and take a core from another worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --quiet
SPREAD := --numprocesses $(WORKERS) --dist worksteal
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')

# Without bytecode, each of the tests' many processes would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-torch test-triton test-sanitized test-install lint docs bench
.PHONY: build-sanitized

demo: .venv/examples.installed
	$(BIN)/python examples/movielens.py $(ARGS)

test: .venv/test.installed
	$(PYTEST) $(SPREAD) -m "not integration" $(ARGS)

# The slow tests: under other libraries, through Inductor, or in several processes.
test-integration: .venv/integration.installed
	$(PYTEST) $(SPREAD) -m integration $(ARGS)

# The tests of the ops, layers and optimizers, on the back end that serves other devices.
test-torch: .venv/test.installed
	PADLESS_BACKEND=torch $(PYTEST) $(SPREAD) -m "not integration" \
		tests/ops tests/nn tests/optim tests/ragged/test_along_rows.py $(ARGS)

# The tests that take a back end, on the GPU kernels, through Triton's interpreter. scan has
# none, and attention's are slow there, so two of its tests stand for the rest.
test-triton: .venv/test.installed
	PADLESS_BACKEND=triton TRITON_INTERPRET=1 $(PYTEST) $(SPREAD) \
		--ignore-glob 'tests/ops/test_scan*.py' \
		-k "triton and (not test_attention.py or cross_attention or overwritten)" \
		tests/ops tests/gpu tests/optim \
		tests/nn/test_embedding_layers.py tests/nn/test_recurrent_cases.py $(ARGS)

test-install: .venv/test.installed
	scripts/check_install.sh wheel .venv

# The tests that reach the C++, under AddressSanitizer and UBSan. BUILD may name another instruction
# set, but the sanitizer sees all of the baseline's loads and not the others' masked ones.
BUILD ?= baseline
SANITIZED_TESTS ?= -m "not large and not integration" \
	tests/ops/test_recurrent.py tests/ops/test_embedding.py \
	tests/ops/test_scan.py tests/ops/test_attention.py::test_cross_attention_with_grouped_heads \
	tests/ops/test_attention.py::test_threads_share_a_long_row_and_results_repeat \
	tests/nn/test_attention_layers.py::test_short_inference_is_one_call_with_the_same_result \
	tests/nn/test_frozen_recurrent.py::test_every_kind_of_input_goes_to_the_kernel_and_matches_the_layer \
	tests/nn/test_frozen_recurrent.py::test_threads_share_a_call \
	tests/ops/test_pool.py tests/ops/test_dropout_add.py tests/optim/test_optimizers.py \
	tests/ops/test_linear_cross_entropy.py tests/ops/test_linear_topk.py tests/ops/test_int8_tables.py \
	tests/ragged/test_along_rows.py tests/columns/test_recordings.py tests/distributed/test_tables.py
test-sanitized: .venv/test.installed build-sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0 \
		PADLESS_BACKEND=$(BUILD) $(PYTEST) -p sanitized --capture=sys $(SANITIZED_TESTS) $(ARGS)

build-sanitized: .venv/tools
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake -S . -B build/sanitized -G Ninja --log-level WARNING \
		-DCMAKE_BUILD_TYPE=None -DPADLESS_SANITIZE=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	MAKEFLAGS= $(BIN)/cmake --build build/sanitized --target $(BUILD)

lint: .venv/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: .venv/docs.installed
	$(BIN)/mkdocs build

bench: .venv/bench.installed
	$(BIN)/python -m padless.bench $(ARGS)

.venv/tools: $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(PIP) cmake ninja nanobind scikit-build-core
	touch $@

# An editable install with some extras. It builds in build/, so only what changed is compiled again.
.venv/%.installed: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable ".[$*]"
	touch $@
