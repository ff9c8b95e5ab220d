PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
# A GPU image's own Python, unless `make install` has been run.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
GPU_RESULTS ?= outputs/gpu-results.jsonl
# `make gpu-wheels` fills this folder for the GPU image's version of Python. `make gpu-test` uses it if it exists.
WHEELS ?= wheels
GPU_PYTHON_VERSION ?= 3.12
CARRIED := $(abspath outputs/carried)

.PHONY: install demo lint config-docs test-fast pytest gpu-rehearsal test test-lowest gpu-wheels gpu-test test-llama-cpp soak sweep-models bench tile-table check-tile-table

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tune run tt_ext/kd_distributed --config cpu_360M_to_135M output_dir=outputs/demo_$$(date +%Y%m%d_%H%M%S)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

config-docs: install
	$(BIN)/python -m tools.config_reference

# For everyday work: the losses, data, config and one-process training, with no launch and no simulation.
FAST_TESTS := tests/config tests/data tests/formats tests/losses tests/training/test_objective.py \
	--ignore tests/data/test_trl_templates.py --ignore tests/losses/test_triton_compiles.py

test-fast: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile $(FAST_TESTS)

# tests/conftest.py puts the slow files first. xdist's own order would leave them to the end, where a core idles.
pytest: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m 'not gpu and not soak'

gpu-rehearsal: install
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 $(BIN)/pytest -q -n 2 --dist loadfile tests/gpu --results outputs/gpu-rehearsal.jsonl

test: lint pytest gpu-rehearsal

test-torch%:
	$(MAKE) pytest gpu-rehearsal VENV=.venv-torch$* PINS="'torch==$*.*' $(NUMPY_PIN)"

# The interpreter of torch 2.11's Triton needs an older numpy.
test-torch2.11: NUMPY_PIN = 'numpy<2.4'

# The lower bounds of pyproject.toml. tests/config/test_bounds.py checks that the two agree.
test-lowest:
	$(MAKE) pytest gpu-rehearsal VENV=.venv-lowest PINS='--constraint tests/lowest-versions.txt'

gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --no-deps --requirement tests/gpu/wheels.txt \
		--only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64

$(CARRIED): $(wildcard $(WHEELS)/*.whl)
	rm -rf $@
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $^

gpu-test: $(if $(wildcard $(WHEELS)/*.whl),$(CARRIED))
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU. Without one, run make gpu-rehearsal.")'
	PYTHONPATH="$$PWD:$(if $^,$^:)$$PYTHONPATH" $(GPU_PYTHON) -m pytest -v tests/gpu --results $(GPU_RESULTS)

soak: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m soak
	CUDA_VISIBLE_DEVICES= $(BIN)/python tests/soak/soak.py $(if $(SEED),--seed $(SEED))

# Installs conda-forge's llama.cpp with micromamba, unless LLAMA_CPP names a prefix that has it. Downloads three models.
LLAMA_CPP ?= outputs/llama-cpp

$(LLAMA_CPP)/bin/llama-server:
	micromamba create -y -p $(abspath $(LLAMA_CPP)) -c conda-forge 'llama.cpp=*=cpu*'

test-llama-cpp: install $(LLAMA_CPP)/bin/llama-server
	CUDA_VISIBLE_DEVICES= LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(BIN)/pytest -q -s tests/teacher/real_llama_cpp.py

# TYPES="gemma2 lfm2" checks only those, and leaves the table in docs/models.md as it is.
sweep-models: install
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tools.sweep_models $(TYPES)

bench: install
	@test -n "$(DATA)" || { echo "Name GSM8K's train.jsonl: make bench DATA=FILE"; exit 1; }
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks "$(DATA)" $(if $(ONLY),--only $(ONLY))

tile-table: install
	$(BIN)/python -m tools.tile_table write

check-tile-table: install
	$(BIN)/python -m tools.tile_table check
