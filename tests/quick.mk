# For two idle cores and 30 seconds: the fast unit tests, and two jobs of two ranks.
QUICK_UNITS := tests/unit $(foreach slow,compat control_properties hook nccl,--ignore-glob='*/test_$(slow)*')
QUICK_STORE := $(addprefix tests/jobs/test_training.py::test_two_ranks_on_numpy_2::test_,\
	store_calls.py trainer.py module.py)
QUICK_HOROVOD := $(addprefix tests/jobs/test_horovod_api.py::test_two_ranks_on_mxnet_1::test_,\
	mxnet_collectives.py distributed_trainer.py distributed_optimizer.py)

.PHONY: quick

quick: build $(NUMPY2)
	timeout --kill-after=10 300 $(PY) -m pytest -q $(QUICK_UNITS) $(QUICK_STORE) $(QUICK_HOROVOD) $(PYTEST_ARGS)
