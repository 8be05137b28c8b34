PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# Two processes share the cores, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo test test-fast test-slow lint reference bench

# The study of docs/study.md, on synthetic interviews.
demo: .venv/.installed
	$(BIN)/embedstore run data/clinic/study.toml
	$(BIN)/embedstore predict "$$(ls -dt demo/clinic.store/runs/train-* | head -1)" \
	  data/clinic/new --interviewer data/clinic/interviewer.ogg --pattern '{speaker}/visit{visit}.ogg'

test: lint test-fast

test-fast: .venv/.installed
	$(PYTEST) -m 'not slow'

test-slow: .venv/.installed
	$(PYTEST) -m slow --durations 10

reference: .venv/.installed
	$(BIN)/python scripts/generate_reference.py

# Takes about three hours on two cores, and rewrites the table in docs/benchmarks.md.
bench: .venv/.installed .venv-peers/.installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	set -e; for name in $$(cd benchmarks && ../$(BIN)/python -c 'import timing; print(*timing.SCRIPTS)'); \
	do $(BIN)/python benchmarks/$$name.py --write; done

.venv-peers/.installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet nkululeko torch torchaudio torchcodec
	touch $@

# mypy does not follow the mapping of cli/ and heads/ into the package, so it reads a built tree.
lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/tree .
	cd build/tree && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache embedstore

.venv/.installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
