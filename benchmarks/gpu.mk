# These need CuPy, NCCL, PyTorch and torchvision in the environment; see docs/gpu.md.
GPUS ?= $(shell nvidia-smi --list-gpus | wc -l)
MPIEXEC ?= $(VENV)/bin/mpiexec
GPU_PATH := PYTHONPATH=benchmarks:tests

.PHONY: bench-gpu bench-gpu-bus bench-gpu-memory bench-layers

bench-gpu: build
	$(GPU_PATH) timeout 600 $(PY) benchmarks/gpu/pack.py
	$(GPU_PATH) timeout 600 $(PY) benchmarks/gpu/store.py
	$(GPU_PATH) timeout 600 $(PY) benchmarks/gpu/store.py --one-core
	$(GPU_PATH) timeout 600 $(PY) benchmarks/gpu/update.py
	$(GPU_PATH) timeout 600 $(PY) benchmarks/gpu/steps.py
	$(GPU_PATH) timeout 600 $(PY) benchmarks/gpu/eager.py
	KVSTORE_HVD_FORCE_EXCHANGE=1 timeout 600 $(PY) benchmarks/layers.py --gpu

bench-layers: build
	OMP_NUM_THREADS=1 timeout 600 $(MPIEXEC) -n 2 $(PY) benchmarks/layers.py

bench-gpu-bus: build
	$(GPU_PATH) timeout 900 $(MPIEXEC) -n $(GPUS) $(PY) benchmarks/gpu/bus.py

bench-gpu-memory: build
	$(GPU_PATH) timeout 1800 $(MPIEXEC) -n 2 $(PY) benchmarks/gpu/memory.py
