# Dense layers: their kernels, their executor and their tests.
pkginclude_HEADERS += include/shardplan/dense.h
libruntime_la_SOURCES += \
	kernels/dense.h kernels/cpu/blas.h kernels/cpu/dense.c kernels/cpu/dense.h \
	kernels/cpu/dense_sweep.c dense/dtensor.c dense/execute.c dense/layers.c dense/mesh.c \
	dense/mesh.h dense/prepare.c

noinst_PROGRAMS += examples/click_model
examples_click_model_LDADD = libshardplan-runtime.la libshardplan.la -lm
if WITH_CBLAS
noinst_PROGRAMS += benchmarks/linear
benchmarks_linear_LDADD = libshardplan-runtime.la libshardplan.la $(CBLAS_LIBS) -lm
endif

if WITH_MPI
TESTS += tests/dense/test_click_model.py tests/dense/test_commands.py tests/dense/test_dense_on_cuda
endif
EXTRA_DIST += docs/dense.md tests/dense/test_click_model.py tests/dense/test_commands.py \
	tests/dense/test_dense_on_cuda
if HAVE_CMOCKA
check_PROGRAMS += tests/dense/test_layers tests/dense/test_operators
TESTS += tests/dense/test_layers tests/dense/test_operators
DENSE_TEST_SUPPORT = tests/dense/reference.c tests/dense/reference.h tests/dense/rig.c \
	tests/dense/rig.h
tests_dense_test_layers_SOURCES = tests/dense/test_layers.c $(DENSE_TEST_SUPPORT)
tests_dense_test_layers_LDADD = $(RUNTIME_TEST_LIBS)
tests_dense_test_layers_LDFLAGS = $(AM_LDFLAGS) $(WRAP_ALLOCATIONS)
tests_dense_test_operators_SOURCES = tests/dense/test_operators.c $(DENSE_TEST_SUPPORT)
tests_dense_test_operators_LDADD = $(RUNTIME_TEST_LIBS)
endif
