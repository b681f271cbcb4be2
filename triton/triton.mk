# Triton Inference Server with our back end, included by the Makefile. See docs/triton.md.

# Where the server and its client are downloaded to. The server comes from NVIDIA's PyTriton wheel, for Linux.
TRITON_DIR ?= build/triton
TRITON_SERVER = $(TRITON_DIR)/pytriton/tritonserver/bin/tritonserver
PORT ?= 8000
LOAD_SECONDS ?= 4

.PHONY: triton-server triton-backend serve test-triton

$(TRITON_DIR)/venv/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'tritonclient[http]' onnx
	@touch $@

$(TRITON_SERVER): | $(TRITON_DIR)/venv/ready
	$(TRITON_DIR)/venv/bin/pip download --quiet --no-deps --dest $(TRITON_DIR) nvidia-pytriton==0.7.0
	$(PYTHON) -m zipfile -e $(TRITON_DIR)/nvidia_pytriton-0.7.0-*.whl $(TRITON_DIR)
	chmod +x $@

triton-server: $(TRITON_SERVER)

triton-backend: library
	@mkdir -p $(BUILD)/backends/mxpred
	cp --remove-destination $(LIB_DIR)/libtriton_mxpred.so $(BUILD)/backends/mxpred/

serve: triton-backend $(TRITON_SERVER)
	@mkdir -p $(BUILD)/repository/digits/1
	cp --remove-destination models/digits/digits-* $(BUILD)/repository/digits/1/
	cp triton/digits.pbtxt $(BUILD)/repository/digits/config.pbtxt
	triton/start.sh $(TRITON_SERVER) $(BUILD)/backends $(BUILD)/repository $(PORT)

# LOAD_SECONDS=60 is the full check under load.
test-triton: triton-backend $(TRITON_SERVER)
	$(TRITON_DIR)/venv/bin/python tools/check_triton.py $(TRITON_SERVER) $(BUILD)/backends $(LIB_DIR)/libmxpred.so \
	    --seconds $(LOAD_SECONDS)
