libruntime_la_SOURCES += \
	serve/apply.c serve/index.c serve/index.h serve/lookup.c serve/model.h serve/open.c \
	serve/table.c serve/table.h
pkginclude_HEADERS += include/shardplan/serve.h
