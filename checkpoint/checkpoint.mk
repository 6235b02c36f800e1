pkginclude_HEADERS += include/shardplan/tensors.h
EXTRA_DIST += docs/commands.md tests/checkpoint/version1.safetensors tests/fuzz/fuzz_tensors.c \
	tests/fuzz/seed_tensors tests/tools/test_run.py tests/tools/test_run_interrupted.py

if HAVE_CMOCKA
check_PROGRAMS += tests/base/test_atomic_file tests/base/test_safetensors
TESTS += tests/base/test_atomic_file tests/base/test_safetensors
tests_base_test_atomic_file_LDADD = $(CORE_TEST_LIBS)
tests_base_test_safetensors_LDADD = $(CORE_TEST_LIBS)
tests_base_test_safetensors_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
endif

if WITH_RUNTIME
libruntime_la_SOURCES += \
	checkpoint/band.c checkpoint/band.h checkpoint/contents.c checkpoint/contents.h \
	checkpoint/load.c checkpoint/save.c checkpoint/transfer.c checkpoint/transfer.h \
	checkpoint/writer.c
pkginclude_HEADERS += include/shardplan/checkpoint.h include/shardplan/writer.h

# Every command that runs under mpirun links these.
noinst_LTLIBRARIES += libjob.la
libjob_la_SOURCES = tools/job.c tools/job.h
JOB_LIBS = libjob.la liboptions.la libshardplan-runtime.la libshardplan.la

bin_PROGRAMS += shardplan-run
shardplan_run_SOURCES = tools/run/arrays.c tools/run/arrays.h tools/run/batch.c tools/run/batch.h \
	tools/run/main.c tools/run/model.c tools/run/model.h tools/run/piece.c
shardplan_run_LDADD = $(JOB_LIBS)
dist_man_MANS += man/shardplan-run.1
if WITH_MPI
TESTS += tests/tools/test_run.py tests/tools/test_run_interrupted.py
endif

noinst_PROGRAMS += benchmarks/checkpoint
benchmarks_checkpoint_LDADD = $(JOB_LIBS)

if HAVE_CMOCKA
check_PROGRAMS += tests/checkpoint/test_checkpoint tests/checkpoint/test_writer
TESTS += tests/checkpoint/test_checkpoint tests/checkpoint/test_writer
checkpoint_rig = tests/checkpoint/rig.c tests/checkpoint/rig.h
tests_checkpoint_test_checkpoint_SOURCES = tests/checkpoint/test_checkpoint.c $(checkpoint_rig)
tests_checkpoint_test_checkpoint_LDADD = $(RUNTIME_TEST_LIBS)
tests_checkpoint_test_checkpoint_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_checkpoint_test_writer_SOURCES = tests/checkpoint/test_writer.c $(checkpoint_rig)
tests_checkpoint_test_writer_LDADD = $(RUNTIME_TEST_LIBS)
endif
endif
