# Gloo is PyTorch's, which gets an environment of its own. Horovod's is in cpu.mk.
TORCH_ENV ?= $(VENV)/torch
TORCH := $(TORCH_ENV)/bin/torchrun
HOSTS_BENCH := PYTHONPATH=tests:benchmarks:benchmarks/cpu $(PY) benchmarks/hosts

.PHONY: bench-hosts bench-model

bench-hosts: build $(HOROVOD) $(TORCH)
	$(HOSTS_BENCH)/between.py \
		--horovod $(HOROVOD_ENV)/bin/python --torch $(TORCH_ENV)/bin/python $(BENCH_ARGS)

$(TORCH):
	$(PYTHON) -m venv $(TORCH_ENV)
	$(TORCH_ENV)/bin/pip install --quiet numpy torch==2.13.0

bench-model: build
	$(HOSTS_BENCH)/between.py --works sweep --output build/bench/sweep.json $(BENCH_ARGS)
	$(HOSTS_BENCH)/model.py build/bench/sweep.json
