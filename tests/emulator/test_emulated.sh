#!/bin/sh
# The tests of the CUDA module's code, on emulated GPUs.
set -eu
export TEST_DEVICE=cuda TEST_CASES=6

emulate() {
    echo "== $*"
    "$SOURCE_DIR/tests/with-cuda-emulator" "$@"
}

cd "$BUILD_DIR/tests"
emulate kernels/test_kernels
emulate kernels/test_cuda_device
emulate exchange/test_cuda_backend
emulate exchange/test_waits
emulate step/test_cuda_counts
emulate step/test_cuda_step
emulate step/test_no_wait
emulate checkpoint/test_checkpoint
emulate checkpoint/test_checksums
emulate step/test_misuse
emulate step/test_kept
emulate step/test_property
emulate step/test_dynamic
emulate serve/test_serve
