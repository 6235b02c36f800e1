# SP_CHECK_RUNTIME: OpenMP, xxHash, MPI and OpenBLAS, unless only the planner is wanted.
AC_DEFUN([SP_CHECK_RUNTIME], [
AC_ARG_ENABLE([runtime],
    [AS_HELP_STRING([--disable-runtime], [build the planner alone: libshardplan and shardplan])])
AC_ARG_WITH([mpi],
    [AS_HELP_STRING([--without-mpi], [build no MPI module, so that mpirun cannot start ranks])])
AS_IF([test "$enable_runtime" = no], [with_mpi=no], [
    AC_OPENMP
    AS_IF([test "$ac_cv_prog_c_openmp" = unsupported], [AC_MSG_ERROR(
        [$CC has no OpenMP. Install its OpenMP library, or pass --disable-runtime.])])
    # "omp simd" is a hint, but clang warns wherever it does not take it.
    AC_CHECK_DECL([__clang__], [OPENMP_CFLAGS="$OPENMP_CFLAGS -Wno-pass-failed"])
    # Its code is compiled in from the header, so nothing links it.
    PKG_CHECK_MODULES([XXHASH], [libxxhash >= 0.8.0], [], [AC_MSG_ERROR(
        [xxHash 0.8 or later was not found. Install it, or pass --disable-runtime.])])
    SP_FIND_CBLAS
])
AS_IF([test "$with_mpi" != no], [
    PKG_CHECK_MODULES([MPI], [ompi-c], [], [AC_MSG_ERROR(
        [Open MPI was not found. Install it, set MPI_CFLAGS and MPI_LIBS, or pass --without-mpi.])])
    AC_DEFINE([SP_WITH_MPI], [1], [The MPI module is built.])
])
AM_CONDITIONAL([WITH_RUNTIME], [test "$enable_runtime" != no])
AM_CONDITIONAL([WITH_MPI], [test "$with_mpi" != no])
AM_CONDITIONAL([WITH_CBLAS], [test "$have_cblas" = yes])
AM_CONDITIONAL([X86_64], [test "$host_cpu" = x86_64])
])

# SP_FIND_CBLAS: the name by which dense layers load OpenBLAS. Only a benchmark links it.
AC_DEFUN([SP_FIND_CBLAS], [
AC_ARG_VAR([CBLAS_LIBRARY], [the name or path that dlopen gets for OpenBLAS])
PKG_CHECK_MODULES([CBLAS], [openblas], [have_cblas=yes], [have_cblas=no])
AC_MSG_CHECKING([for the name of the OpenBLAS library])
AS_IF([test -z "$CBLAS_LIBRARY" && test "$have_cblas" = yes], [
    sp_saved_libs=$LIBS
    LIBS="$CBLAS_LIBS $LIBS"
    AC_LINK_IFELSE([AC_LANG_CALL([], [cblas_sgemm])], [CBLAS_LIBRARY=`
        $OBJDUMP -p conftest$EXEEXT | sed -n 's/^ *NEEDED  *\(.*blas.*\)/\1/p' | sed 1q`])
    LIBS=$sp_saved_libs
])
AC_MSG_RESULT([${CBLAS_LIBRARY:=libopenblas.so.0}])
AC_DEFINE_UNQUOTED([SP_CBLAS_LIBRARY], ["$CBLAS_LIBRARY"], [What dlopen gets for OpenBLAS.])
])
