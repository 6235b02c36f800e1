libruntime_la_SOURCES += \
	kernels/cpu/cpu.h kernels/cpu/device.c kernels/cpu/kernels.h kernels/cpu/prefetch.h \
	kernels/cpu/sort.c kernels/cpu/sort.h kernels/cpu/tasks.c kernels/cpu/tasks.h \
	kernels/cpu/workspace.c kernels/cpu/workspace.h kernels/cpu/dedupe.c kernels/cpu/map.c \
	kernels/cpu/map.h kernels/cpu/marks.h kernels/cpu/memory.c kernels/cpu/memory.h

# One source, built once per instruction set.
CPU_KERNELS = \
	kernels/cpu/arrays.c kernels/cpu/bags.h kernels/cpu/fused_update.c kernels/cpu/fused_update.h \
	kernels/cpu/gather.c kernels/cpu/gather.h kernels/cpu/gradients.c kernels/cpu/gradients.h \
	kernels/cpu/isa.h kernels/cpu/kernels.c kernels/cpu/maximum.c kernels/cpu/maximum.h \
	kernels/cpu/merge.c kernels/cpu/pool.c kernels/cpu/rules.c kernels/cpu/rules.h \
	kernels/cpu/bucketize.c kernels/cpu/check_ids.c kernels/cpu/vector.h kernels/cpu/row_update.c

noinst_LTLIBRARIES += libportable.la
libportable_la_SOURCES = $(CPU_KERNELS) kernels/cpu/vector_portable.h
libportable_la_CFLAGS = $(libruntime_la_CFLAGS)
libruntime_la_LIBADD += libportable.la

if X86_64
noinst_LTLIBRARIES += libavx2.la libavx512.la
libavx2_la_SOURCES = $(CPU_KERNELS) kernels/cpu/vector_avx2.h
libavx2_la_CFLAGS = $(libruntime_la_CFLAGS) -DSP_USE_AVX2 -mavx2 -mfma -mf16c
libavx512_la_SOURCES = $(CPU_KERNELS) kernels/cpu/vector_avx512.h
libavx512_la_CFLAGS = $(libruntime_la_CFLAGS) -DSP_USE_AVX512 -mavx512f -mavx512bw -mavx512dq \
	-mavx512vl -mfma
libruntime_la_LIBADD += libavx2.la libavx512.la
endif
