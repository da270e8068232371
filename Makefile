# These install what they need into .venv. `make demo PYTHON=python` uses your own environment.
PYTHON ?= .venv/bin/python
ifeq ($(origin PYTHON),file)
RUNTIME = .venv/requirements.installed
DEV = .venv/requirements-dev.installed
endif

.PHONY: demo test test-slow lint

demo: $(RUNTIME)
	$(PYTHON) train_search.py --preset demo

test: $(DEV)
	$(PYTHON) -m pytest -n 2 --dist worksteal -m "not slow"

# The tests that imitate a GPU, install the package, or start a new Python or torchrun.
test-slow: $(DEV)
	$(PYTHON) -m pytest -n 2 --dist worksteal -m slow

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

.venv/%.installed: %.txt requirements.txt
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/python -m pip install -r $<
	touch $@
