# Every test sees the commands on its PATH, and may start more ranks than there are cores.
AM_TESTS_ENVIRONMENT = . $(abs_top_srcdir)/tests/mpi-environment; \
	export SOURCE_DIR=$(abs_top_srcdir) BUILD_DIR=$(abs_top_builddir) \
	PATH=$(abs_top_builddir):$$PATH OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE=1 \
	COMPILE_C='$(CC) $(MPI_CFLAGS)' \
	PYTHONPATH=$(abs_top_srcdir)/tests/support$${PYTHONPATH:+:$$PYTHONPATH};
EXTRA_DIST += tests/mpi-environment tests/support/commands.py

# For the LDFLAGS of a test that uses tests/support/allocations.h.
WRAP_ALLOCATIONS = -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc \
	-Wl,--wrap=posix_memalign,--wrap=strdup,--wrap=strndup,--wrap=mmap

TESTS += tests/test_layering.py
EXTRA_DIST += \
	quickstart scripts/count-tests scripts/require docs/clusters.md docs/contributing.md \
	tests/test_docs.py tests/test_hosts.py tests/test_layering.py \
	tests/install/libshardplan-runtime.symbols tests/install/libshardplan.symbols \
	tests/install/planner.c tests/install/runtime.c tests/install/structs.layout \
	tests/install/test_install.py tests/install/test_layout.py

if WITH_MPI
TESTS += tests/test_docs.py tests/test_hosts.py
else
AM_TESTS_ENVIRONMENT += export TEST_COMM=sockets;
endif

if HAVE_CMOCKA
check_LTLIBRARIES += libsupport.la
libsupport_la_SOURCES = \
	tests/support/allocations.c tests/support/allocations.h tests/support/folder.c \
	tests/support/folder.h tests/support/random.h tests/support/testing.c tests/support/testing.h

if WITH_RUNTIME
libsupport_la_SOURCES += tests/support/ranks.c tests/support/ranks.h tests/support/sockets.c \
	tests/support/sockets.h tests/support/weights.h
libsupport_la_CPPFLAGS = $(AM_CPPFLAGS) \
	-DSP_BUILT_MPI_MODULE='"$(abs_top_builddir)/.libs/shardplan-mpi.so"'

# With TEST_DEVICE=cuda, these run on that device.
DEVICE_TESTS = tests/kernels/test_kernels tests/step/test_property tests/step/test_misuse \
	tests/step/test_memory tests/step/test_kept tests/step/test_traffic tests/step/test_dynamic
check_PROGRAMS += $(DEVICE_TESTS)
TESTS += $(DEVICE_TESTS)

tests_kernels_test_kernels_SOURCES = \
	tests/kernels/arrays.c tests/kernels/draw.c tests/kernels/lookup.c tests/kernels/rig.c \
	tests/kernels/rig.h tests/kernels/route.c tests/kernels/test_kernels.c tests/kernels/update.c
tests_kernels_test_kernels_LDADD = $(RUNTIME_TEST_LIBS)

check_LTLIBRARIES += libtrial.la
libtrial_la_SOURCES = \
	tests/step/design.c tests/step/design.h tests/step/model.c tests/step/model.h \
	tests/step/snapshot.c tests/step/snapshot.h tests/step/staged.c tests/step/staged.h \
	tests/step/trial.c tests/step/trial.h
tests_step_test_property_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_misuse_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_dynamic_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_traffic_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_kept_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_kept_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_step_test_memory_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_memory_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)

check_PROGRAMS += tests/step/test_large
tests_step_test_large_LDADD = $(RUNTIME_TEST_LIBS)
.PHONY: check-large
check-large: tests/step/test_large
	$(AM_TESTS_ENVIRONMENT) TEST_TIMEOUT=1800 tests/step/test_large
endif
endif
