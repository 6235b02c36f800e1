libruntime_la_SOURCES += \
	serve/apply.c serve/index.c serve/index.h serve/lookup.c serve/model.h serve/open.c \
	serve/packed.c serve/table.c serve/table.h
pkginclude_HEADERS += include/shardplan/serve.h

noinst_PROGRAMS += benchmarks/serving
benchmarks_serving_LDADD = $(shardplan_bench_LDADD)
EXTRA_DIST += docs/serving.md examples/serve.py tests/serve/stored/base.safetensors \
	tests/serve/stored/changes-1.safetensors tests/serve/stored/int4.safetensors \
	tests/serve/stored/int4-changed.safetensors

if HAVE_CMOCKA
DEVICE_TESTS += tests/serve/test_serve
check_PROGRAMS += tests/serve/test_threads
TESTS += tests/serve/test_threads
tests_serve_test_serve_SOURCES = tests/serve/test_serve.c tests/serve/rig.c tests/serve/rig.h
tests_serve_test_serve_LDADD = $(RUNTIME_TEST_LIBS)
tests_serve_test_serve_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_serve_test_threads_SOURCES = tests/serve/test_threads.c tests/serve/rig.c tests/serve/rig.h
tests_serve_test_threads_LDADD = $(RUNTIME_TEST_LIBS)
endif
