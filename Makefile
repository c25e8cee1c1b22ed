PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := --gpu H100-SXM-80GB --report report.html --plan plan.json

.PHONY: setup demo test test-gpu sweep lab architectures

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# The first command downloads one config.json. Where it can't, the second plans a built-in shape.
demo: setup
	$(BIN)/python -m explorer plan HuggingFaceTB/SmolLM2-135M-Instruct $(DEMO) --mesh dp=4,tp=2 \
		--batch-size 16 --seq-len 1024 --memory-budget 20GiB --tf32 \
	|| { echo "Planning the built-in llama3-8b instead."; \
		$(BIN)/python -m explorer plan llama3-8b $(DEMO) --mesh dp=8,tp=8 \
			--batch-size 128 --seq-len 8192 --compute-dtype bf16; }

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# Uses the machine's own Python, which has the CUDA build of torch.
test-gpu:
	$(PYTHON) -m pytest tests/test_gpu.py
	@if $(PYTHON) -c 'import cvxpy, transformers' 2>/dev/null; then $(PYTHON) -m pytest -m gpu tests/test_training.py; \
	else echo 'Skipping the test of training on GPUs: it needs the solver and transformers.'; fi

sweep: setup
	$(BIN)/python -m pytest -m sweep -n 2 --dist loadfile

architectures: setup
	$(BIN)/python -m tests.benchmarks.architectures docs/architectures.md

lab: setup
	$(BIN)/jupyter lab notebooks/quickstart.ipynb
