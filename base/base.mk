libcore_la_SOURCES += \
	base/alloc.c base/alloc.h base/arena.h base/arithmetic.h base/atomic_file.c base/atomic_file.h \
	base/bytes.c base/clock.h base/common.h base/error.c base/error.h base/half.h base/json/load.c \
	base/json/parse.c base/json/parse.h base/json/write.c base/json/write.h base/library.h \
	base/quantize.h base/random.h base/row_format.c base/row_format.h base/safetensors/file.h \
	base/safetensors/header.c base/safetensors/header.h base/safetensors/open.c \
	base/safetensors/parse.c base/safetensors/read.c base/safetensors/types.c \
	base/safetensors/types.h base/safetensors/weights.c base/safetensors/weights.h \
	base/sized.c base/sized.h base/text.c base/text.h base/unicode.c \
	base/unicode.h sharders/grid.c sharders/grid.h sharders/sharders.c sharders/sharders.h
