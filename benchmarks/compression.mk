.PHONY: bench-accuracy bench-powersgd

bench-accuracy: build
	OMP_NUM_THREADS=1 PYTHONPATH=examples:benchmarks/cpu timeout 3600 $(VENV)/bin/mpiexec -n 4 $(PY) benchmarks/accuracy.py $(BENCH_ARGS)

bench-powersgd: build
	OMP_NUM_THREADS=1 timeout 600 $(PY) benchmarks/powersgd_cost.py $(BENCH_ARGS)
