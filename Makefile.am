# One non-recursive build. Each part lists its own files, in the fragments included at the end.
ACLOCAL_AMFLAGS = -I m4
AM_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir) -I$(top_srcdir)/include $(JANSSON_CFLAGS) \
	$(XXHASH_CFLAGS) $(MPI_CFLAGS) $(CBLAS_CFLAGS) $(CMOCKA_CFLAGS)
# No contraction: the planner must choose the same plan on every machine. A switch that misses a
# case is a device that lacks an optimizer or a dtype.
AM_CFLAGS = -std=c11 -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes $(WERROR) \
	-Werror=switch -ffp-contract=off -fno-math-errno -ffunction-sections
AM_LDFLAGS = -Wl,--as-needed
# Modules are installed beside the runtime library, which looks for them there.
module_flags = $(AM_LDFLAGS) -module -avoid-version -shared -Wl,--gc-sections

bin_PROGRAMS =
check_PROGRAMS =
noinst_PROGRAMS =
check_LTLIBRARIES =
dist_man_MANS =
TESTS =
CLEANFILES =
EXTRA_DIST = LICENSE

# Tests link libcore and libruntime, to reach internal names.
noinst_LTLIBRARIES = libcore.la
libcore_la_SOURCES =
libcore_la_LIBADD = $(JANSSON_LIBS) -lm

lib_LTLIBRARIES = libshardplan.la
libshardplan_la_SOURCES =
libshardplan_la_LIBADD = libcore.la
libshardplan_la_LDFLAGS = $(AM_LDFLAGS) -version-info 0:0:0 -no-undefined \
	-export-symbols-regex '^shardplan_'
pkginclude_HEADERS = include/shardplan/error.h include/shardplan/types.h include/shardplan/plan.h
pkgconfig_DATA = shardplan.pc

if WITH_RUNTIME
noinst_LTLIBRARIES += libruntime.la
libruntime_la_SOURCES =
libruntime_la_CFLAGS = $(AM_CFLAGS) $(OPENMP_CFLAGS)
libruntime_la_LIBADD = -ldl

# libshardplan exports no internal name, so the runtime keeps a private copy of those that it uses.
lib_LTLIBRARIES += libshardplan-runtime.la
libshardplan_runtime_la_SOURCES =
libshardplan_runtime_la_LIBADD = libruntime.la libcore.la
libshardplan_runtime_la_LDFLAGS = $(AM_LDFLAGS) $(OPENMP_CFLAGS) -version-info 0:0:0 \
	-Wl,--gc-sections -export-symbols-regex \
	'^shardplan_(runtime|comm|step|route|forward|backward|checkpoint|writer|dense|mesh|dtensor|model)'
pkginclude_HEADERS += include/shardplan/runtime.h
pkgconfig_DATA += shardplan-runtime.pc
endif

CORE_TEST_LIBS = libsupport.la libcore.la $(CMOCKA_LIBS)
RUNTIME_TEST_LIBS = libsupport.la libruntime.la libcore.la $(OPENMP_CFLAGS) $(CMOCKA_LIBS)

include base/base.mk
include planner/planner.mk
include checkpoint/checkpoint.mk
include tests/tests.mk
if WITH_RUNTIME
include kernels/reference/reference.mk
include kernels/cpu/cpu.mk
include kernels/cuda/cuda.mk
include exchange/exchange.mk
include runtime/runtime.mk
include embedding/embedding.mk
include dense/dense.mk
include serve/serve.mk
include tools/bench/bench.mk
include benchmarks/kit/kit.mk
include python/python.mk
endif

if !WITH_RUNTIME
dist-hook:
	@echo "A tarball made with --disable-runtime would lack the runtime's scripts and data." >&2; false
endif
