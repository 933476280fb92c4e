PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lab export outputs docs check-docs bench lock

demo: .venv/ready
	$(BIN)/python -m bragi dogs

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lab: .venv/ready
	$(BIN)/jupyter lab nbs/guides/tour.ipynb --ServerApp.root_dir=.

export: .venv/ready
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Run notebooks, slow cells included, and save what they print: make outputs NB=nbs/guides/tour.ipynb
NB ?= nbs
outputs: export
	$(BIN)/nbdev-test --save --flags slow --n-workers 0 --cell-timeout 7200 $(NB)
	$(BIN)/nbdev-clean

docs: .venv/ready
	$(BIN)/python .ci/docs.py

check-docs: .venv/ready
	$(BIN)/python .ci/docs.py --check

# The engines are timed against llama.cpp, which takes some minutes to compile the first time.
bench: .venv/ready
	$(BIN)/python -m pip install --quiet --constraint requirements.lock llama-cpp-python gguf
	$(BIN)/python -m bragi.evaluation.benchmark

.venv/ready: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("bragi needs Python 3.11 or newer: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	@echo "Installing bragi and its tools into .venv. The first time takes a few minutes."
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable ".[dev]" --config-settings editable_mode=compat
	touch $@

lock: .venv/ready
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -Eiv '^(nvidia-|cuda-|triton)' > requirements.lock
