EXAMPLE_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

PYTHON ?= python3
TP ?= 2
PROMPT ?= Why is the sky blue?

BIN := .venv/bin
CODEGEN := $(BIN)/python -m codegen
READY := .venv/.ready
DEMO := build/demo
RESULTS := benchmarks/results
MAIN_CONTESTANTS := matmuls memory codegen codegen-compiled codegen-gloo deepspeed transformers all-cores
LOOPBACK := $(if $(filter Linux,$(shell uname)),lo,lo0)

# Users' text reaches recipes through the environment, so that neither make nor the shell expands it.
override MODEL := $(or $(value MODEL),$(EXAMPLE_MODEL))
override TP := $(value TP)
override PROMPT := $(value PROMPT)
export MODEL TP PROMPT

.PHONY: demo setup test test-slow test-gpu lint bench bench-speed bench-gpu example models
.NOTPARALLEL:

demo: $(READY)
	@mkdir -p $(DEMO)
	$(CODEGEN) freeze --tp="$$TP" -o $(DEMO)/plan.json -- "$$MODEL"
	$(CODEGEN) emit $(DEMO)/plan.json
	$(CODEGEN) check $(DEMO)/plan.json
	$(CODEGEN) verify $(DEMO)/plan.json
	$(BIN)/python -m rich.syntax --background-color default --wrap $(DEMO)/generated/parallel.py
	GLOO_SOCKET_IFNAME=$(LOOPBACK) OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node="$$TP" \
		--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
		examples/smollm2/generate.py --compare --generated=$(DEMO)/generated --model="$$MODEL" --prompt="$$PROMPT"

setup: $(READY)

test: $(READY)
	$(BIN)/pytest

test-slow: $(READY)-libraries
	$(BIN)/pytest -m slow

test-gpu: $(READY)
	$(BIN)/python tests/cuda/run.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench-speed: $(READY)-bench
	$(BIN)/python -m benchmarks.peers --rounds 15 --json $(RESULTS)/llama.json
	$(BIN)/python -m benchmarks.peers --rounds 15 --model smollm2 --only $(MAIN_CONTESTANTS) --json $(RESULTS)/smollm2.json
	$(BIN)/python -m benchmarks.peers --rounds 15 --dtype bfloat16 --only $(MAIN_CONTESTANTS) --json $(RESULTS)/bfloat16.json
	$(CODEGEN) bench-bw --out $(RESULTS)/profile.json
	$(BIN)/python -m benchmarks.estimates $(RESULTS)/profile.json --json $(RESULTS)/estimates.json
	$(BIN)/python -m benchmarks.charts $(addprefix $(RESULTS)/,llama.json smollm2.json bfloat16.json) -o docs/speed.svg
	$(BIN)/python -m benchmarks.charts $(RESULTS)/estimates.json -o docs/estimates.svg

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu.speed

bench: bench-speed
	$(BIN)/python -m benchmarks.gpu.counts
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.start
	$(BIN)/python -m benchmarks.finetune
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.layouts --json $(RESULTS)/layouts.json --plot docs/layouts.svg
	$(BIN)/python -m benchmarks.layouts_published --json $(RESULTS)/layouts_published.json
	$(BIN)/python -m benchmarks.layouts_published --searches --json $(RESULTS)/layouts_searches.json
	$(BIN)/python -m benchmarks.offload
	$(BIN)/python -m benchmarks.quantized
	$(BIN)/python -m benchmarks.serve
	$(BIN)/python -m benchmarks.context
	$(BIN)/python -m benchmarks.decode_attention

models: $(READY)
	PYTHONPATH=tests/helpers $(BIN)/python tests/sweep.py --write docs/models.md

example: $(READY)
	$(CODEGEN) freeze $(EXAMPLE_MODEL) --tp 2 -o examples/smollm2/plan.json
	$(CODEGEN) emit examples/smollm2/plan.json

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: name it with PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@

$(READY)-%: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	@touch $@
