.PHONY: bench-paddle

# Paddle's rendezvous listens on every interface, so the job gets a network that has only loopback.
bench-paddle: build $(PADDLE)
	OMP_NUM_THREADS=1 PYTHONPATH=$(VENV)/paddle:tests timeout 900 \
		unshare --map-root-user --net sh -c 'PATH="$$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$$@"' - \
		$(VENV)/bin/mpiexec -n 2 $(PY) benchmarks/paddle_steps.py $(BENCH_ARGS)
