libruntime_la_SOURCES += \
	embedding/admission.c embedding/admission.h embedding/distinct.c embedding/distinct.h \
	embedding/bags.c embedding/bags.h embedding/slots.c embedding/slots.h \
	embedding/backward.c embedding/context.c embedding/context.h embedding/forward.c \
	embedding/inputs.c embedding/inputs.h embedding/kept.c embedding/kept.h \
	embedding/kept_update.c embedding/lists.c embedding/lists.h \
	embedding/outputs.c embedding/outputs.h embedding/overlap.c embedding/overlap.h \
	embedding/pooling.c embedding/pooling.h \
	embedding/renorm.c embedding/renorm.h embedding/replicas.c embedding/replicas.h \
	embedding/route.c embedding/row_updates.c embedding/row_updates.h embedding/step.c \
	embedding/step.h embedding/update.c embedding/update.h embedding/weight_gradients.c \
	embedding/weight_gradients.h

if WITH_MPI
TESTS += tests/tools/test_nan.py
endif
EXTRA_DIST += tests/tools/test_nan.py
