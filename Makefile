# `make` builds the library, the tool and the examples, `make run` classifies digits, and `make test` runs
# every quick test. PROFILE=compact gives a smaller library, PROFILE=dev a checked one,
# and DEVICE=gpu runs the C programs on CUDA.

CARGO ?= cargo
PROFILE ?= release
DEVICE ?= cpu
CARGO_FLAGS ?=
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g

TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
LIB_DIR := $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
BUILD := build/$(PROFILE)

# What a profile needs beyond Cargo.toml, which cannot give it flags. Less inlining, unrolling and padding make the compact
# library 19% smaller on x86-64. Kernels force their own inlining and unrolling, and take about 1% longer.
LESS_CODE := $(addprefix -Cllvm-args=-,inline-threshold=15 inlinehint-threshold=100 unroll-runtime=false \
    unroll-allow-partial=false unroll-allow-peeling=false enable-nontrivial-unswitch=false \
    enable-epilogue-vectorization=false force-vector-interleave=1 tail-dup-placement=false align-all-functions=1 \
    max-bytes-for-alignment=1)
environment_for = $(if $(filter compact,$1),RUSTFLAGS="$(RUSTFLAGS) $(LESS_CODE)")

WARNINGS := -Wall -Wextra -Wpedantic -Werror
COMPILE_C = $(CC) -std=gnu11 $(WARNINGS) $(CFLAGS) -Iinclude -pthread
COMPILE_CXX = $(CXX) $(WARNINGS) $(CXXFLAGS) -Iinclude -pthread
LINK_MXPRED = $(LDFLAGS) -L$(LIB_DIR) -Wl,-rpath,$(LIB_DIR) -lmxpred -lm
HEADERS := $(wildcard include/*.h* include/mxnet/*.h c_examples/*.h tests/c/*.h)

# Each of these checks its own answers, and takes the device as its first argument.
EXAMPLES := $(addprefix $(BUILD)/c_examples/,three_ways event_loop chained_parts fused_chain early_output)

.PHONY: all run resnet generate embeddings voice tool library smallest header bench bench-async bench-creation bench-decoding compare clean
.DELETE_ON_ERROR:

all: $(EXAMPLES)

# With --workspace the dependencies get the same features as for the tool, so that neither target rebuilds the other.
library:
	$(call environment_for,$(PROFILE)) $(CARGO) build --profile $(PROFILE) --workspace --lib $(CARGO_FLAGS)

tool:
	$(call environment_for,$(PROFILE)) $(CARGO) build --profile $(PROFILE) --workspace $(CARGO_FLAGS)

# A shared library without the cargo features, and without what a phone does not need: the AVX-512 kernels, and MXNet's
# symbols and executors. It needs LLVM's linker. `small` is no cargo feature, since those only add.
smallest:
	RUSTFLAGS="$(RUSTFLAGS) $(LESS_CODE) --cfg small" $(CARGO) rustc --profile smallest --lib --crate-type cdylib \
	    --no-default-features $(CARGO_FLAGS) -- -Clink-arg=-Wl,--icf=all,-O2

run: $(BUILD)/c_examples/digits
	@$< $(DEVICE) models/digits

PYTHON ?= python3

build/resnet-venv/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet huggingface_hub pillow scikit-image
	@touch $@

# PHOTO=FILE classifies that photograph in place of a cat.
resnet: $(BUILD)/c_examples/classify_photo build/resnet-venv/ready
	@build/resnet-venv/bin/python tools/prepare_resnet.py build/resnet $(if $(PHOTO),"$(PHOTO)")
	@$< $(DEVICE) build/resnet

build/generate-venv/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch transformers onnx onnxscript onnxruntime-genai
	@touch $@

# Streams SmolLM2's answer to PROMPT. WEIGHTS=int4 takes a quantised file.
PROMPT ?= Why is the sky blue?
WEIGHTS ?= fp32
generate: export PROMPT := $(value PROMPT)
generate: $(BUILD)/c_examples/generate build/generate-venv/ready
	@build/generate-venv/bin/python tools/prepare_generation.py --weights $(WEIGHTS) -- build/smollm-$(WEIGHTS) "$$PROMPT"
	@$< $(DEVICE) build/smollm-$(WEIGHTS)

# MODEL is onnx/model.onnx of Xenova/all-MiniLM-L6-v2.
embeddings: $(BUILD)/c_examples/embeddings
	@$< $(DEVICE) "$(MODEL)"

# MODEL is silero_vad.onnx, and WAV the sound to find the speech in.
voice: $(BUILD)/c_examples/voice
	@$< $(DEVICE) "$(MODEL)" "$(WAV)"

$(BUILD)/%: %.c $(HEADERS) | library
	@mkdir -p $(@D)
	$(COMPILE_C) $< -o $@ $(LINK_MXPRED)

$(BUILD)/%: %.cpp $(HEADERS) | library
	@mkdir -p $(@D)
	$(COMPILE_CXX) -std=c++17 $< -o $@ $(LINK_MXPRED)

# The version is pinned, since each formats the header in its own way.
CBINDGEN_VERSION := 0.29.2
CBINDGEN ?= $(TARGET_DIR)/cbindgen-$(CBINDGEN_VERSION)/bin/cbindgen
GENERATE_HEADER = $(CBINDGEN) --quiet --config cbindgen.toml src/lib.rs

$(CBINDGEN):
	$(CARGO) install cbindgen --version $(CBINDGEN_VERSION) --locked --debug --root $(dir $(@D))

header: $(CBINDGEN)
	$(GENERATE_HEADER) --output include/mxpred.h

# ARGS="resnet50 --steps" times one network step by step; ARGS=--help lists the options.
bench:
	$(CARGO) bench --bench cpu --no-default-features -- $(ARGS)

# MODEL="SYMBOL WEIGHTS INPUT SIZE..." measures that model in place of the built-in ones.
bench-async: $(BUILD)/benches/async
	$< $(DEVICE) $(MODEL)

# MODEL="SYMBOL WEIGHTS INPUT N C H W [RESHAPES]"
bench-creation: $(BUILD)/benches/creation
	$< $(DEVICE) $(MODEL)

# MODEL is a decoder's ONNX file, such as one that `make generate` leaves in build/. ARGS is the number of threads.
bench-decoding: $(BUILD)/benches/decoding
	$< $(DEVICE) "$(MODEL)" $(ARGS)

build/compare-venv/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet numpy onnxruntime openvino
	@touch $@

# Times the ONNX files in MODEL beside ONNX Runtime and OpenVINO. ARGS=--help lists the options.
compare: library build/compare-venv/ready
	@build/compare-venv/bin/python tools/compare.py $(LIB_DIR)/libmxpred.so $(MODEL) $(ARGS)

clean:
	rm -rf build
	$(CARGO) clean

include packaging/install.mk
include packaging/archives.mk
include tests/tests.mk
include tests/cross.mk
include triton/triton.mk
