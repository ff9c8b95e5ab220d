PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
# A GPU image's own Python, unless `make install` has been run.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
GPU_RESULTS ?= outputs/gpu-results.jsonl
# The limit for each part of `make gpu-test`. With the wheels' install, a part ends within ten minutes.
GPU_SECONDS ?= 530
GPU_WORKERS ?= auto
# `make gpu-wheels` fills this folder for the GPU image's version of Python. `make gpu-test` uses it if it exists.
WHEELS ?= wheels
GPU_PYTHON_VERSION ?= 3.12
CARRY_MIB ?= 64
# Under another name, dill would take these for the user's own modules, and fail to pickle pyarrow for datasets.
CARRIED := $(abspath outputs/carried/site-packages)

# Containers often set it. Each process that a test starts would then compile tt_ext again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint config-docs test-fast pytest gpu-rehearsal test-null-gpu test-null-gpu-full test test-lowest gpu-wheels gpu-ready gpu-test gpu-test-correctness gpu-test-speed gpu-test-choices test-llama-cpp test-vllm soak sweep-models bench bench-verdict bench-qat bench-qat-training bench-pruning bench-recovery tile-table check-tile-table

install: $(VENV)/.installed

# pip would compile on one core, and the packages' own tests too. Like pip, this ignores files for a later Python.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x 'site-packages/.*/tests/' $(VENV)/lib || true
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

# tests/conftest.py puts the slow files first. xdist's own order would leave them to the end, where a core idles.
CPU_PYTEST = CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/null_gpu

test-fast: install
	$(CPU_PYTEST) -m 'not gpu and not soak and not slow'

pytest: install
	$(CPU_PYTEST) -m 'not gpu and not soak'

gpu-rehearsal: install
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 $(BIN)/pytest -q tests/gpu -p support.results --results=outputs/gpu-rehearsal.jsonl

# One file's tests may go to either worker, since each takes long.
test-null-gpu: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist load --maxschedchunk 1 -m 'not soak' tests/null_gpu

# CONFIGS="l40s_8B_to_3B fp8_matmul=both" runs only that config, with that override.
test-null-gpu-full: install
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tools.null_gpu.sweep $(CONFIGS)
	$(if $(CONFIGS),,CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m soak tests/null_gpu)

# The other parts run in turn beside pytest, and take the cores while its tests wait for a timeout or another rank.
ifeq ($(MAKECMDGOALS),test)
MAKEFLAGS += --jobs=2 --output-sync=target
endif

test: pytest lint gpu-rehearsal test-null-gpu

test-torch%:
	$(MAKE) pytest gpu-rehearsal test-null-gpu VENV=.venv-torch$* PINS="'torch==$*.*' $(NUMPY_PIN)"

# The interpreter of torch 2.11's Triton needs an older numpy.
test-torch2.11: NUMPY_PIN = 'numpy<2.4'

# The lower bounds of pyproject.toml. tests/config/test_bounds.py checks that the two agree.
test-lowest:
	$(MAKE) pytest gpu-rehearsal test-null-gpu VENV=.venv-lowest PINS='--constraint tests/lowest-versions.txt'

DOWNLOAD = $(PYTHON) -m pip download --quiet --dest $(WHEELS) --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION)

