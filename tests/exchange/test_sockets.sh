#!/bin/sh
# Four ranks that callbacks join over socket pairs get the bits that they get over MPI.
set -eu
export TEST_RANKS=4 TEST_CASES=12
cd "$BUILD_DIR/tests"

bits() {
    output=$("$@" step/test_property)
    echo "$output" | grep '^Bits'
}

# The MPI module is named as a file that does not exist, so nothing can load it.
on_sockets() {
    TEST_COMM=sockets SHARDPLAN_MPI_MODULE=/absent "$@"
}

same() {
    over_mpi=$(bits "$@")
    over_sockets=$(bits on_sockets "$@")
    echo "$*: $over_mpi over MPI, $over_sockets over sockets"
    [ "$over_mpi" = "$over_sockets" ]
}

same env
same env SHARDPLAN_SHARED_MEMORY=0
same env TEST_DEVICE=cuda TEST_CASES=2 "$SOURCE_DIR/tests/with-cuda-emulator"
on_sockets dense/test_layers
on_sockets checkpoint/test_checkpoint
