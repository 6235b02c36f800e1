noinst_LTLIBRARIES += libbench.la
libbench_la_SOURCES = \
	tools/bench/batch.c tools/bench/batch.h tools/bench/bench.h tools/bench/gather.c \
	tools/bench/ids.c tools/bench/ids.h tools/bench/report.c tools/bench/run.c \
	tools/bench/calibrate.c tools/bench/dynamic.c tools/bench/source.c tools/bench/times.c \
	tools/bench/verify.c
libbench_la_CFLAGS = $(AM_CFLAGS) $(OPENMP_CFLAGS)

bin_PROGRAMS += shardplan-bench
shardplan_bench_SOURCES = tools/bench/main.c
shardplan_bench_LDADD = libbench.la $(JOB_LIBS) $(JANSSON_LIBS) $(OPENMP_CFLAGS) -lm
noinst_PROGRAMS += benchmarks/controls
benchmarks_controls_LDADD = $(shardplan_bench_LDADD)
dist_man_MANS += man/shardplan-bench.1

if WITH_MPI
TESTS += tests/tools/test_bench.py
endif
EXTRA_DIST += \
	README.md docs/performance.md docs/speed.svg \
	docs/api.md docs/architecture.md docs/torchrec.md \
	tests/tools/test_bench.py \
	benchmarks/compare benchmarks/peers/agreement.py benchmarks/peers/chart.py \
	benchmarks/peers/compare.py benchmarks/peers/contenders.py benchmarks/peers/models.py \
	benchmarks/peers/time_peer.py benchmarks/plans/dlrm.json \
	benchmarks/plans/long_bags.json benchmarks/plans/narrow.json \
	benchmarks/plans/one_hot_row_wise.json benchmarks/real-ids
