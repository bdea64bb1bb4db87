# Every target does its own set-up, in .venv and build/. docs/development.md describes them.
PYTHON ?= python3
MODEL ?=
TEXT ?=
# CI, and QUICK=1, compile only what the tests need of llama.cpp, and optimize less: see cmake/quick.cmake.
QUICK ?= $(CI)
# Warnings are errors only where asked for: a user's compiler may have some that ours has not.
WERROR ?= $(CI)

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# With `make --jobs`, ninja would try to join make's job server, and print an error.
unexport MAKEFLAGS
PIN := $(shell sed -n 's/.*"llama-cpp-python==\([0-9.]*\)".*/\1/p' pyproject.toml)
SITE = $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'
NATIVE = $(shell find native fixtures tests bench -name '*.cpp' -o -name '*.h')

# What takes long to make is kept here, for any checkout: downloads, models, objects and llama-cpp-python's wheel.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvseq-build
# That wheel runs only on the kind of CPU that it was compiled on, and a cache or a checkout may move to another.
CPU := $(shell sh tools/cpu_key.sh)
WHEELS := $(CACHE)/wheels/$(CPU)$(if $(QUICK),-quick)
VENV := .venv/ready-$(CPU)
ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER := ccache
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CCACHE_DIR ?= $(CACHE)/ccache
export CCACHE_BASEDIR := $(CURDIR)
endif
# The second makes a batch name its sources by relative paths, so that another checkout finds its object in ccache.
CMAKE_OPTIONS = KVSEQ_DEVELOPER=ON CMAKE_UNITY_BUILD_RELOCATABLE=ON KVSEQ_WERROR=$(if $(WERROR),ON,OFF)

.PHONY: demo check test test-full test-newest test-programs compare bench lint format install server model-writer plain-server \
	sanitized thread-sanitized fuzz s3-server stock-server stock-servers other-llama-cpp-pythons pin prerequisites clean

demo: prerequisites
	@sh tools/demo.sh "$(PYTHON)" "$(MODEL)"

# ---- Checks ----

# Threads that spin while they wait would starve the other test's.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --dist worksteal
test-programs: install sanitized thread-sanitized model-writer

# Two builds at a time, so that one fills the cores while another configures or links.
check: .venv/lint
	$(MAKE) --jobs 2 lint test-programs
	$(PYTEST) -m "not full and not real_model"

test: test-programs
	$(PYTEST)

test-full: test-programs fuzz s3-server stock-servers other-llama-cpp-pythons build/vulkan-sdk
	$(PYTEST) -m "full or not full"

# The newest llama-server on conda-forge, and the newest llama-cpp-python.
test-newest: install
	rm -rf build/newest
	$(CONDA) "$(CURDIR)/build/newest/llama.cpp" "llama.cpp=*=cpu*"
	$(BIN)/pip install --quiet --no-deps --no-cache-dir --target build/newest/python -Ccmake.define.LLAVA_BUILD=OFF llama-cpp-python
	KVSEQ_TEST_LLAMA_SERVER="$(CURDIR)/build/newest/llama.cpp/bin/llama-server" \
	KVSEQ_TEST_LLAMA_CPP_PYTHON="$(CURDIR)/build/newest/python" \
		$(PYTEST) tests/serve tests/python/test_other_versions.py

# mypy and clang-tidy skip what has not changed since it passed. The others take a second for everything.
lint: install .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir "$(CACHE)/mypy"
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python tools/tidy.py build/wheel --passed "$(CACHE)/clang-tidy"

format: .venv/lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

# ---- Benchmarks ----

INPUTS = $(if $(MODEL),--model "$(MODEL)") $(if $(TEXT),--text "$(TEXT)")
compare: install
	$(BIN)/python bench/run.py peers conversations recall growth --out build/results $(INPUTS)

bench: install server plain-server stock-server
	$(BIN)/python bench/run.py $(SECTIONS)

# ---- Builds ----

