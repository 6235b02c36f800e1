AC_INIT([shardplan], [0.1.0])
AC_CONFIG_SRCDIR([include/shardplan/plan.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

# Line tables alone: tracking the variables of the unrolled kernels nearly doubles their build.
: "${CFLAGS=-O2 -g1}" "${CXXFLAGS=-O2 -g1}"
AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT([disable-static])
AC_SYS_LARGEFILE
AC_CANONICAL_HOST
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

PKG_CHECK_MODULES([JANSSON], [jansson >= 2.12])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

SP_CHECK_RUNTIME
SP_CHECK_CUDA

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "$enable_werror" = yes], [WERROR=-Werror])
AC_SUBST([WERROR])

AC_CONFIG_FILES([Makefile shardplan.pc shardplan-runtime.pc])
AC_OUTPUT
