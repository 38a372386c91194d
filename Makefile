PYTHON ?= python3
# Tested with torch 2.14. torchvision is for Qwen-Image-Edit's processor; ComfyUI has both.
TORCH ?= torch==2.14.* torchvision==0.29.*
BIN := .venv/bin

COMFYUI_DIR ?= $(HOME)/comfy/ComfyUI
COMFYUI_PYTHON ?= $(COMFYUI_DIR)/.venv/bin/python

# That many jobs in each of the first three.
SOAK := tests/nodes/test_server_soak.py tests/parallel/pool/test_soak.py tests/parallel/ahead/test_queue_soak.py
SOAK += tests/parallel/pipeline/files/test_damage.py

# The link, the weights' pages, the cards, the pool's start and stop, a job of the switch, and a queue. Windows cannot fork.
PORTABLE := tests/parallel/context/test_links.py tests/parallel/dropin/test_weights.py tests/parallel/pool/test_devices.py
PORTABLE += tests/test_portable.py
PORTABLE += tests/parallel/ahead/test_elsewhere.py::test_three_ranks_give_stocks_files_and_history_and_the_helpers_die_with_comfyui

# Or each of the many processes that the tests start would compile ComfyUI and Lockstep anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-browser test-gpu test-windows lint soak sweep benchmark

demo: .venv/installed
	$(BIN)/lockstep demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "not long"

test-all: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup

# In both themes: on ComfyUI's pinned front end, and then on the newest. Screenshots are left in out/browser/.
test-browser: .venv/installed
	mkdir -p out/browser
	$(BIN)/pytest -m browser --basetemp out/browser/pinned tests/nodes
	rm -rf .venv/front-end
	$(BIN)/pip install --quiet --no-deps --target .venv/front-end comfyui-frontend-package
	COMFYUI_FRONT_END=$(CURDIR)/.venv/front-end/comfyui_frontend_package/static \
		$(BIN)/pytest -m browser --basetemp out/browser/newest tests/nodes

# On every card that is there, the most telling first.
test-gpu: .venv/installed
	$(BIN)/pytest -m gpu --durations 10 tests/nodes/test_on_cards.py tests/parallel/context tests/parallel/pipeline

# Under Wine: make test-windows WINDOWS_PYTHON=/path/to/python.exe
test-windows: .venv/installed
	COMFYUI_DIR=$(COMFYUI_DIR) tests/windows/run "$(WINDOWS_PYTHON)" $(PORTABLE)

# glibc cannot trim the heap that it gives each thread, and their free ends would look like a leak.
soak: .venv/installed
	MALLOC_ARENA_MAX=1 LOCKSTEP_SOAK_JOBS=500 $(BIN)/pytest -n 2 --dist loadfile -rP $(SOAK)
	LOCKSTEP_SOAK_EDITS=1000 $(BIN)/pytest -rP tests/nodes/dropin -k many_generated_edits

sweep:
	$(COMFYUI_PYTHON) tests/host/sweep.py
	$(COMFYUI_PYTHON) tests/host/sweep.py --batch
	$(COMFYUI_PYTHON) tests/host/sweep.py --ways

benchmark: .venv/installed
	$(BIN)/python benchmarks/whole_job.py
	$(BIN)/python benchmarks/one_card.py
	$(COMFYUI_PYTHON) benchmarks/dropin.py --vae-memory
	$(COMFYUI_PYTHON) benchmarks/dropin.py --one-rank
	$(COMFYUI_PYTHON) benchmarks/host_time.py
	$(COMFYUI_PYTHON) benchmarks/small_jobs.py
	$(COMFYUI_PYTHON) benchmarks/ram.py
	$(BIN)/python benchmarks/speed.py

# mypy wants the package in a folder of its own name, which the checkout need not have.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	mkdir -p .venv/src && ln -sfn ../.. .venv/src/comfyui_lockstep
	cd .venv/src && ../bin/mypy --config-file ../../pyproject.toml comfyui_lockstep

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(foreach package,$(TORCH),"$(package)")
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
