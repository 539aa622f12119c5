.PHONY: bench-paddle

bench-paddle: build $(PADDLE)
	OMP_NUM_THREADS=1 PYTHONPATH=$(VENV)/paddle:tests timeout 900 \
		$(VENV)/bin/mpiexec -n 2 $(PY) benchmarks/paddle_steps.py $(BENCH_ARGS)
