# The builds go into a copy of the package, so the extension that everything else uses stays as it is.
SANITIZED := build/sanitize
SANITIZE_FLAGS := -std=c++17 -O1 -g -fno-omit-frame-pointer -ffp-contract=off -pthread -Iops
ASAN_OBJECTS := $(patsubst ops/%.cc,$(SANITIZED)/%.o,$(SOURCES))
THREAD_SOURCES := tests/native/threads.cc $(filter-out ops/python/% ops/mxnet/%,$(SOURCES))

.PHONY: sanitize sanitize-address sanitize-thread

sanitize: sanitize-thread sanitize-address

sanitize-address: $(INSTALLED) $(ASAN_OBJECTS)
	rm -rf $(SANITIZED)/kvstore_hvd $(SANITIZED)/cuda
	cp -r kvstore_hvd cuda $(SANITIZED)/
	$(CXX) -shared -pthread -fsanitize=address -o $(SANITIZED)/$(NATIVE) $(ASAN_OBJECTS)
	PYTHONPATH=tests timeout 1800 $(PY) tests/native/under_asan.py $(SANITIZED) \
		"$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

sanitize-thread: $(SANITIZED)/threads
	TSAN_OPTIONS=halt_on_error=1 timeout 600 $<

$(SANITIZED)/%.o: ops/%.cc $(HEADERS) | $(PY)
	@mkdir -p $(@D)
	$(CXX) $(SANITIZE_FLAGS) -fsanitize=address -fPIC -DPy_LIMITED_API=0x03090000 -c -o $@ $< \
		-I"$$($(PY) -c 'import sysconfig; print(sysconfig.get_path("include"))')"

$(SANITIZED)/threads: $(THREAD_SOURCES) $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(SANITIZE_FLAGS) -fsanitize=thread -o $@ $(THREAD_SOURCES)