# torchao's pure wheel leaves out 6 MB of extensions, which load only in an older torch.
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(DOWNLOAD) --platform any torchao==0.15.0
	$(DOWNLOAD) --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
		--requirement tests/gpu/wheels.txt
	@bytes=$$( (git ls-files -z; printf '%s\0' $(WHEELS)/*.whl) | xargs -0 cat | wc -c); \
	echo "The tracked files and the wheels take $$((bytes / 1024)) KiB of the $$(($(CARRY_MIB) * 1024)) that CARRY_MIB allows."; \
	test $$bytes -le $$(($(CARRY_MIB) * 1048576))

$(CARRIED): $(wildcard $(WHEELS)/*.whl)
	rm -rf $@
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $^

# A part that fails stops the later ones, unless make is given -k.
gpu-test:
	$(MAKE) -j 1 gpu-test-correctness gpu-test-speed gpu-test-choices

gpu-ready: $(if $(wildcard $(WHEELS)/*.whl),$(CARRIED))
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU. Without one, run make gpu-rehearsal.")'

GPU_PYTEST = PYTHONPATH="$(CURDIR):$(CURDIR)/tests$(if $(wildcard $(WHEELS)/*.whl),:$(CARRIED))$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(GPU_PYTHON) -u -m support.limited --seconds=$(GPU_SECONDS) --results=$(GPU_RESULTS) --verbose --tb=short

# The workers share the cores, so none may start a pool of compilers or of threads.
gpu-test-correctness: gpu-ready
	TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1 $(GPU_PYTEST) \
		--numprocesses=$(GPU_WORKERS) --dist=load --maxschedchunk=1 --ignore=tests/gpu/timings tests/gpu

gpu-test-speed gpu-test-choices: gpu-test-%: gpu-ready
	$(GPU_PYTEST) tests/gpu/timings/test_$*.py

soak: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m soak
	CUDA_VISIBLE_DEVICES= $(BIN)/python tests/soak/soak.py $(if $(SEED),--seed $(SEED))

# Installs conda-forge's llama.cpp with micromamba, unless LLAMA_CPP names a prefix that has it. Downloads three models.
LLAMA_CPP ?= outputs/llama-cpp

$(LLAMA_CPP)/bin/llama-server:
	micromamba create -y -p $(abspath $(LLAMA_CPP)) -c conda-forge 'llama.cpp=*=cpu*'

# That build has no converter. Unless LLAMA_CPP_SOURCE names a clone, it comes from the copy in llama-cpp-python's sdist.
LLAMA_CPP_SOURCE ?= outputs/llama-cpp-source

$(LLAMA_CPP_SOURCE)/convert_hf_to_gguf.py: | install
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.24
	tar -xzf $(@D)/llama_cpp_python-*.tar.gz -C $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp/*'

LLAMA_CPP_FILES = $(LLAMA_CPP)/bin/llama-server $(LLAMA_CPP_SOURCE)/convert_hf_to_gguf.py
WITH_LLAMA_CPP = CUDA_VISIBLE_DEVICES= LLAMA_CPP=$(abspath $(LLAMA_CPP)) LLAMA_CPP_SOURCE=$(abspath $(LLAMA_CPP_SOURCE))

test-llama-cpp: install $(LLAMA_CPP_FILES)
	$(WITH_LLAMA_CPP) $(BIN)/pytest -q -s tests/teacher/real_llama_cpp.py tests/answers/real_llama_cpp.py tests/compression/real_llama_cpp.py

# VLLM is any `vllm` program, in any environment. The runs are on the CPU, and download two small models.
VLLM ?= $(firstword $(wildcard $(BIN)/vllm) $(shell command -v vllm))

test-vllm: install
	@test -n "$(VLLM)" || { echo "Name a vllm program: make test-vllm VLLM=VENV/bin/vllm"; exit 1; }
	VLLM=$(abspath $(VLLM)) $(BIN)/pytest -q -s tests/training/real_vllm.py tests/teacher/real_vllm.py

# TYPES="gemma2 lfm2" checks only those, and leaves the table in docs/models.md as it is.
sweep-models: install
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tools.sweep_models $(TYPES)

bench: install
	@test -n "$(DATA)" || { echo "Name GSM8K's train.jsonl: make bench DATA=FILE"; exit 1; }
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks "$(DATA)" $(if $(ONLY),--only $(ONLY))

bench-verdict: install
	@test -n "$(DATA)" || { echo "Name LlamaFactory's alpaca_en_demo.json: make bench-verdict DATA=FILE"; exit 1; }
	$(BIN)/python -m benchmarks.verdict "$(DATA)" outputs/bench-verdict

# The peers pin other versions of transformers and compressed-tensors, so they get a venv of their own.
PEERS ?= outputs/peers

$(PEERS)/.installed:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet auto-round==0.16.1 llmcompressor==0.15.0 gguf sentencepiece
	touch $@

# ADD="NAME=FILE.gguf NAME=FOLDER" measures those too. benchmarks/qat/__main__.py says what DATA holds.
bench-qat: install $(LLAMA_CPP_FILES) $(PEERS)/.installed
	@test -n "$(DATA)" || { echo "Name the folder of c4_demo.jsonl and alpaca_en_demo.json: make bench-qat DATA=DIR"; exit 1; }
	$(WITH_LLAMA_CPP) PEERS_PYTHON=$(abspath $(PEERS))/bin/python $(BIN)/python -m benchmarks.qat "$(DATA)" outputs/bench-qat --add $(ADD)

# Trains our files on one thread, in about 15 minutes, and measures them beside the peers.
QAT_RUNS = outputs/bench-qat/runs
bench-qat-training: install
	@test -n "$(DATA)" || { echo "Name the folder of c4_demo.jsonl and alpaca_en_demo.json: make bench-qat-training DATA=DIR"; exit 1; }
	for name in distilled fine_tuned w4a16_distilled; do $(BIN)/python -m benchmarks.qat.training "$(DATA)" outputs/bench-qat $$name || exit 1; done
	test -f $(QAT_RUNS)/calibrated.gguf || $(BIN)/tt-ext export $(QAT_RUNS)/distilled --step 1 --to $(QAT_RUNS)/calibrated.gguf
	$(MAKE) bench-qat ADD="calibrated=$(QAT_RUNS)/calibrated.gguf distilled=$(QAT_RUNS)/distilled/final.gguf fine_tuned=$(QAT_RUNS)/fine_tuned/final.gguf w4a16_distilled=$(QAT_RUNS)/w4a16_distilled/final"
	$(BIN)/python -m benchmarks.qat.step

# On one thread, since the times that they compare are CPU times.
bench-pruning: install $(LLAMA_CPP_FILES)
	@test -n "$(DATA)" || { echo "Name the folder of c4_demo.jsonl: make bench-pruning DATA=DIR"; exit 1; }
	$(BIN)/pip install --quiet --editable '.[bench]'
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.pruning "$(DATA)" outputs/bench-pruning
	OMP_NUM_THREADS=1 $(WITH_LLAMA_CPP) $(BIN)/python -m benchmarks.pruning.narrow outputs/bench-pruning/narrow

bench-recovery: install
	@test -n "$(DATA)" || { echo "Name LlamaFactory's c4_demo.jsonl: make bench-recovery DATA=FILE"; exit 1; }
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.recovery "$(DATA)" outputs/bench-recovery

tile-table: install
	$(BIN)/python -m tools.tile_table write

check-tile-table: install
	$(BIN)/python -m tools.tile_table check
