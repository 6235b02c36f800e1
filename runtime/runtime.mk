libruntime_la_SOURCES += \
	kernels/budget.c kernels/budget.h kernels/device.h kernels/jobs.h runtime/caller_memory.c \
	runtime/create.c runtime/layer_gradients.c runtime/layer_gradients.h runtime/layout.c \
	runtime/layout.h runtime/optimizer.c runtime/optimizer.h runtime/runtime.c \
	runtime/runtime.h runtime/shards.c runtime/shards.h runtime/quantize_rows.c runtime/tracking.c runtime/tracking.h \
	runtime/store.c runtime/store.h \
	runtime/store_memory.c runtime/store_memory.h runtime/store_order.c runtime/store_order.h \
	runtime/store_state.h \
	kernels/map.h
