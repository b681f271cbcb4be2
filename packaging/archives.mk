# The archives of a release, included by the Makefile. docs/installing.md says what each needs.

ARCHIVE_PROFILE := $(if $(filter release,$(PROFILE)),compact,$(PROFILE))
ARCHIVE_FOLDER := $(if $(filter dev,$(ARCHIVE_PROFILE)),debug,$(ARCHIVE_PROFILE))
MACHINE := $(shell uname -m)

# The C library of `make dist`: gnu for glibc 2.17 and later, musl, or host for whatever the C compiler links.
DIST_LIBC ?= gnu
ARCHIVE_NAME := mxpred-$(VERSION)-$(MACHINE)-$(shell uname -s | tr A-Z a-z)$(if $(filter musl,$(DIST_LIBC)),-musl)
ARCHIVE := build/$(ARCHIVE_NAME).tar.gz

# A Python with the ziglang package, whose compiler links against any version of either C library.
ZIG ?= $(CURDIR)/build/zig-venv/bin/python
ZIG_CC := $(CURDIR)/packaging/zig-cc.sh
DIST_TARGET := $(MACHINE)-unknown-linux-$(DIST_LIBC)
# Rust's musl targets link statically unless told otherwise, and then have no shared libraries.
WITH_ZIG = ZIG="$(ZIG)" ZIG_TARGET=$(MACHINE)-linux-$(patsubst gnu,gnu.2.17,$(DIST_LIBC)) \
    CARGO_TARGET_$(shell echo $(DIST_TARGET) | tr a-z- A-Z_)_LINKER="$(ZIG_CC)" \
    $(if $(filter musl,$(DIST_LIBC)),RUSTFLAGS="$(RUSTFLAGS) -Ctarget-feature=-crt-static") \
    CARGO_FLAGS="$(CARGO_FLAGS) --target $(DIST_TARGET)" LIB_DIR="$(TARGET_DIR)/$(DIST_TARGET)/$(ARCHIVE_FOLDER)" \
    LINK="$(ZIG_CC) -lunwind" STAGE=build/$(ARCHIVE_PROFILE)/stage-$(DIST_LIBC)

.PHONY: dist dist-with dist-windows aar xcframework

$(CURDIR)/build/zig-venv/bin/python:
	$(PYTHON) -m venv build/zig-venv && build/zig-venv/bin/pip install --quiet --no-compile 'ziglang==0.17.*' || \
	    { rm -rf build/zig-venv; exit 1; }

# Only a C library that was asked for is insisted on.
dist:
	@if [ $(DIST_LIBC) = host ] || { [ "$$(uname -s)" = Linux ] && $(MAKE) -s "$(ZIG)"; }; then $(MAKE) dist-with; \
	elif [ "$(origin DIST_LIBC)" = file ]; then $(MAKE) dist-with DIST_LIBC=host && \
	    echo "warning: without the ziglang package, $(ARCHIVE) needs this system's C library" >&2; \
	else exit 1; fi

dist-with:
	rm -rf build/dist
	$(MAKE) install PROFILE=$(ARCHIVE_PROFILE) PREFIX=/$(ARCHIVE_NAME) DESTDIR="$(CURDIR)/build/dist" \
	    $(if $(filter host,$(DIST_LIBC)),,$(WITH_ZIG))
	CARGO="$(CARGO)" ZIG="$(if $(filter host,$(DIST_LIBC)),,$(ZIG))" packaging/notices.sh mxpred-cli host-tuple \
	    > build/dist/$(ARCHIVE_NAME)/share/doc/mxpred/THIRD-PARTY.txt
	install -d build/dist/$(ARCHIVE_NAME)/share/doc/mxpred/example/models
	cp c_examples/digits.c c_examples/example.h c_examples/files.h build/dist/$(ARCHIVE_NAME)/share/doc/mxpred/example
	cp -r models/digits build/dist/$(ARCHIVE_NAME)/share/doc/mxpred/example/models
	tar -C build/dist --owner=0 --group=0 -czf $(ARCHIVE) $(ARCHIVE_NAME)

FOR_SCRIPTS = $(call environment_for,$(ARCHIVE_PROFILE)) CARGO="$(CARGO)" CARGO_FLAGS="$(CARGO_FLAGS)" \
    PROFILE=$(ARCHIVE_PROFILE) BUILT="$(TARGET_DIR)/%s/$(ARCHIVE_FOLDER)"
WINDOWS_ARCHIVE := build/mxpred-$(VERSION)-x86_64-windows.zip
AAR := build/mxpred-$(VERSION).aar
XCFRAMEWORK := build/mxpred-$(VERSION).xcframework.zip

dist-windows:
	$(FOR_SCRIPTS) packaging/windows.sh $(WINDOWS_ARCHIVE)

aar:
	$(FOR_SCRIPTS) packaging/android.sh $(AAR) $(VERSION)

xcframework:
	$(FOR_SCRIPTS) packaging/apple.sh $(XCFRAMEWORK)
