# Other targets, included by the Makefile. Each needs Rust's standard library for it: see docs/installing.md.

STATIC_TARGETS := aarch64-linux-android aarch64-apple-ios
CHECKED_TARGETS := aarch64-apple-darwin x86_64-pc-windows-msvc

.PHONY: test-aarch64 cross-build

test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER ?= qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu
test-aarch64:
	$(CARGO) test --target aarch64-unknown-linux-gnu --tests $(CARGO_FLAGS)

# A static library needs no linker, and so no SDK.
cross-build:
	for target in $(STATIC_TARGETS); do \
	    $(CARGO) rustc --lib --crate-type staticlib --profile $(PROFILE) --target $$target $(CARGO_FLAGS) || exit 1; done
	$(CARGO) check --lib $(addprefix --target ,$(CHECKED_TARGETS)) $(CARGO_FLAGS)
