# Other targets, included by the Makefile. Each needs Rust's standard library for it: see docs/installing.md.

STATIC_TARGETS := aarch64-linux-android aarch64-apple-ios
CHECKED_TARGETS := aarch64-apple-darwin x86_64-pc-windows-msvc

# Which tests run under qemu, as cargo takes them.
CROSS_TESTS ?= --tests

.PHONY: test-aarch64 test-armv7 test-riscv64 test-windows test-aar test-xcframework test-old-glibc test-musl cross-build cross-check model-arm

test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER ?= qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu
test-aarch64:
	$(CARGO) test --target aarch64-unknown-linux-gnu $(CARGO_FLAGS) $(CROSS_TESTS)

test-armv7: export CARGO_TARGET_ARMV7_UNKNOWN_LINUX_GNUEABIHF_LINKER ?= arm-linux-gnueabihf-gcc
test-armv7: export CARGO_TARGET_ARMV7_UNKNOWN_LINUX_GNUEABIHF_RUNNER ?= qemu-arm -L /usr/arm-linux-gnueabihf
test-armv7:
	$(CARGO) test --target armv7-unknown-linux-gnueabihf $(CARGO_FLAGS) $(CROSS_TESTS)

test-riscv64: export CARGO_TARGET_RISCV64GC_UNKNOWN_LINUX_GNU_LINKER ?= riscv64-linux-gnu-gcc
test-riscv64: export CARGO_TARGET_RISCV64GC_UNKNOWN_LINUX_GNU_RUNNER ?= qemu-riscv64 -L /usr/riscv64-linux-gnu
test-riscv64:
	$(CARGO) test --target riscv64gc-unknown-linux-gnu $(CARGO_FLAGS) $(CROSS_TESTS)

test-windows: dist-windows
	tests/cross/windows.sh $(WINDOWS_ARCHIVE)

# Without an NDK it checks an AAR that a stand-in has linked, under another name.
test-aar:
ifdef ANDROID_NDK_HOME
	$(MAKE) aar
	tests/cross/android.sh $(AAR)
else
	tests/cross/stand-in-ndk.sh $(CURDIR)/build/stand-in-ndk
	$(MAKE) test-aar ANDROID_NDK_HOME=$(CURDIR)/build/stand-in-ndk AAR=build/stand-in-ndk/cannot-run.aar
endif

test-xcframework: xcframework $(ZIG)
	ZIG="$(ZIG)" tests/cross/apple.sh $(XCFRAMEWORK)

test-old-glibc: dist
	@test -d "$(SYSROOT)/lib64" || { echo "set SYSROOT to a folder with glibc 2.17"; exit 1; }
	CC="$(CC)" tests/cross/old-linux.sh $(ARCHIVE) "$(SYSROOT)"

test-musl:
	$(MAKE) dist DIST_LIBC=musl
	tests/cross/old-linux.sh build/mxpred-$(VERSION)-$(MACHINE)-linux-musl.tar.gz

# A static library needs no linker, and so no SDK.
cross-build:
	for target in $(STATIC_TARGETS); do \
	    $(CARGO) rustc --lib --crate-type staticlib --profile $(PROFILE) --target $$target $(CARGO_FLAGS) || exit 1; done
	$(CARGO) check --lib $(addprefix --target ,$(CHECKED_TARGETS)) $(CARGO_FLAGS)

# The inner loops on Arm against llvm-mca's models. LLVM_SUFFIX=-19 suits Debian's llvm-19.
model-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
model-arm:
	$(call environment_for,compact) $(CARGO) rustc --lib --crate-type cdylib --profile compact \
	    --target aarch64-unknown-linux-gnu $(CARGO_FLAGS)
	$(PYTHON) tools/model_arm.py $(TARGET_DIR)/aarch64-unknown-linux-gnu/compact/libmxpred.so --suffix=$(LLVM_SUFFIX)

# Only their types, in a fraction of the time.
cross-check:
	$(CARGO) check --lib $(addprefix --target ,$(STATIC_TARGETS) x86_64-pc-windows-msvc) $(CARGO_FLAGS)
