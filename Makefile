PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv/.peers
RUNTIME := build/.runtime
DRIVERS := build/drivers/.ready

.PHONY: runtime demo test-quick test test-without-matcher test-long lint
.PHONY: drivers bench conformance gpu-check soak install-check
.PHONY: wheels test-windows test-arm test-torches

# torch goes first, so that no other package pulls in a different build of it. The runtime's
# compiler stays in the environment, where it keeps its C++ library between builds.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet -c constraints.txt --upgrade setuptools pybind11 ziglang
	$(BIN)/pip install --quiet -c constraints.txt --no-build-isolation -e '.[dev]'
	touch $@

runtime: $(RUNTIME)

$(RUNTIME): $(READY) setup.py $(shell find csrc/shared csrc/runtime -type f)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# The tests of cooperative matrices are skipped without these. It takes micromamba and Debian's apt.
drivers: $(DRIVERS)

$(DRIVERS): tests/install_drivers.sh
	$< $(@D)
	touch $@

demo: $(RUNTIME)
	$(BIN)/python examples/demo.py $(DEVICE)

test-quick: $(RUNTIME)
	EAGERBACKEND_FAST_PATH=0 $(BIN)/pytest -m quick $(ARGS)

test: $(RUNTIME)
	$(BIN)/pytest -n auto --dist worksteal -m "not long" $(ARGS)

# The tests of what the matcher takes from Python: calls, keys, draws, reads and checks of indices.
MATCHED := api/test_api.py frontend/test_indexing.py frontend/test_kernel_random.py \
	ops/test_cpu_indexing.py programs/test_field.py schedule/test_fusion.py

test-without-matcher: $(RUNTIME)
	EAGERBACKEND_FAST_PATH=0 $(BIN)/pytest -n auto --dist worksteal -m "not long and not quick" \
		$(addprefix tests/,$(MATCHED)) $(ARGS)

test-long: $(RUNTIME)
	$(BIN)/pytest -n auto --dist worksteal -m long $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Without the peers, their columns say that they are not installed.
$(PEERS): $(READY)
	$(BIN)/pip install --quiet -c constraints.txt --no-build-isolation -e '.[bench]' && touch $@ || true

bench: $(RUNTIME) $(PEERS)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

conformance: $(RUNTIME) $(if $(ARGS),,test-long)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m tests.conformance --device $(DEVICE) --write-table $(ARGS)

soak: $(RUNTIME)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m benchmarks.soak $(ARGS)

install-check:
	PYTHON=$(PYTHON) tests/check_install.sh

wheels: $(READY)
	tools/build_wheels.sh dist

test-windows test-arm test-torches: test-%: $(RUNTIME)
	tests/ports/$*.sh $(ARGS)

gpu-check: $(RUNTIME)
	$(BIN)/python -m tests.gpu_check $(ARGS)
