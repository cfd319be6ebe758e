# Each target sets up what it needs in .venv and .tools, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-newest lint clean

demo: .venv/base
	$(BIN)/shardflow demo

test: .venv/test .tools/torchdata-0.9
	scripts/get-s3-server
	$(BIN)/pytest --numprocesses 2 $(ARGS)

# The newest release of every library, under the Python that NEWEST names.
NEWEST ?= $(PYTHON)
test-newest: .venv/test .tools/torchdata-0.9
	scripts/get-s3-server
	$(NEWEST) -m venv .tools/newest
	.tools/newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[test]'
	SHARDFLOW_TORCHDATA_PYTHON=$(abspath $(BIN))/python .tools/newest/bin/pytest --numprocesses 2 $(ARGS)

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf .venv .tools

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/test: .venv/base
	$(INSTALL) --editable '.[test]'
	touch $@

# The last torchdata with DataLoader2, as an oracle. It runs in processes of its own.
# It has no wheel for newer Pythons, and runs on them without its one extension, which reads S3.
.tools/torchdata-0.9: | .venv/base
	$(BIN)/python -m pip install --quiet --no-deps --python-version 3.11 --target $@ torchdata==0.9.0
	rm -f $@/torchdata/_torchdata.so
