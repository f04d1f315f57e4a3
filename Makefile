PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-long lint bench conformance gpu-check soak install-check

# torch goes first, so that no other package pulls in a different build of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py $(DEVICE)

test: $(READY)
	$(BIN)/pytest -n auto --dist worksteal -m "not long" $(ARGS)

test-long: $(READY)
	$(BIN)/pytest -n auto --dist worksteal -m long $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

conformance: $(READY) $(if $(ARGS),,test-long)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m tests.conformance --device $(DEVICE) --write-table $(ARGS)

soak: $(READY)
	-$(BIN)/eagerbackend warmup
	$(BIN)/python -m benchmarks.soak $(ARGS)

install-check:
	PYTHON=$(PYTHON) tests/check_install.sh $(ARGS)

gpu-check: $(READY)
	$(BIN)/python -m tests.gpu_check $(ARGS)
