PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
READY := .venv/.ready
RUNTIME := build/.runtime

.PHONY: runtime demo test test-long lint bench conformance gpu-check soak install-check

# torch goes first, so that no other package pulls in a different build of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

runtime: $(RUNTIME)

$(RUNTIME): $(READY) setup.py $(shell find csrc/shared csrc/runtime -type f)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

demo: $(RUNTIME)
	$(BIN)/python examples/demo.py $(DEVICE)

test: $(RUNTIME)
	$(BIN)/pytest -n auto --dist worksteal -m "not long" $(ARGS)

test-long: $(RUNTIME)
	$(BIN)/pytest -n auto --dist worksteal -m long $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(RUNTIME)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

conformance: $(RUNTIME) $(if $(ARGS),,test-long)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m tests.conformance --device $(DEVICE) --write-table $(ARGS)

soak: $(RUNTIME)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m benchmarks.soak $(ARGS)

install-check:
	PYTHON=$(PYTHON) tests/check_install.sh $(ARGS)

gpu-check: $(RUNTIME)
	$(BIN)/python -m tests.gpu_check $(ARGS)
