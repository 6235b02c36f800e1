libcore_la_SOURCES += \
	planner/builder.c planner/builder.h planner/builder_tables.c planner/construct.c \
	planner/cost/bound.c planner/cost/bound.h planner/cost/calibration.c planner/cost/cost.c \
	planner/cost/cost.h planner/cost/dense.c planner/cost/dense.h planner/cost/fit.c \
	planner/cost/fit.h planner/cost/hardware.c planner/cost/hardware.h planner/cost/relaxation.c \
	planner/cost/relaxation.h planner/cost/tally.c planner/cost/tally.h planner/cost/transfer.c \
	planner/cost/transfer.h planner/json/edit.c planner/json/edit.h \
	planner/json/write.c planner/json/write.h planner/plan/band.c planner/plan/band.h \
	planner/plan/guard.c planner/plan/hash.c planner/plan/id_profile.c planner/plan/id_profile.h \
	planner/plan/keys.c planner/plan/keys.h planner/plan/memory.c planner/plan/memory.h \
	planner/plan/optimizer.c planner/plan/optimizer.h planner/plan/parameters.c \
	planner/plan/parameters.h planner/plan/plan.c planner/plan/plan.h planner/plan/queries.c \
	planner/plan/route.c planner/plan/route.h planner/profile/groups.c planner/profile/groups.h \
	planner/profile/profiler.c planner/profile/sample.c planner/profile/sample.h \
	planner/report/advice.c planner/report/diff.c planner/report/format.c planner/report/format.h \
	planner/report/render.c planner/report/report.c planner/report/report.h planner/report/svg.c \
	planner/search/candidates.c planner/search/directive.c planner/search/home.c \
	planner/search/improve.c planner/search/limits.c planner/search/options.c \
	planner/search/packing.c planner/search/place.c planner/search/remedies.c \
	planner/search/search.c planner/search/search.h planner/search/shortage.c \
	planner/search/skewed.c planner/search/state.h planner/search/uneven.c planner/shrink.c \
	planner/spmd/assign_memory.c planner/spmd/dense_memory.c planner/spmd/dense_memory.h \
	planner/spmd/formulas.h planner/spmd/layers.c planner/spmd/lower.h planner/spmd/moves.c \
	planner/spmd/moves.h planner/spmd/operators.c planner/spmd/placement.c \
	planner/spmd/placement.h planner/spmd/print.c planner/spmd/reshard.c planner/spmd/rules.c \
	planner/spmd/rules.h planner/spmd/schedule.c planner/spmd/schedule.h planner/spmd/simplify.c \
	planner/validate/dense.c planner/validate/directive.c planner/validate/features.c \
	planner/validate/id_profile.c planner/validate/node.c planner/validate/node.h \
	planner/validate/plan.c planner/validate/table.c planner/validate/validate.h
pkginclude_HEADERS += include/shardplan/explain.h include/shardplan/profile.h include/shardplan/spmd.h

# Every command links this.
noinst_LTLIBRARIES += liboptions.la
liboptions_la_SOURCES = tools/options.c tools/options.h tools/paths.c tools/paths.h \
	tools/plan_file.c tools/plan_file.h

bin_PROGRAMS += shardplan
shardplan_SOURCES = tools/shardplan.c tools/commands.h tools/explain.c tools/profile.c \
	tools/resolve.c tools/validate.c
shardplan_LDADD = libbatch.la liboptions.la libshardplan.la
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

planner_scripts = tests/planner/test_schema.py tests/tools/test_explain.py \
	tests/tools/test_plan_files.py tests/tools/test_profile.py tests/tools/test_replan.py \
	tests/tools/test_shardplan.py tests/tools/test_terminal.py
TESTS += $(planner_scripts)
EXTRA_DIST += $(planner_scripts) tests/planner/version1.json tests/fuzz/fuzz_plan.c \
	tests/fuzz/run tests/fuzz/seed_plan benchmarks/plan_input.py benchmarks/planner \
	benchmarks/model-check CHANGELOG.md docs/plans.md docs/sharding.md docs/plan.svg

if HAVE_CMOCKA
planner_programs = tests/base/test_base tests/sharders/test_sharders tests/planner/test_builder \
	tests/planner/test_keys tests/planner/test_packing tests/planner/test_profile \
	tests/planner/test_report \
	tests/planner/test_search tests/planner/spmd/test_rules tests/planner/spmd/test_simplify
check_PROGRAMS += $(planner_programs)
TESTS += $(planner_programs)
search_rig = tests/planner/rig.c tests/planner/rig.h
tests_base_test_base_LDADD = $(CORE_TEST_LIBS)
tests_base_test_base_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_sharders_test_sharders_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_builder_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_builder_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_planner_test_keys_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_packing_SOURCES = tests/planner/test_packing.c $(search_rig)
tests_planner_test_packing_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_profile_SOURCES = tests/planner/test_profile.c $(search_rig)
tests_planner_test_profile_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_profile_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_planner_test_report_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_report_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_planner_test_search_SOURCES = tests/planner/test_search.c $(search_rig)
tests_planner_test_search_LDADD = $(CORE_TEST_LIBS)
tests_planner_spmd_test_rules_LDADD = $(CORE_TEST_LIBS)
tests_planner_spmd_test_simplify_LDADD = $(CORE_TEST_LIBS)
endif
