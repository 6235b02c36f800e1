# The CUDA module's own sources, built for the host against stand-ins. It needs no CUDA toolkit.
check_LTLIBRARIES += tests/emulator/emulated-cuda.la
tests_emulator_emulated_cuda_la_SOURCES = $(cuda_host_sources) $(nccl_sources) \
	tests/emulator/accesses.cpp tests/emulator/controls.h tests/emulator/cub.cpp \
	tests/emulator/cublas.cpp tests/emulator/emulator.h tests/emulator/gpus.cpp \
	tests/emulator/memory.cpp tests/emulator/nccl.cpp tests/emulator/streams.cpp \
	tests/emulator/threads.cpp tests/emulator/include/cublas_v2.h tests/emulator/include/cuda.h \
	tests/emulator/include/cuda_bf16.h tests/emulator/include/cuda_fp16.h \
	tests/emulator/include/cuda_runtime.h tests/emulator/include/cuda_runtime_api.h \
	tests/emulator/include/nccl.h
emulator_cppflags = -I$(top_srcdir)/tests/emulator/include $(AM_CPPFLAGS) -DSP_WITH_NCCL
emulator_cxxflags = -std=c++17 -Wall -Wextra -Wshadow $(WERROR) -Werror=switch \
	-Wno-unknown-pragmas -fno-strict-aliasing -fno-math-errno -fvisibility-inlines-hidden
emulated_kernels = $(cuda_kernels:.cu=.emulated.lo)
emulated_objects = $(tests_emulator_emulated_cuda_la_OBJECTS) $(emulated_kernels)
tests_emulator_emulated_cuda_la_CPPFLAGS = $(emulator_cppflags)
tests_emulator_emulated_cuda_la_CXXFLAGS = $(emulator_cxxflags)
tests_emulator_emulated_cuda_la_LIBADD = $(emulated_kernels)
tests_emulator_emulated_cuda_la_DEPENDENCIES = $(emulated_kernels)
# Without -rpath, libtool would make no shared object of what is not installed.
tests_emulator_emulated_cuda_la_LDFLAGS = $(module_flags) -rpath $(abs_builddir) \
	-export-symbols-regex '^(shardplan_cuda_module_v|sp_emulator|cublas|nccl)'

# accesses.cpp takes the calls that this sanitizer plants, which no other can stand beside.
emulate_kernel = $(CXX) $(emulator_cppflags) $(CPPFLAGS) $(emulator_cxxflags) $(CXXFLAGS) \
	-fno-sanitize=all -fsanitize=thread -DSP_EMULATED_KERNEL -x c++
%.emulated.lo: %.cu
	$(AM_V_CXX)$(MKDIR_P) $(@D) && $(LIBTOOL) $(AM_V_lt) --tag=CXX --mode=compile \
		$(emulate_kernel) -MMD -MP -MT $@ -MF $(@:.lo=.d) -c -o $@ $<
-include $(emulated_kernels:.lo=.d)
CLEANFILES += $(emulated_kernels:.lo=.d)

if HAVE_CMOCKA
libsupport_la_SOURCES += tests/emulator/controls.c
check_PROGRAMS += tests/kernels/test_cuda_device tests/step/test_cuda_counts \
	tests/step/test_cuda_step tests/step/test_no_wait
tests_step_test_cuda_counts_LDADD = $(RUNTIME_TEST_LIBS)
tests_kernels_test_cuda_device_LDADD = $(RUNTIME_TEST_LIBS)
tests_step_test_cuda_step_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
tests_step_test_no_wait_LDADD = libtrial.la $(RUNTIME_TEST_LIBS)
if WITH_MPI
check_PROGRAMS += tests/exchange/test_cuda_backend
tests_exchange_test_cuda_backend_LDADD = $(RUNTIME_TEST_LIBS) $(MPI_LIBS)
TESTS += tests/emulator/test_emulated.sh tests/kernels/test_cuda_module.py
endif
endif
EXTRA_DIST += tests/with-cuda-emulator tests/emulator/plant-faults tests/emulator/test_emulated.sh \
	tests/kernels/test_cuda_module.py
