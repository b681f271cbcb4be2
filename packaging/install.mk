# Installing, included by the Makefile. For systems with ELF libraries and GNU tools.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DOCDIR ?= $(PREFIX)/share/doc/mxpred

VERSION := $(shell sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q;}' Cargo.toml)
# Functions are only ever added, so the SONAME stays.
SONAME := libmxpred.so.0
SHARED := libmxpred.so.$(VERSION)
SYSTEM_LIBS := -lpthread -ldl -lm
# The compiler that links the shared library.
LINK ?= $(CC)

# The installed files find each other by relative paths, so the tree can be moved.
FILL = sed -e 's|@VERSION@|$(VERSION)|g; s|@SONAME@|$(SONAME)|g; s|@SYSTEM_LIBS@|$(SYSTEM_LIBS)|g' \
    -e "s|@LIB_TO_INCLUDE@|$$(realpath -ms --relative-to="$(LIBDIR)" "$(INCLUDEDIR)")|g"
LIB = $(DESTDIR)$(LIBDIR)

STAGE := $(BUILD)/stage
SOURCES := Cargo.toml Cargo.lock build.rs cli/Cargo.toml packaging/hide-symbols.sh $(shell find src kernels cli/src -type f)

.PHONY: install install-mxnet-compat uninstall always

ifneq ($(shell command -v objcopy),)
all: $(STAGE)/$(SHARED)
endif

# It changes only when the flags do.
$(STAGE)/flags: always
	@mkdir -p $(@D)
	@echo '$(CARGO_FLAGS) $(LDFLAGS)' | cmp -s - $@ || echo '$(CARGO_FLAGS) $(LDFLAGS)' > $@

# Everything that is compiled, so that `sudo make install` after `make` needs no cargo.
# Cargo's own shared library has no SONAME, so that programs can run against it where it is built.
$(STAGE)/$(SHARED): $(SOURCES) $(STAGE)/flags
	$(MAKE) tool
	install -s $(LIB_DIR)/mxpred $(STAGE)
	CC="$(CC)" packaging/hide-symbols.sh $(LIB_DIR)/libmxpred.a $(STAGE)/libmxpred.a
	@echo '{ global: MX*; NN*; Java_*; local: *; };' > $(STAGE)/exports.map
	$(LINK) -shared -s -o $@ -Wl,-soname,$(SONAME),--version-script,$(STAGE)/exports.map,--gc-sections,--as-needed \
	    -Wl,-z,nodelete,-z,defs,-z,relro,-z,now $(LDFLAGS) -Wl,--whole-archive $(STAGE)/libmxpred.a -Wl,--no-whole-archive $(SYSTEM_LIBS)

install: $(STAGE)/$(SHARED)
	install -d "$(DESTDIR)$(BINDIR)" "$(DESTDIR)$(DOCDIR)" "$(LIB)/pkgconfig" "$(LIB)/cmake/mxpred" \
	    "$(DESTDIR)$(INCLUDEDIR)/mxnet"
	install $(STAGE)/mxpred "$(DESTDIR)$(BINDIR)"
	install $< "$(LIB)"
	ln -sf $(SHARED) "$(LIB)/$(SONAME)"
	ln -sf $(SONAME) "$(LIB)/libmxpred.so"
	install -m 644 $(STAGE)/libmxpred.a "$(LIB)"
	install -m 644 include/mxpred.h include/mxpred.hpp "$(DESTDIR)$(INCLUDEDIR)"
	@for header in include/mxnet/*.h; do installed="$(DESTDIR)$(INCLUDEDIR)/$${header#include/}"; \
	    if [ -e "$$installed" ] && ! grep -q mxpred "$$installed"; then echo "keeping MXNet's own $$installed"; \
	    else install -m 644 $$header "$$installed" || exit 1; fi; done
	install -m 644 LICENSE README.md docs/*.md "$(DESTDIR)$(DOCDIR)"
	$(FILL) packaging/mxpred.pc.in > "$(LIB)/pkgconfig/mxpred.pc"
	$(FILL) packaging/mxpred-config.cmake.in > "$(LIB)/cmake/mxpred/mxpred-config.cmake"
	$(FILL) packaging/mxpred-config-version.cmake.in > "$(LIB)/cmake/mxpred/mxpred-config-version.cmake"

# Anything else that has one of MXNet's names stops the installation.
install-mxnet-compat: install
	@CC="$(CC)" packaging/mxnet-names.sh install "$(LIB)" $(SONAME)

# Give it the folders that `make install` got. MXNet's own files stay.
uninstall:
	@packaging/mxnet-names.sh uninstall "$(LIB)" $(SONAME)
	rm -f "$(DESTDIR)$(BINDIR)/mxpred" "$(LIB)"/libmxpred.so* "$(LIB)/libmxpred.a" "$(LIB)/pkgconfig/mxpred.pc" \
	    "$(DESTDIR)$(INCLUDEDIR)/mxpred.h" "$(DESTDIR)$(INCLUDEDIR)/mxpred.hpp" "$(LIB)"/cmake/mxpred/mxpred-config*.cmake
	@for header in include/mxnet/*.h; do installed="$(DESTDIR)$(INCLUDEDIR)/$${header#include/}"; \
	    if grep -qs mxpred "$$installed"; then rm "$$installed" || exit 1; fi; done
	@for page in LICENSE README.md $(notdir $(wildcard docs/*.md)); do rm -f "$(DESTDIR)$(DOCDIR)/$$page" || exit 1; done
	@rmdir "$(LIB)/cmake/mxpred" "$(DESTDIR)$(INCLUDEDIR)/mxnet" "$(DESTDIR)$(DOCDIR)" 2>/dev/null || true
