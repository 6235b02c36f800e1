/* What a test can see and set of the emulator. */
#ifndef SP_TESTS_EMULATOR_CONTROLS_H
#define SP_TESTS_EMULATOR_CONTROLS_H

#include "base/common.h"

/* CUDA's cudaStreamPerThread. */
#define SP_PER_THREAD_STREAM ((void *)0x2)

typedef struct {
    long waits;                /* of the host for the device */
    long allocations;          /* of device and pinned memory */
    long failing_allocation;   /* the one of this number fails, counted from 1 */
    long launches;             /* of kernels */
    long sorts;                /* by CUB, which are several launches and memsets each */
    long uploads;              /* copies from the host to the device */
    long other_copies;         /* and memsets */
    long pointer_queries;      /* that ask the driver what an address is */
    long default_stream_items; /* all that was queued there */
    int current_gpu;           /* -1 for none */
    int slices_per_card;       /* above 1, the GPUs are MIG slices that share a bus id */
    void *(*create_stream)(void);
    void (*capture)(void *stream); /* from now on its work makes the graph; NULL ends that */
    void (*replay)(void *stream);  /* queues the graph */
} sp_emulator_controls;

SP_BEGIN_C
extern sp_emulator_controls sp_emulator;

/* For a test program, which it ends unless that runs under tests/with-cuda-emulator. */
sp_emulator_controls *sp_find_emulator(void);
SP_END_C

#endif
