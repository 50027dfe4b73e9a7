PYTHON ?= python3
BIN := .venv/bin
# With root and SLURM, the tests run beside a real two-node cluster. Otherwise those that need one are skipped.
CLUSTER := $(shell PATH="$$PATH:/usr/sbin"; command -v slurmctld >/dev/null && command -v munged >/dev/null \
	&& [ "$$(id -u)" = 0 ] && unshare --net true 2>/dev/null && echo tests/cluster.sh)

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/qmtl fit --config demo

test: install
	$(CLUSTER) $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Time only on a quiet machine. ONLY="layers tuning" picks parts.
bench: install
	$(BIN)/python -m benchmarks $(ONLY)
