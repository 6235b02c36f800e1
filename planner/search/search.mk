libcore_la_SOURCES += \
	planner/search/advice.c planner/search/bound.c planner/search/bound.h \
	planner/search/calibration.c planner/search/cost.c planner/search/cost.h \
	planner/search/diff.c planner/search/directive.c planner/search/format.c \
	planner/search/format.h planner/search/hardware.c planner/search/hardware.h \
	planner/search/improve.c planner/search/options.c planner/search/overflow.c \
	planner/search/packing.c planner/search/place.c planner/search/pour.c \
	planner/search/remedies.c planner/search/render.c planner/search/report.c \
	planner/search/report.h planner/search/search.c planner/search/search.h \
	planner/search/shortage.c planner/search/sites.c planner/search/state.h planner/search/svg.c \
	planner/search/tally.c planner/search/tally.h
pkginclude_HEADERS += include/shardplan/explain.h
shardplan_SOURCES += tools/explain.c

EXTRA_DIST += benchmarks/planner benchmarks/model-check
EXTRA_DIST += docs/sharding.md docs/plan.svg tests/tools/test_explain.py
TESTS += tests/tools/test_explain.py

if HAVE_CMOCKA
SEARCH_TESTS = tests/planner/test_packing tests/planner/test_report tests/planner/test_search
SEARCH_RIG = tests/planner/rig.c tests/planner/rig.h
check_PROGRAMS += $(SEARCH_TESTS)
TESTS += $(SEARCH_TESTS)
tests_planner_test_packing_SOURCES = tests/planner/test_packing.c $(SEARCH_RIG)
tests_planner_test_packing_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_report_LDADD = $(CORE_TEST_LIBS)
tests_planner_test_report_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_planner_test_search_SOURCES = tests/planner/test_search.c $(SEARCH_RIG)
tests_planner_test_search_LDADD = $(CORE_TEST_LIBS)
endif
