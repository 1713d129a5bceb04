VERSION := $(file < .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: docs install search unit test lint benchmark gpu

install: $(INSTALLED)

# --clear, because a virtual environment of another Python version cannot be upgraded in place.
$(BIN)/pip$(VERSION):
ifdef PYTHON
	$(PYTHON) -m venv --clear .venv
else
	python=$$(bash scripts/obtain_python.sh $(VERSION)) && "$$python" -m venv --clear .venv
endif

$(INSTALLED): pyproject.toml $(BIN)/pip$(VERSION)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

search: $(INSTALLED)
	$(BIN)/python -m pipeline.search --space lmpnet $(ARGS)

unit: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto -m "not integration and not slow" $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile --no-loadscope-reorder $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python -m scripts.update_key_table

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[benchmark]'
	$(BIN)/python -m benchmarks.operation_counts
	$(BIN)/python -m benchmarks $(ARGS)

# Needs no install: it runs on any Python from 3.12 that has torch, torchvision, pyarrow and pytest.
# Its search also needs Ray, Optuna and MLflow, which scripts/build_offline_bundle.sh can pack.
gpu:
	$(or $(PYTHON),python3) -m benchmarks.gpu_report $(ARGS)
