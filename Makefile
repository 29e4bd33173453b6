PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lint test test-quick test-slow bench gpu-check

SUPPORTED := -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))'

# An environment that is broken, or of a Python that featviz doesn't run on, is made again.
.PHONY: environment
environment:
	@$(BIN)/python $(SUPPORTED) 2>/dev/null || { \
	  $(PYTHON) $(SUPPORTED) || { \
	    echo "featviz needs Python 3.10 to 3.13, and $(PYTHON) is $$($(PYTHON) -V 2>&1)."; \
	    echo "Name another: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }; \
	  $(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 1; }; }

# A stamp for each set of extras, so that pip runs again only when pyproject.toml changes.
# Only the few modules that are used get compiled, when they are first imported.
unexport PYTHONDONTWRITEBYTECODE
.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml | environment
	$(BIN)/python -m pip install --quiet --no-compile --editable '.$(if $(filter base,$*),,[$*])'
	touch $@

demo: .venv/has-base
	@$(BIN)/python -m featviz layer=conv2,conv3,conv4 channel=0-1 && \
	  $(BIN)/python -m featviz channel=goldfish,toucan,monarch,strawberry,mushroom,daisy || { \
	  echo "ResNet-18 could not be drawn, so the demo falls back to the embedded model, glyphs."; \
	  $(BIN)/python -m featviz model=glyphs layer=all channel=0-7; }

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A third worker fills the time that the others spend waiting for browsers and launchers.
# glibc keeps the memory of freed tensors, which it would otherwise fault in again at each pass.
PYTEST := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 \
  $(BIN)/python -m pytest -n 3 --dist worksteal

test: lint
	$(PYTEST)

test-quick: lint
	HF_HUB_OFFLINE=1 $(PYTEST) -m 'not (slow or downloads or lengthy)'

test-slow: .venv/has-test .venv/has-ray
	$(BIN)/python -m pytest -m slow

gpu-check: .venv/has-test
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.compare $(ARGS)
