/* The choices that only a GPU can settle. The GPU kit sweeps each through the values beside it.
 * None changes a result's bits. */
#ifndef SP_KERNELS_CUDA_TUNING_H
#define SP_KERNELS_CUDA_TUNING_H

/* Rows that a pooling thread loads before it adds the first. */
#ifndef SP_POOL_IN_FLIGHT
#define SP_POOL_IN_FLIGHT 8 /* sweep: 2 4 8 */
#endif

/* Blocks that must fit a multiprocessor, which limits a thread's registers. */
#ifndef SP_POOL_BLOCKS
#define SP_POOL_BLOCKS 4 /* sweep: 3 4 5 */
#endif

/* A team takes as many short bags as hold about so many ids. */
#ifndef SP_POOL_RUN_IDS
#define SP_POOL_RUN_IDS 16 /* sweep: 8 16 32 */
#endif

/* Sorted ids whose gradients and rows an updating thread loads together. Rules with state for each
 * element take half as many. */
#ifndef SP_UPDATE_IN_FLIGHT
#define SP_UPDATE_IN_FLIGHT 4 /* sweep: 2 4 8 */
#endif

#ifndef SP_UPDATE_BLOCKS
#define SP_UPDATE_BLOCKS 3 /* sweep: 2 3 4 */
#endif

#endif
