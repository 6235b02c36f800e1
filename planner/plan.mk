libcore_la_SOURCES += \
	planner/builder.c planner/builder.h planner/builder_tables.c planner/construct.c \
	planner/fit.c planner/fit.h planner/plan.c planner/plan.h planner/profile_path.c \
	planner/profile_path.h planner/queries.c \
	planner/json/bytes.c planner/json/edit.c planner/json/edit.h planner/json/format.c \
	planner/json/format.h planner/json/guard.c planner/json/guard.h planner/json/parse.c \
	planner/json/parse.h planner/json/scalar.c planner/json/scalar.h planner/json/unicode.c \
	planner/json/unicode.h planner/json/write.c \
	planner/validate/dense.c planner/validate/directive.c planner/validate/node.c \
	planner/validate/node.h planner/validate/plan.c planner/validate/table.c \
	planner/validate/validate.h

# Every command links this.
noinst_LTLIBRARIES += liboptions.la
liboptions_la_SOURCES = tools/options.c tools/options.h

bin_PROGRAMS += shardplan
shardplan_SOURCES = tools/shardplan.c tools/commands.h tools/resolve.c tools/validate.c
shardplan_LDADD = liboptions.la libshardplan.la
dist_man_MANS += man/shardplan.1

plansdir = $(pkgdatadir)/plans
dist_plans_DATA = plans/demo.json plans/dense.json plans/example.json plans/mlperf_dlrm_dcnv2.json \
	plans/plan.schema.json
directivesdir = $(plansdir)/directives
dist_directives_DATA = \
	plans/directives/auto.json plans/directives/column_wise.json \
	plans/directives/data_parallel.json plans/directives/grid.json plans/directives/row_wise.json \
	plans/directives/table_column_wise.json plans/directives/table_row_wise.json \
	plans/directives/table_wise.json

TESTS += tests/planner/test_schema.py tests/tools/test_plan_files.py tests/tools/test_shardplan.py
EXTRA_DIST += tests/planner/test_schema.py tests/tools/test_plan_files.py \
	tests/tools/test_shardplan.py tests/planner/version1.json tests/fuzz/fuzz_plan.c \
	tests/fuzz/run tests/fuzz/seed_plan benchmarks/plan_input.py docs/plans.md

if HAVE_CMOCKA
check_PROGRAMS += tests/base/test_base tests/planner/test_builder tests/sharders/test_sharders
TESTS += tests/base/test_base tests/planner/test_builder tests/sharders/test_sharders
tests_base_test_base_LDADD = $(CORE_TEST_LIBS)
tests_base_test_base_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_planner_test_builder_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_builder_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_sharders_test_sharders_LDADD = $(CORE_TEST_LIBS)
endif
