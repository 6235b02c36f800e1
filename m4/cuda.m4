# SP_CHECK_CUDA: nvcc and NCCL, for the CUDA module. Each is used if found, unless it is turned off.
AC_DEFUN([SP_CHECK_CUDA], [
AC_ARG_WITH([cuda],
    [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@], [build the CUDA module @<:@if nvcc is found@:>@])])
AC_ARG_WITH([nccl],
    [AS_HELP_STRING([--with-nccl@<:@=DIR@:>@], [exchange between GPUs with NCCL @<:@if found@:>@])])
AC_ARG_WITH([cuda-arch],
    [AS_HELP_STRING([--with-cuda-arch=LIST],
        [GPU architectures, such as 80,90,100; the last also gets PTX @<:@90@:>@])],
    [], [with_cuda_arch=90])
AC_ARG_VAR([NVCC], [CUDA compiler])
AC_ARG_VAR([NVCCFLAGS], [CUDA compiler flags])

have_cuda=no
have_nccl=no
AS_IF([test "$with_cuda" != no && test "$enable_runtime" != no], [SP_FIND_CUDA])
AS_IF([test "$have_cuda" = yes && test "$with_nccl" != no], [SP_FIND_NCCL])
AS_IF([test "$have_cuda" = no && test "${with_cuda:-no}" != no], [AC_MSG_ERROR(
    [the CUDA module needs the runtime, the cuBLAS headers, and a working nvcc of CUDA 12.5 or later. Name the toolkit with --with-cuda=DIR, or pass --without-cuda.])])
AS_IF([test "$have_nccl" = no && test "${with_nccl:-no}" != no], [AC_MSG_ERROR(
    [NCCL needs CUDA, and the header of version 2.22 or later. Name it with --with-nccl=DIR, or pass --without-nccl.])])
AC_MSG_NOTICE([CUDA module: $have_cuda; NCCL: $have_nccl])
AC_SUBST([CUDA_CPPFLAGS])
AC_SUBST([CUDA_LIBS])
AC_SUBST([CUDA_RPATH])
AC_SUBST([CUDA_ARCH_FLAGS])
AM_CONDITIONAL([WITH_CUDA], [test "$have_cuda" = yes])
AM_CONDITIONAL([WITH_NCCL], [test "$have_nccl" = yes])
])

# SP_TRY_CUDA_LIBRARY(NAME, DIR, LIBS, HEADER, CONDITION, IF_FOUND): adds it to the CUDA flags.
AC_DEFUN([SP_TRY_CUDA_LIBRARY], [
sp_cppflags="-isystem $2/include $CUDA_CPPFLAGS"
sp_libdir=$2/lib64
test -d "$sp_libdir" || sp_libdir=$2/lib
sp_libs="-L$sp_libdir $3 $CUDA_LIBS"
# The system's own folders are searched anyway, and naming them would change their order.
test "$2" = /usr && sp_cppflags=$CUDA_CPPFLAGS sp_libs="$3 $CUDA_LIBS"
sp_saved_cppflags=$CPPFLAGS sp_saved_libs=$LIBS
CPPFLAGS="$CPPFLAGS $sp_cppflags" LIBS="$sp_libs $LIBS"
AC_MSG_CHECKING([for $1 in $2])
AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <$4>
    _Static_assert($5, "too old");]], [[int version; return cudaRuntimeGetVersion(&version);]])],
    [AC_MSG_RESULT([yes])
     CUDA_CPPFLAGS=$sp_cppflags CUDA_LIBS=$sp_libs
     test "$2" = /usr || CUDA_RPATH="-R$sp_libdir $CUDA_RPATH"
     $6],
    [AC_MSG_RESULT([no])])
CPPFLAGS=$sp_saved_cppflags LIBS=$sp_saved_libs
])

AC_DEFUN([SP_FIND_CUDA], [
AS_CASE([$with_cuda],
    ["" | yes], [sp_path=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin],
    [sp_path=$with_cuda/bin])
AC_PATH_PROG([NVCC], [nvcc], [], [$sp_path])
AS_IF([test -n "$NVCC"], [
    # nvcc may be a link or a script, so ask it where its toolkit lies.
    sp_cuda=`$NVCC --dryrun -x cu -c /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p'`
    sp_cuda=`cd "${sp_cuda:-/usr}" && pwd`
    SP_TRY_CUDA_LIBRARY([CUDA], [$sp_cuda], [-lcudart_static -lstdc++ -ldl -lrt -lpthread],
        [cuda_runtime_api.h], [CUDART_VERSION >= 12050], [have_cuda=yes])
])
AS_IF([test "$have_cuda" = yes], [
    # cuBLAS is loaded on first use, so building needs only its headers.
    sp_saved_cppflags=$CPPFLAGS CPPFLAGS="$CPPFLAGS $CUDA_CPPFLAGS"
    AC_CHECK_HEADER([cublas_v2.h], [], [have_cuda=no], [/* no other header */])
    CPPFLAGS=$sp_saved_cppflags
])
AS_IF([test "$have_cuda" = yes], [
    for sp_arch in `echo "$with_cuda_arch" | sed 's/sm_//g; s/[[,;]]/ /g'`; do
        $NVCC --list-gpu-code | grep -qx "sm_$sp_arch" || AC_MSG_ERROR(
            [--with-cuda-arch names $sp_arch; allowed: `$NVCC --list-gpu-code | xargs`])
        CUDA_ARCH_FLAGS="$CUDA_ARCH_FLAGS -gencode arch=compute_$sp_arch,code=sm_$sp_arch"
    done
    CUDA_ARCH_FLAGS="$CUDA_ARCH_FLAGS -gencode arch=compute_$sp_arch,code=compute_$sp_arch"
    AC_MSG_CHECKING([whether nvcc works with its host compiler])
    echo '__global__ void kernel() {}' >conftest.cu
    $NVCC $NVCCFLAGS -E conftest.cu >/dev/null 2>&AS_MESSAGE_LOG_FD || have_cuda=no
    AC_MSG_RESULT([$have_cuda])
])
])

AC_DEFUN([SP_FIND_NCCL], [
AS_CASE([$with_nccl], ["" | yes], [sp_nccl=$sp_cuda], [sp_nccl=$with_nccl])
# It is loaded on first use, so only its header is tried. The module searches its folder then.
SP_TRY_CUDA_LIBRARY([NCCL], [$sp_nccl], [], [nccl.h],
    [NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0)], [have_nccl=yes])
])
