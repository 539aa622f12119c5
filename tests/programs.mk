PROGRAMS ?= 2000

.PHONY: programs

# The long form of the differential test, on two ranks and on three.
programs: build $(NUMPY2)
	TEST_PROGRAMS=$(PROGRAMS) timeout --kill-after=10 7200 $(PY) -m pytest -q tests/jobs/test_training.py -k test_programs
