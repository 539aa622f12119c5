# Gloo is PyTorch's, which gets an environment of its own. Horovod's is in cpu.mk.
TORCH_ENV ?= $(VENV)/torch
TORCH := $(TORCH_ENV)/bin/torchrun

.PHONY: bench-hosts

bench-hosts: build $(HOROVOD) $(TORCH)
	PYTHONPATH=tests:benchmarks:benchmarks/cpu $(PY) benchmarks/hosts/between.py \
		--horovod $(HOROVOD_ENV)/bin/python --torch $(TORCH_ENV)/bin/python $(BENCH_ARGS)

$(TORCH):
	$(PYTHON) -m venv $(TORCH_ENV)
	$(TORCH_ENV)/bin/pip install --quiet numpy torch==2.13.0
