# Each target installs what it needs into $(VENV). PYTHON selects the interpreter, and ARGS is passed to the command.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ifdef UV # the path of uv, which installs several times faster than pip
PIP_INSTALL := $(UV) pip install --quiet --python $(BIN)/python
else
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
endif
TOOLS := $(CURDIR)/.tools
export PATH := $(PATH):$(TOOLS)/redis-server/bin
export NODE_PATH := $(TOOLS)/node_modules
# Tests and benchmarks start hundreds of interpreters, each of which would otherwise compile every module it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test test-all test-browser test-install lint bench soak build clean

demo: BUILD_OPTIONS := --linked-only
demo: build
	$(BIN)/python examples/million.py $(ARGS)

serve: build $(VENV)/run.installed
	$(BIN)/tickwheel serve --store timers.db $(ARGS)

# Many tests wait for timers or servers, so more processes than cores still help.
test: build $(VENV)/test.installed
	@scripts/require-program redis-server
	$(BIN)/python -m pytest -n 4 --dist worksteal -m "not browser and not free_threading" $(ARGS)

test-all:
	.ci/run --all

test-browser: build $(VENV)/dev.installed
	@scripts/require-program chromium
	$(BIN)/python -m pytest -m browser tests/service $(ARGS)

test-install: $(VENV)/dev.installed
	@scripts/require-program redis-server
	$(BIN)/python -m pytest -n 2 --dist loadgroup --timeout 900 tests/packaging/test_installation.py $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

bench: build $(VENV)/bench.installed
	@scripts/require-program redis-server
	@scripts/require-program npm
	@$(PIP_INSTALL) --no-deps arq==0.28.0
	@test -d $(NODE_PATH)/bullmq || npm install --silent --no-save --prefix $(TOOLS) bullmq@6.9.0 ioredis@6.2.0
	$(BIN)/python -m benchmarks $(ARGS)

soak: build $(VENV)/run.installed
	@scripts/require-program redis-server
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Extensions are built beside their sources and take precedence over them, so an uncompiled build deletes them.
build: $(VENV)/build.installed
	@test -x $(BIN)/tickwheel || TICKWHEEL_NO_COMPILE=1 $(PIP_INSTALL) --no-build-isolation --no-deps --editable .
ifeq ($(TICKWHEEL_NO_COMPILE),1)
	@find src -name '*.so' -delete
else
	@echo "Compiling the modules that changed. The first build takes under a minute."
	@$(BIN)/python setup.py --quiet build_ext --inplace $(BUILD_OPTIONS)
endif

$(VENV)/%.installed: $(wildcard requirements/*.txt) | $(BIN)/python
	$(PIP_INSTALL) --requirement requirements/$*.txt
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(if $(UV),--without-pip) $(VENV)

clean:
	rm -rf build dist src/*.egg-info
	find src -name '*.so' -delete
