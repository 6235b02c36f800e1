pkginclude_HEADERS += include/shardplan/tensors.h
EXTRA_DIST += docs/commands.md docs/files.md \
	tests/checkpoint/version1.safetensors tests/fuzz/fuzz_tensors.c \
	tests/fuzz/seed_tensors tests/fuzz/fuzz_batch.c tests/fuzz/seed_batch tests/fuzz/fuzz_index.c \
	tests/fuzz/seed_index tests/fuzz/fuzz_weights.c tests/fuzz/seed_weights tests/fuzz/files.h \
	tests/support/running.py tests/tools/mishaps.c $(run_scripts)
run_scripts = tests/tools/test_run.py tests/tools/test_run_batches.py \
	tests/tools/test_run_changes.py tests/tools/test_run_controls.py tests/tools/test_run_quantized.py \
	tests/tools/test_run_interrupted.py tests/tools/test_run_mishaps.py \
	tests/tools/test_run_saving.py tests/tools/test_run_weights.py

noinst_LTLIBRARIES += libbatch.la
libbatch_la_SOURCES = tools/batch/bags.c tools/batch/bags.h tools/batch/file.c tools/batch/file.h \
	tools/batch/misnamed.c tools/batch/misnamed.h tools/batch/tensors.h

if HAVE_CMOCKA
check_PROGRAMS += tests/base/test_atomic_file tests/base/test_safetensors
TESTS += tests/base/test_atomic_file tests/base/test_safetensors
tests_base_test_atomic_file_LDADD = $(CORE_TEST_LIBS)
tests_base_test_safetensors_LDADD = $(CORE_TEST_LIBS)
tests_base_test_safetensors_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
endif

if WITH_RUNTIME
libruntime_la_SOURCES += \
	checkpoint/band.c checkpoint/band.h checkpoint/checksum.c checkpoint/checksum.h \
	checkpoint/contents.c checkpoint/contents.h checkpoint/dynamic.c checkpoint/dynamic.h \
	checkpoint/chain.c checkpoint/chain.h checkpoint/changes.c checkpoint/changes.h \
	checkpoint/description.c checkpoint/description.h checkpoint/history.c checkpoint/history.h \
	checkpoint/patch.c checkpoint/patch.h checkpoint/selection.c checkpoint/selection.h \
	checkpoint/load.c checkpoint/manifest.c checkpoint/manifest.h checkpoint/match.c \
	checkpoint/match.h checkpoint/names.c checkpoint/names.h checkpoint/one_version.c \
	checkpoint/one_version.h checkpoint/origin.c checkpoint/origin.h checkpoint/piece_sums.c \
	checkpoint/piece_sums.h checkpoint/save.c checkpoint/search.c checkpoint/search.h \
	checkpoint/shared_file.c checkpoint/shared_file.h checkpoint/transfer.c checkpoint/transfer.h \
	checkpoint/writer.c
if X86_64
noinst_LTLIBRARIES += libsums_avx2.la
libsums_avx2_la_SOURCES = checkpoint/piece_sums.c
libsums_avx2_la_CFLAGS = $(AM_CFLAGS) -DSP_USE_AVX2 -mavx2
libruntime_la_LIBADD += libsums_avx2.la
endif
pkginclude_HEADERS += include/shardplan/checkpoint.h include/shardplan/writer.h

# Every command that runs under mpirun links these.
noinst_LTLIBRARIES += libjob.la
libjob_la_SOURCES = tools/job.c tools/job.h tools/share.c tools/share.h
JOB_LIBS = libjob.la libbatch.la liboptions.la libshardplan-runtime.la libshardplan.la

bin_PROGRAMS += shardplan-run
shardplan_run_SOURCES = \
	tools/run/arrays.c tools/run/arrays.h tools/run/files.c tools/run/files.h tools/run/main.c \
	tools/run/model.c tools/run/model.h tools/run/signals.c tools/run/signals.h
shardplan_run_LDADD = $(JOB_LIBS)
dist_man_MANS += man/shardplan-run.1
if WITH_MPI
TESTS += $(run_scripts)
endif

noinst_PROGRAMS += benchmarks/checkpoint
benchmarks_checkpoint_LDADD = $(JOB_LIBS)

if HAVE_CMOCKA
checkpoint_programs = tests/checkpoint/test_checkpoint tests/checkpoint/test_checksums \
	tests/checkpoint/test_writer
check_PROGRAMS += $(checkpoint_programs)
TESTS += $(checkpoint_programs)
checkpoint_rig = tests/checkpoint/rig.c tests/checkpoint/rig.h
tests_checkpoint_test_checkpoint_SOURCES = tests/checkpoint/test_checkpoint.c $(checkpoint_rig)
tests_checkpoint_test_checkpoint_LDADD = $(RUNTIME_TEST_LIBS)
tests_checkpoint_test_checkpoint_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_checkpoint_test_checksums_SOURCES = tests/checkpoint/test_checksums.c $(checkpoint_rig)
tests_checkpoint_test_checksums_LDADD = $(RUNTIME_TEST_LIBS)
tests_checkpoint_test_writer_SOURCES = tests/checkpoint/test_writer.c $(checkpoint_rig)
tests_checkpoint_test_writer_LDADD = $(RUNTIME_TEST_LIBS)
endif
endif
