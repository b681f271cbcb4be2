# The tests' targets, included by the Makefile.

C_TESTS := $(addprefix $(BUILD)/tests/c/,interface arrays host limits wrapper wrapper20 without_exceptions stress merging lifetime wav)
ifeq ($(DEVICE),gpu)
C_TESTS += $(BUILD)/tests/c/device_memory
endif
SCRATCH := $(BUILD)/scratch

.PHONY: test test-rust test-c test-header test-abi test-docs test-install test-cmake test-size test-jni loom stress sanitizers asan-kernels valgrind drop-in

test: test-rust test-c test-header test-abi test-docs

test-rust:
	$(CARGO) test --workspace $(CARGO_FLAGS)

test-c: $(EXAMPLES) $(C_TESTS) | run $(BUILD)/c_examples/classify_photo $(BUILD)/c_examples/embeddings $(BUILD)/c_examples/voice $(BUILD)/c_examples/generate $(BUILD)/benches/async $(BUILD)/benches/creation $(BUILD)/benches/decoding $(BUILD)/tests/c/classic_client $(BUILD)/tests/c/executor_client
	@mkdir -p $(SCRATCH)
	@cd $(SCRATCH) && for program in $(abspath $^); do echo "== $${program##*/}"; $$program $(DEVICE) || exit 1; done
	$(BUILD)/tests/c/classic_client | diff tests/c/classic_client.txt -
	$(BUILD)/tests/c/executor_client | diff tests/c/executor_client.txt -

$(BUILD)/tests/c/wrapper20: tests/c/wrapper.cpp $(HEADERS) | library
	@mkdir -p $(@D)
	$(COMPILE_CXX) -std=c++20 $< -o $@ $(LINK_MXPRED)

$(BUILD)/tests/c/without_exceptions: tests/c/without_exceptions.cpp $(HEADERS) | library
	@mkdir -p $(@D)
	$(COMPILE_CXX) -std=c++20 -fno-exceptions -fno-rtti $< -o $@ $(LINK_MXPRED)

$(BUILD)/tests/c/device_memory: LINK_MXPRED += -ldl

test-header: $(CBINDGEN)
	$(GENERATE_HEADER) | diff include/mxpred.h - || { echo "include/mxpred.h is stale: run make header"; exit 1; }

test-abi: library
	CC="$(CC)" tests/abi/check.sh $(LIB_DIR)/libmxpred.so

test-docs: library
	CC="$(CC)" CXX="$(CXX)" tests/snippets.sh $(LIB_DIR) $(SCRATCH)/snippets README.md CONTRIBUTING.md $(wildcard docs/*.md)

# The targets below take minutes or need further tools, so `make test` leaves them out.

# Needs pkg-config and CMake.
test-install: dist
	MAKE="$(MAKE)" CC="$(CC)" tests/install/check.sh $(ARCHIVE) $(DIST_LIBC) $(ARCHIVE_PROFILE)

# A project that adds this one with FetchContent, beside another static Rust library. Needs CMake.
test-cmake:
	CARGO_PROFILE_DEV_OPT_LEVEL=0 tests/cmake/check.sh $(TARGET_DIR)/cmake

# The smallest build on x86-64, against its limit.
test-size: smallest
	size=$$(wc -c < $(TARGET_DIR)/smallest/libmxpred.so); echo "$$size bytes"; [ $$size -lt 3000000 ]
	@mkdir -p $(BUILD)
	$(COMPILE_C) c_examples/digits.c -o $(BUILD)/smallest_digits -L$(TARGET_DIR)/smallest -lmxpred -lm
	ln -sf libmxpred.so $(TARGET_DIR)/smallest/$(SONAME)
	LD_LIBRARY_PATH=$(TARGET_DIR)/smallest $(BUILD)/smallest_digits cpu models/digits

# SmolLM2's greedy text against that of transformers. Downloads both.
.PHONY: test-generate
test-generate: $(BUILD)/c_examples/generate build/generate-venv/ready
	build/generate-venv/bin/python tools/compare_generation.py $< $(DEVICE) build/smollm-fp32

# Needs a JDK. The class finds its methods under MXNet's name, as an installation has it.
test-jni: library
	rm -rf build/jni
	javac -d build/jni $(shell find tests/jni -name '*.java')
	mkdir build/jni/pkgconfig
	cp $(LIB_DIR)/libmxpred.so build/jni/$(SONAME)
	CC="$(CC)" packaging/mxnet-names.sh install build/jni $(SONAME)
	java -ea -Xcheck:jni -cp build/jni -Djava.library.path=build/jni PredictorTest

loom:
	RUSTFLAGS="--cfg loom" $(CARGO) test --lib --no-default-features --target-dir $(TARGET_DIR)/loom interleavings

RUNS ?= 1000000
ROUNDS ?= 100000

stress: $(BUILD)/tests/c/stress $(BUILD)/tests/c/merging $(BUILD)/tests/c/lifetime
	$(BUILD)/tests/c/stress $(DEVICE) $(RUNS)
	$(BUILD)/tests/c/merging $(DEVICE) $(RUNS)
	$(BUILD)/tests/c/lifetime $(DEVICE) $(ROUNDS)

sanitizers: sanitizer-thread sanitizer-address

# Needs the rust-src component, since the standard library's locks must be instrumented too. The C code uses
# Rust's copy of the sanitizer's runtime, as a process can have only one.
SANITIZED ?= stress merging
HOST = $(shell rustc --print host-tuple)
sanitizer-%:
	RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=$*" $(CARGO) rustc -Zbuild-std --lib --crate-type staticlib \
	    --no-default-features --target $(HOST) --target-dir $(TARGET_DIR)/$@
	@mkdir -p build/$@
	for program in $(SANITIZED); do \
	    $(COMPILE_C) -fsanitize=$* -c tests/c/$$program.c -o build/$@/$$program.o && \
	    $(CXX) build/$@/$$program.o -o build/$@/$$program -Wl,--whole-archive \
	        $$(rustc --print target-libdir)/librustc-*_rt.$(if $(filter thread,$*),tsan,asan).a -Wl,--no-whole-archive \
	        $(TARGET_DIR)/$@/$(HOST)/debug/libmxpred.a -Wl,--gc-sections -pthread -ldl -lm && \
	    build/$@/$$program cpu $(RUNS) || exit 1; done

# The CPU kernels' own tests under AddressSanitizer. The standard library need not be instrumented for that.
asan-kernels:
	RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address $(CARGO) test --test backends --no-default-features --features quantized \
	    --target $(HOST) --target-dir $(TARGET_DIR)/$@ cpu

valgrind: $(EXAMPLES) $(BUILD)/tests/c/wrapper20
	@for program in $^; do echo "== $${program##*/}"; \
	    valgrind -q --error-exitcode=1 --leak-check=full --fair-sched=try $$program cpu || exit 1; done

# Links programs to the real MXNet, runs them, and runs the same binaries with our installed library in MXNet's place.
# MXNET is the folder that `pip install mxnet==1.9.1` fills.
drop-in:
	@test -f "$(MXNET)/libmxnet.so" || { echo "set MXNET to the folder of MXNet's Python package"; exit 1; }
	MAKE="$(MAKE)" CC="$(CC)" tests/install/drop-in.sh "$(MXNET)"
