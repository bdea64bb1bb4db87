# Every target does its own set-up, in .venv and build/. Downloads, models and llama-cpp-python's
# wheel are kept in $(CACHE), so a new checkout does not compile llama.cpp again.
PYTHON ?= python3
MODEL ?=
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvseq-build
PIN := $(shell sed -n 's/.*"llama-cpp-python==\([0-9.]*\)".*/\1/p' pyproject.toml)
BIN := .venv/bin
NATIVE = $(shell find native tests/native bench -name '*.cpp' -o -name '*.h')
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-full bench lint format install sanitized server plain-server prerequisites clean

demo: install
	$(BIN)/python bench/demo.py $(if $(MODEL),"$(MODEL)")

test: install sanitized server
	$(BIN)/pytest

test-full: install sanitized server
	$(BIN)/pytest -m "full or not full"

bench: install server plain-server .venv/lint
	$(BIN)/python bench/run.py $(if $(MODEL),--model "$(MODEL)")
	$(BIN)/python bench/server.py $(if $(MODEL),--model "$(MODEL)")

lint: install .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	printf '%s\n' $(filter %.cpp,$(NATIVE)) | xargs -P "$$(getconf _NPROCESSORS_ONLN)" -n 1 $(BIN)/clang-tidy --quiet -p build/wheel

format: .venv/lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

install: .venv/ready
	@echo "Building kvseq (a few minutes, the first time)"
	$(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/wheel -Ccmake.define.KVSEQ_DEVELOPER=ON \
		-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON ".[server,models]"

# CI, and `make server QUICK=1`, build in about half the time: see cmake/server.cmake.
QUICK ?= $(CI)
BUILD_SERVER = $(BIN)/cmake -DSITE="$$($(SITE))" -DQUICK="$(QUICK)"
server: install
	$(BUILD_SERVER) -DBUILD="$(CURDIR)/build/server" -P cmake/server.cmake
	mkdir -p build/bin
	ln -sf ../server/bin/llama-server build/bin/llama-server

plain-server: .venv/ready
	$(BUILD_SERVER) -DBUILD="$(CURDIR)/build/plain-server" -DPLAIN=ON -P cmake/server.cmake

# The native tests again, through plain CMake, under AddressSanitizer and UndefinedBehaviorSanitizer.
sanitized: .venv/ready
	$(BIN)/cmake -S . -B build/sanitized -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 \
		-DKVSEQ_DEVELOPER=ON -DKVSEQ_SANITIZE=address,undefined -DCMAKE_PREFIX_PATH="$$($(SITE))" \
		-DKVSEQ_LLAMA_LIB_DIR="$$($(SITE))/llama_cpp/lib" -DKVSEQ_WHEEL_LIB_DIR="$$($(SITE))/lib"
	$(BIN)/cmake --build build/sanitized --target kvseq-tests test-llama-archs
SITE = $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'

prerequisites:
	@sh cmake/prerequisites.sh "$(PYTHON)" "$(MODEL)"

.venv/ready: pyproject.toml | prerequisites
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group build --group test
	@ls "$(CACHE)"/wheels/llama_cpp_python-$(PIN)-*.whl >/dev/null 2>&1 || { \
		echo "Compiling llama-cpp-python $(PIN) (about ten minutes on two cores, once)"; \
		$(BIN)/pip wheel -v --no-deps -w "$(CACHE)/wheels" llama-cpp-python==$(PIN) 2>&1 | tee .venv/llama-cpp-python.log | \
			awk '/^ *\[[0-9]*0\/[0-9]+\]/ { print $$1; fflush() }'; \
		ls "$(CACHE)"/wheels/llama_cpp_python-$(PIN)-*.whl || { tail -n 30 .venv/llama-cpp-python.log; exit 1; }; }
	$(BIN)/pip install --quiet "$(CACHE)"/wheels/llama_cpp_python-$(PIN)-*.whl
	touch $@

.venv/lint: .venv/ready
	$(BIN)/pip install --quiet --group lint --group bench
	touch $@

clean:
	rm -rf build .venv