install: $(VENV)
	@echo "Building kvseq (a few minutes, the first time)"
	$(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/wheel \
		$(addprefix -Ccmake.define.,$(CMAKE_OPTIONS) CMAKE_EXPORT_COMPILE_COMMANDS=ON) ".[pinned,server,shared]"

BUILD_SERVER = $(BIN)/cmake -DSITE="$$($(SITE))" -DQUICK="$(QUICK)"
server: install
	$(BUILD_SERVER) -DBUILD="$(CURDIR)/build/server" -P cmake/server.cmake
	mkdir -p build/bin
	ln -sf ../server/bin/llama-server build/bin/llama-server

model-writer: server
	$(BIN)/cmake --build build/server --target test-llama-archs

plain-server: $(VENV)
	$(BUILD_SERVER) -DBUILD="$(CURDIR)/build/plain-server" -DPLAIN=ON -P cmake/server.cmake

# The native tests again, through plain CMake: all under AddressSanitizer and UndefinedBehaviorSanitizer, and those of
# the cache's policy under ThreadSanitizer.
CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None $(addprefix -D,$(CMAKE_OPTIONS)) \
	-DCMAKE_PREFIX_PATH="$$($(SITE))" -DKVSEQ_LLAMA_LIB_DIR="$$($(SITE))/llama_cpp/lib"
sanitized: $(VENV)
	$(CONFIGURE) -B build/sanitized -DKVSEQ_SANITIZE=address,undefined
	$(BIN)/cmake --build build/sanitized --target kvseq-tests

thread-sanitized: $(VENV)
	$(CONFIGURE) -B build/threads -DKVSEQ_SANITIZE=thread
	$(BIN)/cmake --build build/threads --target kvseq-policy-tests

# It needs clang with libFuzzer. A short run from the seeds alone; FUZZ=-max_total_time=600 is a long one.
FUZZ ?= -runs=20000
fuzz: $(VENV)
	CC=clang CXX=clang++ $(CONFIGURE) -B build/fuzz -DKVSEQ_SANITIZE=address,undefined,fuzzer-no-link
	$(BIN)/cmake --build build/fuzz --target fuzzers
	cd build/fuzz && rm -rf corpus && printf '%s\n' state chunk profile rans | xargs -P 2 -I NAME sh -c \
		'mkdir -p corpus/NAME && bin/fuzz-NAME -seed=1 -timeout=20 $(FUZZ) corpus/NAME 2>NAME.log && tail -n 1 NAME.log || \
		{ tail -n 40 NAME.log; exit 1; }'

# ---- Set-up ----

# Programs for the tests, from conda-forge. Without the S3 server, its tests are skipped.
CONDA = micromamba create --quiet --yes --channel conda-forge --prefix
s3-server: build/tools
build/tools:
	$(CONDA) "$(CURDIR)/$@" seaweedfs=4.18 actionlint
# Unpatched builds of llama-server, for `kvseq serve`. Without 9222, its tests use the patched one with the cache off.
stock-server: build/llama.cpp-9222
stock-servers: $(addprefix build/llama.cpp-,5649 7126 8224 9222) plain-server
build/llama.cpp-%:
	$(CONDA) "$(CURDIR)/$@" "llama.cpp=$*=cpu*"
# shaderc 2026.3 compiles a shader of ggml's that its own optimizer then refuses.
build/vulkan-sdk:
	$(CONDA) "$(CURDIR)/$@" shaderc=2025.3 libvulkan-headers spirv-headers

pin:
	sh tools/pin.sh "$(PYTHON)" "$(VERSION)" "$(CACHE)"
	$(MAKE) test

prerequisites:
	@sh tools/prerequisites.sh "$(PYTHON)" "$(MODEL)"

# Neither pip's cache nor ccache knows what CPU an earlier build of the wheel was for, so it is built without them.
QUICK_WHEEL = -Ccmake.define.LLAVA_BUILD=OFF -Ccmake.define.CMAKE_PROJECT_llama.cpp_INCLUDE="$(CURDIR)/cmake/quick.cmake"
WHEEL = "$(WHEELS)"/llama_cpp_python-$(PIN)-*.whl
$(VENV): pyproject.toml | prerequisites
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group build --group test
	@ls $(WHEEL) >/dev/null 2>&1 || { \
		echo "Compiling llama-cpp-python $(PIN) (about ten minutes on two cores, once)"; \
		CCACHE_DISABLE=1 $(BIN)/pip wheel -v --no-deps --no-cache-dir -w "$(WHEELS)" $(if $(QUICK),$(QUICK_WHEEL)) \
			llama-cpp-python==$(PIN) 2>&1 | tee .venv/llama-cpp-python.log | \
			awk '/^ *\[[0-9]*0\/[0-9]+\]/ { print $$1; fflush() }'; \
		ls $(WHEEL) || { tail -n 30 .venv/llama-cpp-python.log; exit 1; }; }
	$(BIN)/pip install --quiet --force-reinstall --no-deps $(WHEEL)
	$(BIN)/pip install --quiet $(WHEEL)
	echo "$(CURDIR)/fixtures" > "$$($(SITE))/kvseq-fixtures.pth"
	rm -f .venv/ready-*
	touch $@

# The oldest version that `attach` supports, and one from halfway to the pin.
other-llama-cpp-pythons: $(addprefix build/llama-cpp-python-,0.3.16 0.3.27)
build/llama-cpp-python-%: | $(VENV)
	ls "$(WHEELS)"/llama_cpp_python-$*-*.whl || CCACHE_DISABLE=1 $(BIN)/pip wheel --quiet --no-deps --no-cache-dir \
		-w "$(WHEELS)" $(QUICK_WHEEL) '-Ccmake.define.KVSEQ_UNBATCHED=gemma4.cpp;llama-kv-cache.cpp' llama-cpp-python==$*
	$(BIN)/pip install --quiet --no-deps --target $@ "$(WHEELS)"/llama_cpp_python-$*-*.whl

.venv/lint: $(VENV)
	$(BIN)/pip install --quiet --group lint
	touch $@

clean:
	rm -rf build .venv
