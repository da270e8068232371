# These install what they need into .venv. `make demo PYTHON=python` uses your own environment.
PYTHON ?= .venv/bin/python
ifeq ($(origin PYTHON),file)
RUNTIME = .venv/requirements.installed
DEV = .venv/requirements-dev.installed
RUNTIMES = $(patsubst tests/runtimes/%.txt,.venv/runtimes/%.installed,$(wildcard tests/runtimes/*.txt))
endif

.PHONY: demo test test-slow lint

demo: $(RUNTIME)
	$(PYTHON) train_search.py --preset demo

test: $(DEV)
	$(PYTHON) -m pytest -n 2 --dist worksteal -m "not slow"

# The tests that imitate a GPU, install the package, or start a new Python or torchrun.
test-slow: $(DEV) $(RUNTIMES)
	$(PYTHON) -m pytest -n 2 --dist worksteal -m slow

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# The programs in which the tests run an export. Their versions conflict, so each has a folder.
.venv/runtimes/%.installed: tests/runtimes/%.txt | $(DEV)
	.venv/bin/python -m pip install --no-deps --upgrade --target .venv/runtimes/$* -r $<
	mkdir -p .venv/runtimes && touch $@

.venv/%.installed: %.txt requirements.txt
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/python -m pip install -r $<
	touch $@
