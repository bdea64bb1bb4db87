# Every target does its own set-up, in .venv and build/. Downloads, models and llama-cpp-python's
# wheel are kept in $(CACHE), so a new checkout does not compile llama.cpp again.
PYTHON ?= python3
MODEL ?=
TEXT ?=
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvseq-build
PIN := $(shell sed -n 's/.*"llama-cpp-python==\([0-9.]*\)".*/\1/p' pyproject.toml)
BIN := .venv/bin
# CI, and QUICK=1, compile only what the tests need of llama.cpp, and optimize less: see cmake/quick.cmake.
QUICK ?= $(CI)
# Warnings are errors only where asked for: a user's compiler may have some that ours has not.
WERROR ?= $(CI)
WHEELS := $(CACHE)/$(if $(QUICK),quick-)wheels
QUICK_WHEEL = -Ccmake.define.LLAVA_BUILD=OFF -Ccmake.define.CMAKE_PROJECT_llama.cpp_INCLUDE="$(CURDIR)/cmake/quick.cmake"
NATIVE = $(shell find native fixtures tests bench -name '*.cpp' -o -name '*.h')
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-full compare bench lint format install sanitized fuzz server model-writer plain-server s3-server pin prerequisites clean

demo: install
	$(BIN)/python bench/demo.py $(if $(MODEL),"$(MODEL)")

test: install sanitized model-writer
	$(BIN)/pytest

test-full: install sanitized model-writer fuzz s3-server build/vulkan-sdk
	$(BIN)/pytest -m "full or not full"

INPUTS = $(if $(MODEL),--model "$(MODEL)") $(if $(TEXT),--text "$(TEXT)")
compare: install .venv/lint
	$(BIN)/python bench/compare.py $(INPUTS)

bench: install server plain-server .venv/lint
	$(BIN)/python bench/run.py $(INPUTS)
	$(BIN)/python bench/server.py $(INPUTS)
	$(BIN)/python bench/waits.py
	$(BIN)/python bench/lossless.py

# clang-tidy reads the sources in the batches that they are compiled in.
BATCHES = $(shell find build/wheel -name 'unity_*.cxx')
BATCHED = $(shell sed -n 's|.*include "$(CURDIR)/\(.*\)"|\1|p' $(BATCHES))
lint: install .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	printf '%s\n' $(BATCHES) $(filter-out $(BATCHED),$(filter %.cpp,$(NATIVE))) | \
		xargs -P "$$(getconf _NPROCESSORS_ONLN)" -n 1 $(BIN)/clang-tidy --quiet --config-file .clang-tidy -p build/wheel

format: .venv/lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

install: .venv/ready
	@echo "Building kvseq (a few minutes, the first time)"
	$(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/wheel -Ccmake.define.KVSEQ_DEVELOPER=ON \
		-Ccmake.define.KVSEQ_WERROR=$(if $(WERROR),ON,OFF) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON ".[pinned,server,shared]"

BUILD_SERVER = $(BIN)/cmake -DSITE="$$($(SITE))" -DQUICK="$(QUICK)"
server: install
	$(BUILD_SERVER) -DBUILD="$(CURDIR)/build/server" -P cmake/server.cmake
	mkdir -p build/bin
	ln -sf ../server/bin/llama-server build/bin/llama-server

model-writer: server
	$(BIN)/cmake --build build/server --target test-llama-archs

plain-server: .venv/ready
	$(BUILD_SERVER) -DBUILD="$(CURDIR)/build/plain-server" -DPLAIN=ON -P cmake/server.cmake

# The native tests again, through plain CMake, under AddressSanitizer and UndefinedBehaviorSanitizer.
SITE = $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'
CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 -DKVSEQ_DEVELOPER=ON \
	-DKVSEQ_WERROR=$(if $(WERROR),ON,OFF) -DCMAKE_PREFIX_PATH="$$($(SITE))" -DKVSEQ_LLAMA_LIB_DIR="$$($(SITE))/llama_cpp/lib"
sanitized: .venv/ready
	$(CONFIGURE) -B build/sanitized -DKVSEQ_SANITIZE=address,undefined
	$(BIN)/cmake --build build/sanitized --target kvseq-tests

# It needs clang with libFuzzer. A short run from the seeds alone; FUZZ=-max_total_time=600 is a long one.
FUZZ ?= -runs=20000
fuzz: .venv/ready
	CC=clang CXX=clang++ $(CONFIGURE) -B build/fuzz -DKVSEQ_SANITIZE=address,undefined,fuzzer-no-link
	$(BIN)/cmake --build build/fuzz --target fuzzers
	cd build/fuzz && rm -rf corpus && printf '%s\n' state chunk profile rans | xargs -P 2 -I NAME sh -c \
		'mkdir -p corpus/NAME && bin/fuzz-NAME -seed=1 -timeout=20 $(FUZZ) corpus/NAME 2>NAME.log && tail -n 1 NAME.log || \
		{ tail -n 40 NAME.log; exit 1; }'

# Programs for the tests, from conda-forge. Without the S3 server, its tests are skipped.
CONDA = micromamba create --quiet --yes --channel conda-forge --prefix
s3-server: build/tools
build/tools:
	$(CONDA) "$(CURDIR)/$@" seaweedfs=4.18 actionlint
# shaderc 2026.3 compiles a shader of ggml's that its own optimizer then refuses.
build/vulkan-sdk:
	$(CONDA) "$(CURDIR)/$@" shaderc=2025.3 libvulkan-headers spirv-headers

pin:
	sh cmake/pin.sh "$(PYTHON)" "$(VERSION)" "$(CACHE)"
	$(MAKE) test

prerequisites:
	@sh cmake/prerequisites.sh "$(PYTHON)" "$(MODEL)"

.venv/ready: pyproject.toml | prerequisites
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group build --group test
	@ls "$(WHEELS)"/llama_cpp_python-$(PIN)-*.whl >/dev/null 2>&1 || { \
		echo "Compiling llama-cpp-python $(PIN) (about ten minutes on two cores, once)"; \
		$(BIN)/pip wheel -v --no-deps -w "$(WHEELS)" $(if $(QUICK),$(QUICK_WHEEL) --no-cache-dir) llama-cpp-python==$(PIN) 2>&1 | \
			tee .venv/llama-cpp-python.log | \
			awk '/^ *\[[0-9]*0\/[0-9]+\]/ { print $$1; fflush() }'; \
		ls "$(WHEELS)"/llama_cpp_python-$(PIN)-*.whl || { tail -n 30 .venv/llama-cpp-python.log; exit 1; }; }
	$(BIN)/pip install --quiet "$(WHEELS)"/llama_cpp_python-$(PIN)-*.whl
	touch $@

.venv/lint: .venv/ready
	$(BIN)/pip install --quiet --group lint --group bench
	touch $@

clean:
	rm -rf build .venv
