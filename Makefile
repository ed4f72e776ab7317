# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# Under pyenv, python3.12 runs only once it is selected.
PYTHON_NEWEST ?= PYENV_VERSION=3.12 python3.12
SEED ?= 0

SOURCES := pyproject.toml $(shell find blockzoo -name '*.py' -o -name '*.pyi' -o -name '*.jinja')
KERNELS := hatch_build.py $(wildcard blockzoo/ops/cpu/*.cc blockzoo/ops/cpu/*.h)
PYTEST := pytest -n 2 --dist worksteal
# The tests of a file share fixtures and compiled programs, so a file stays on one worker. In their own order, the
# short files come last and even out the workers.
PYTEST_BY_FILE := pytest -n 2 --dist loadfile --no-loadscope-reorder
NEWEST_TESTS := \
	unit/ops/test_attention.py \
	unit/ops/test_expert_tiles.py::test_tokamax_serves_many_tokens_and_lowers_for_a_gpu \
	unit/ops/test_expert_tiles.py::test_tokamax_is_not_used_if_it_fails_its_trial \
	unit/ops/test_native.py::test_products_of_any_shape \
	e2e/test_bfloat16.py::test_no_program_widens_a_matrix_or_stores_the_terms_of_its_sums[native-causal-1] \
	e2e/test_bfloat16.py::test_no_program_widens_a_matrix_or_stores_the_terms_of_its_sums[xla-causal-1] \
	e2e/test_cli.py::test_json_keys \
	e2e/test_linen.py::test_our_models_work_inside_a_linen_module \
	e2e/test_memory.py

.PHONY: demo engine-check bench gpu-check test test-one-device test-mesh test-quick lint
.PHONY: test-newest test-native test-gpu-check test-trackers test-tunix test-browser

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py --seed $(SEED)

# Runs the demo's result in llama-server and Ollama. LLAMA_CPP is a checkout with that and llama-quantize in build/bin.
engine-check: .venv-test/installed
	.venv-test/bin/pip install --quiet sentencepiece
	.venv-test/bin/python benchmarks/engine_check.py $(or $(LLAMA_CPP),llama.cpp) $(ENGINE_CHECK) \
		--model demo-output/seed-$(SEED)/model --chats demo-output/seed-$(SEED)/eval.jsonl

# BENCH takes the scripts' flags, as in BENCH="--chats gsm8k.jsonl --text book.txt". LLAMA_CPP is a built checkout.
bench: .venv-test/installed
	.venv-test/bin/python benchmarks/training_speed.py $(BENCH)
	.venv-test/bin/python benchmarks/decoding_speed.py $(BENCH)
	.venv-test/bin/python benchmarks/pass_widths.py
	.venv-test/bin/python benchmarks/serving_speed.py $(BENCH)
	.venv-test/bin/python benchmarks/serving_isolation.py
	.venv-test/bin/python benchmarks/serving_soak.py $(BENCH)
ifdef LLAMA_CPP
	.venv-test/bin/pip install --quiet sentencepiece
	.venv-test/bin/python benchmarks/llama_cpp_speed.py $(LLAMA_CPP)
endif

# In the environment that is active, which needs blockzoo's dependencies, torch and transformers. GPU_CHECK takes flags.
gpu-check:
	PYTHONPATH=.:benchmarks $(PYTHON) -m gpu_check $(GPU_CHECK)

# Side by side, so that no core waits for the end of either.
test: .venv-test/installed
	$(MAKE) --jobs 2 --keep-going test-one-device test-mesh

test-one-device: .venv-test/installed
	.venv-test/bin/$(PYTEST_BY_FILE) --ignore tests/mesh --ignore tests/native --ignore tests/browser

# In one process, so that each result of one device is computed once.
test-mesh: .venv-test/installed
	JAX_NUM_CPU_DEVICES=4 .venv-test/bin/pytest --quiet tests/mesh

# Every package, what a release stored, each family's logits, the loss, and one path from training to generation.
test-quick: .venv-test/installed
	.venv-test/bin/$(PYTEST) tests/compatibility tests/e2e/test_cli.py::test_json_keys tests/parity/test_loss.py \
		tests/parity/test_architectures.py::test_logits_match_transformers tests/unit

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# The tests that lean hardest on JAX's own behaviour, and those of the kernels that only its newest release has.
test-newest: .venv-newest/installed
	.venv-newest/bin/$(PYTEST) $(addprefix tests/,$(NEWEST_TESTS))
	JAX_NUM_CPU_DEVICES=4 .venv-newest/bin/$(PYTEST) tests/mesh -k "offloaded or (a_joint_model and llama)"

test-native: .venv-test/installed
	.venv-test/bin/$(PYTEST) tests/native

test-gpu-check: .venv-test/installed
	$(MAKE) gpu-check PYTHON=.venv-test/bin/python \
		GPU_CHECK="--tiny --minutes 30 --stages kernels agreement decode-1.7B train train-recurrent experts peer"

test-trackers: .venv-trackers/installed
	.venv-trackers/bin/pytest tests/e2e/test_trackers.py

test-tunix: .venv-tunix/installed
	.venv-tunix/bin/pytest tests/e2e/test_tunix.py tests/e2e/test_docs.py -k tunix

# Needs `chromium` on the PATH.
test-browser: .venv-test/installed
	.venv-test/bin/pip install --quiet playwright
	.venv-test/bin/pytest tests/browser

.venv-demo/installed: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# The tests compare against transformers and peft, on one known version of torch. Of trl they read only its chat
# templates, and of dflash only its model, so the pins of neither are followed. dflash uses a keyword that
# transformers 5.40 drops.
.venv-test/installed: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet torch==2.13.0 "transformers<5.40" peft==0.22.0 --editable ".[eval,parity,serve,tensorboard,dev]"
	.venv-test/bin/pip install --quiet --no-deps trl==1.20.0 dflash==0.1.0
	touch $@

# As a user gets it: a built wheel, no torch, and whatever versions are newest.
.venv-newest/installed: $(SOURCES) $(KERNELS)
	$(PYTHON_NEWEST) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet ".[gpu,tensorboard]" hypothesis pytest pytest-xdist
	touch $@

.venv-trackers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-trackers
	.venv-trackers/bin/pip install --quiet --no-compile --editable ".[mlflow,trackio,wandb]" hypothesis pytest
	touch $@

# Tunix pins older versions of JAX and safetensors.
.venv-tunix/installed: pyproject.toml $(KERNELS)
	$(PYTHON_NEWEST) -m venv .venv-tunix
	.venv-tunix/bin/pip install --quiet --no-compile --editable ".[tunix]" hypothesis pytest
	.venv-tunix/bin/python -c "import tunix.sft.diffusion"
	touch $@
