# Installing, and the Debian package. The folders reach the scripts through the environment, so
# that they may have any characters in them.
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
MANDIR ?= $(DATADIR)/man
# mount(8) looks for its helpers in /sbin alone. Empty means no links.
HELPERDIR ?= $(if $(filter /usr /usr/ /usr/local /usr/local/,$(PREFIX)),/sbin)
# Under it go udev/rules.d/ and systemd/system/. Empty means no rule and no units.
SYSTEMDIR ?= $(if $(filter /usr /usr/ /usr/local /usr/local/,$(PREFIX)),$(PREFIX)/lib)
# Where the Python package goes, to use the installed library. Empty means nowhere.
PYTHONDIR ?=

install uninstall deb: export GPUNVME_BUILD = $(B)
install deb: export LINK_COMMAND = $(CC) $(ALL_LDFLAGS) $(TOOL_OBJECTS) $(CORE_LIB) \
	$(DRIVER_LIB) -L$(B)/lib -lgpunvme $(TOOL_LIBS)
$(foreach name,DESTDIR PREFIX BINDIR LIBDIR INCLUDEDIR DATADIR MANDIR HELPERDIR SYSTEMDIR PYTHONDIR, \
	$(eval install uninstall: export $(name) := $$($(name))))

.PHONY: install uninstall deb
install: all ## install under PREFIX, by default /usr/local [PREFIX=... DESTDIR=...]
	@packaging/install

uninstall: ## remove what `make install` put there [PREFIX=... DESTDIR=...]
	@packaging/install --remove

deb: all ## build a Debian package into build/dist/
	@packaging/deb
