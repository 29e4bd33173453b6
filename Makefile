PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench gpu-check

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each set of extras, so that pip runs again only when pyproject.toml changes.
.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@

demo: .venv/has-base
	@$(BIN)/python -m featviz task=circuits channel=goldfish || { \
	  echo "ResNet-18 could not be drawn, so the demo falls back to the embedded model, glyphs."; \
	  $(BIN)/python -m featviz model=glyphs task=circuits channel=A; }

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: .venv/has-test .venv/has-submitit .venv/has-ray
	$(BIN)/python -m pytest -m slow

gpu-check: .venv/has-test
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.compare $(ARGS)
