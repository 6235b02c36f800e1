# The CUDA module, and the emulator that tests it.

# The real module and the emulated one share these.
cuda_host_sources = \
	base/alloc.c base/error.c base/text.c base/unicode.c exchange/cuda_module.c \
	exchange/nccl_transport.h kernels/cuda/cub.h kernels/cuda/dense.c kernels/cuda/dense.h \
	kernels/cuda/device.c kernels/cuda/device.h kernels/cuda/gpu.h kernels/cuda/queue.c \
	kernels/cuda/queue.h kernels/cuda/sorter.c kernels/cuda/sorter.h kernels/cuda/staging.h \
	kernels/cuda/resize.c
nccl_sources = exchange/nccl_transport.c
cuda_kernels = \
	kernels/cuda/arrays.cu kernels/cuda/dense_sweep.cu kernels/cuda/dense_update.cu \
	kernels/cuda/merge.cu kernels/cuda/pool.cu kernels/cuda/renorm.cu kernels/cuda/bucketize.cu \
	kernels/cuda/sort_ids.cu kernels/cuda/check_ids.cu kernels/cuda/update.cu \
	kernels/cuda/weight_gradients.cu kernels/cuda/dedupe.cu kernels/cuda/map.cu
cuda_kernel_headers = \
	kernels/cuda/columns.cuh kernels/cuda/features.cuh kernels/cuda/launch.cuh \
	kernels/cuda/lists.cuh kernels/cuda/rows.cuh kernels/cuda/rules.cuh kernels/cuda/sorted.cuh \
	kernels/cuda/tuning.h
EXTRA_DIST += $(cuda_kernel_headers) kernels/cuda/nvcc-for-libtool docs/cuda.md

if WITH_CUDA
lib_LTLIBRARIES += shardplan-cuda.la
shardplan_cuda_la_SOURCES = $(cuda_host_sources) $(cuda_kernels) kernels/cuda/cub.cu
shardplan_cuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
shardplan_cuda_la_LIBADD = $(CUDA_LIBS) $(CUDA_RPATH)
shardplan_cuda_la_LDFLAGS = $(module_flags) -export-symbols-regex '^shardplan_cuda_module_v'
if WITH_NCCL
shardplan_cuda_la_SOURCES += $(nccl_sources)
shardplan_cuda_la_CPPFLAGS += -DSP_WITH_NCCL
endif
endif

# With --enable-werror, a kernel that spills or uses local memory fails the build.
nvcc_gates = --compiler-options=-Werror=switch \
	-Xptxas --warn-on-spills,--warn-on-local-memory-usage \
	$(WERROR:-Werror=--Werror=all-warnings)

SUFFIXES = .cu
.cu.lo:
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(LIBTOOL) $(AM_V_lt) --tag=CC --mode=compile \
		$(top_srcdir)/kernels/cuda/nvcc-for-libtool $(NVCC) -std=c++17 -O2 -lineinfo \
		-I$(top_srcdir) -I$(top_srcdir)/include $(CUDA_ARCH_FLAGS) $(nvcc_gates) $(NVCCFLAGS) \
		-MMD -MP -MT $@ -MF $(@:.lo=.d) -c -o $@ $<
# CUB's kernels are not ours to gate.
kernels/cuda/cub.lo: nvcc_gates =
-include $(cuda_kernels:.cu=.d) kernels/cuda/cub.d
CLEANFILES += $(cuda_kernels:.cu=.d) kernels/cuda/cub.d

include tests/emulator/emulator.mk
