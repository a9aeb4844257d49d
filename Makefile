# Needs Python 3.11 or later, make and g++. Everything else is installed into .venv, as uv.lock pins it.

PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(shell find anyshape test -name '*.[ch]pp' -o -name '*.[ch]')

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
# Many tests start an interpreter, which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format clean

demo: .venv/ready  # compile the bundled model once, check it at many shapes, and time it
	$(BIN)/anyshape compile demo
	$(BIN)/anyshape verify demo
	$(BIN)/anyshape perf demo --dim batch=1 --sweep seq=1:512 -n 50

test: lint  # NumPy's own threads would only fight the two workers for the cores
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf .venv .tools dist .hypothesis .*_cache

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "uv>=0.13"

# --inexact keeps uv itself, and the system's certificates serve networks that have an authority of their own.
.venv/ready: pyproject.toml uv.lock | $(BIN)/uv
	VIRTUAL_ENV= UV_PROJECT_ENVIRONMENT=.venv $(BIN)/uv sync --quiet --frozen --inexact --system-certs \
		--python $(BIN)/python --extra amd --extra nvidia
	touch $@
