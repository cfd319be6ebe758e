# Each target sets up what it needs in .venv and .tools, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint clean

demo: .venv/base
	$(BIN)/shardflow demo

test: .venv/test .tools/torchdata-0.9
	scripts/get-s3-server
	$(BIN)/pytest --numprocesses 2 $(ARGS)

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
# It has no wheel for this Python, and runs without its one extension, which reads S3, and one pipe that torch removed.
.tools/torchdata-0.9: | .venv/base
	$(BIN)/python -m pip install --quiet --no-deps --python-version 3.11 --target $@ torchdata==0.9.0
	rm -f $@/torchdata/_torchdata.so
	sed -i.orig /RoutedDecoder/d $@/torchdata/datapipes/iter/__init__.py
