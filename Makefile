PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

C_SOURCES := $(wildcard tntcomm/_native/*.[ch] bindings/*/*.[ch])
CUDA_SOURCES := $(wildcard cuda/*)
NATIVE_TESTS := $(wildcard benchmarks/*.c tests/native/*.c* tests/gpu/stand_in/*.cc tests/gpu/stand_in/*.h)
CYTHON_SOURCES := $(shell find tntcomm -name '*.pyx' -o -name '*.px[di]')
GENERATED = build/cython/numpy-$(shell $(BIN)/python -c 'import numpy; print(numpy.__version__)')
WARNINGS := -Wall -Wextra -Werror -Itntcomm/_native -Icuda
SANITIZED_TESTS := algorithms arithmetic backlogs channels detector direct failures groups identity integers layouts matching \
	mismatches names p2p properties requests rooted_and_objects scatter shared_arrays shrink single_copy soak spares stalls ways
# More processes than a small machine has cores, as many tests mostly sleep.
PYTEST := $(BIN)/pytest --numprocesses 4
TOX := $(BIN)/tox run
TEST_PACKAGES := $(VENV)/group-test $(VENV)/group-tf $(VENV)/group-cuda

# Or each of the tests' hundreds of ranks would compile the Python sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build packages demo test test-slow test-matrix test-all test-address test-thread test-gpu \
	bench docs lint lint-python lint-native format clean

# Installing builds too, which only a second make can notice.
build: $(VENV)/installed
	@$(MAKE) --silent $(VENV)/built

packages: build $(TEST_PACKAGES) $(VENV)/group-lint $(VENV)/group-docs $(VENV)/group-matrix
	$(TOX) -m ci --notest

demo: build
	$(BIN)/tntcomm run -n 2 examples/kmeans.py

test test-slow: export EXAMPLES ?= 30
test: build $(TEST_PACKAGES)
	$(PYTEST)

test-slow: build $(TEST_PACKAGES)
	$(PYTEST) -m 'slow and not exhaustive'

test-matrix: build $(VENV)/group-matrix
	$(TOX) -m ci

test-all: docs test-address test-thread $(VENV)/group-matrix
	$(TOX)

test-address: SANITIZE = -fsanitize=address,undefined -fno-sanitize-recover=all
test-address: RUNTIME = libasan.so
test-thread: SANITIZE = -fsanitize=thread -Wno-tsan
test-thread: RUNTIME = libtsan.so

# A rank that is meant to die would hide a report, so reports go to files. Freed memory is held
# back here, and the sanitizer has memory of its own, so the use of memory is not tested.
test-address test-thread: test-%: build $(VENV)/group-test
	CFLAGS='$(SANITIZE)' LDFLAGS='$(SANITIZE)' $(BIN)/python setup.py --quiet \
		build --build-base build/$* --build-lib build/$*/lib
	rm -rf build/$*/report.*
	export PYTHONPATH=$(CURDIR)/build/$*/lib EXAMPLES=30 UCX_MEM_EVENTS=no \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=64:log_path=$(CURDIR)/build/$*/report \
		UBSAN_OPTIONS=log_path=$(CURDIR)/build/$*/report \
		TSAN_OPTIONS=ignore_noninstrumented_modules=1:log_path=$(CURDIR)/build/$*/report \
		LD_PRELOAD=$$($(CC) -print-file-name=$(RUNTIME)) && \
	$(BIN)/python -P -c 'import tntcomm; assert "/build/$*/" in tntcomm.__file__' && \
	$(PYTEST) -m 'not exhaustive' $(wildcard $(SANITIZED_TESTS:%=tests/*/test_%.py)) \
		-k "not leave_no_memory and not hold_one_copy and not very_many"
	! cat build/$*/report.* 2>/dev/null

test-gpu: export EXAMPLES ?= 30
test-gpu: export NCCL_DEBUG ?= WARN
test-gpu: export TEST_GPU = $(if $(STAND_IN),0,1)
test-gpu:
	$(if $(STAND_IN),,$(PYTHON) -c 'import cupy; cupy.cuda.Device().synchronize()')
	$(PYTHON) -m venv --clear --without-pip .venv-gpu
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), "$(CURDIR)", sep="\n")' \
		> "$$(echo .venv-gpu/lib/python*)/site-packages/installed.pth"
	ln -s "$$($(PYTHON) -c 'import nvidia; print(nvidia.__path__[0])')" \
		.venv-gpu/lib/python*/site-packages/ || echo "NVIDIA's libraries must be the system's"
	$(if $(WHEELS),$(PYTHON) -m pip --python .venv-gpu install --no-index --find-links $(WHEELS) mpich)
	.venv-gpu/bin/python setup.py --quiet build_ext --inplace
	.venv-gpu/bin/python tests/gpu/stages.py $(STAGES)

bench: build $(VENV)/group-test $(VENV)/group-tf $(VENV)/group-matrix
	$(TOX) -m peers
	$(BIN)/python benchmarks/speed.py --plot docs/speed.png
	.tox/peer-frameworks/bin/python benchmarks/torch_speed.py
	.tox/peer-frameworks/bin/python benchmarks/torch_calls.py
	.tox/peer-jax/bin/python benchmarks/jax_speed.py
	$(BIN)/python benchmarks/recovery_speed.py

docs: build $(VENV)/group-docs $(VENV)/group-tf
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

lint: lint-native lint-python

lint-python: build $(VENV)/group-lint $(VENV)/group-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --ignore-missing-stub --mypy-config-file pyproject.toml \
		$(subst /,.,$(basename $(shell find tntcomm -name '*.pyi' -not -path '*/torch/*')))
	$(BIN)/python tools/check_imports.py tntcomm

lint-native: build $(VENV)/group-lint
	PATH="$(CURDIR)/$(BIN):$$PATH" cython-lint $(CYTHON_SOURCES)
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES) $(CUDA_SOURCES) $(NATIVE_TESTS)
	$(CC) $(WARNINGS) -std=c11 -O2 -shared -fPIC -o build/warned.so $(filter %.c,$(C_SOURCES))
	$(CC) $(WARNINGS) -fsyntax-only -DNPY_NO_DEPRECATED_API=NPY_1_22_API_VERSION \
		$$($(BIN)/python -c 'import numpy, sysconfig; \
			print("-I", numpy.get_include(), "-I", sysconfig.get_path("include"))') \
		$(patsubst %.pyx,$(GENERATED)/%.c,$(filter %.pyx,$(CYTHON_SOURCES)))

format: $(VENV)/group-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_SOURCES) $(CUDA_SOURCES) $(NATIVE_TESTS)

clean:
	rm -rf build dist .venv .venv-gpu .tox *.egg-info
	find tntcomm -name '*.so' -delete

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	$(PIP) --group build --group quick
	$(PIP) --no-build-isolation --editable '.[mpich]'
	touch $@ $(VENV)/built

$(VENV)/built: setup.py cuda/arguments.h $(C_SOURCES) $(CYTHON_SOURCES) | $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

$(VENV)/group-cuda: $(VENV)/installed
	$(PIP) $$($(BIN)/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["cuda13"])')
	touch $@

$(VENV)/group-%: $(VENV)/installed
	$(PIP) --group $*
	touch $@
