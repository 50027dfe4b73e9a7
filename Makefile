PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-slow test-cluster lint bench

install: .venv/installed

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/qmtl fit --config demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 -m slow

# On a real SLURM cluster of four hosts. It needs root, and Debian's slurm-wlm, munge and iproute2. ONLY picks tests, as -k does.
test-cluster: install
	PATH="$$PATH:/usr/sbin" tests/cluster.sh $(BIN)/pytest tests/test_cluster.py -k "$(ONLY)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Time only on a quiet machine. ONLY="layers tuning" picks parts.
bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)
