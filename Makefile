# Each target makes its own virtual environment.
PYTHON ?= python3
SEED ?= 0

.PHONY: demo test lint

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py --seed $(SEED)

test: .venv-test/installed
	.venv-test/bin/pytest -n 2 --dist loadfile

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# The tests compare against transformers, on one known version of torch. Of trl they read only its chat templates.
.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet torch==2.13.0 --editable ".[parity,tensorboard,dev]"
	.venv-test/bin/pip install --quiet --no-deps trl==1.20.0
	touch $@
