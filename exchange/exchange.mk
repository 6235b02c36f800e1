libruntime_la_SOURCES += \
	base/clock.h base/library.h exchange/agree.c exchange/agree.h exchange/all_to_all.c exchange/all_to_all.h \
	exchange/backend.h exchange/board.c exchange/board.h exchange/shared_memory.c \
	exchange/shared_memory.h exchange/collectives.c exchange/collectives.h exchange/comm.c exchange/comm.h \
	exchange/cpu_backend.c exchange/cuda_backend.c exchange/cuda_module.h exchange/host_transport.c \
	exchange/host_transport.h exchange/launcher.c exchange/module.c exchange/module.h \
	exchange/mpi_module.h exchange/staged_transport.c exchange/staged_transport.h \
	exchange/transport.h exchange/window.c exchange/window.h

if HAVE_CMOCKA
check_PROGRAMS += tests/exchange/test_shared_memory
TESTS += tests/exchange/test_shared_memory
tests_exchange_test_shared_memory_LDADD = $(RUNTIME_TEST_LIBS)
tests_exchange_test_shared_memory_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=fallocate
endif

if WITH_MPI
pkginclude_HEADERS += include/shardplan/mpi.h
lib_LTLIBRARIES += shardplan-mpi.la
shardplan_mpi_la_SOURCES = base/alloc.c base/error.c base/text.c base/unicode.c exchange/mpi_module.c
shardplan_mpi_la_LIBADD = $(MPI_LIBS)
shardplan_mpi_la_LDFLAGS = $(module_flags) -export-symbols-regex '^shardplan_mpi_module_v'

TESTS += tests/exchange/test_launch.py
if HAVE_CMOCKA
check_PROGRAMS += tests/exchange/test_waits
tests_exchange_test_waits_LDADD = libtrial.la $(RUNTIME_TEST_LIBS) $(MPI_LIBS)
TESTS += tests/exchange/test_sockets.sh tests/exchange/test_waits
endif
endif
EXTRA_DIST += tests/exchange/test_launch.py tests/exchange/test_sockets.sh
