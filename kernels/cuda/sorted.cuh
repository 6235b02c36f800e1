/* A call's ids in the order of their rows. The kernels that change rows take them in tiles, one id
 * for each thread of a block. */
#ifndef SP_KERNELS_CUDA_SORTED_CUH
#define SP_KERNELS_CUDA_SORTED_CUH

#include "kernels/cuda/cub.h"
#include "kernels/cuda/lists.cuh"

namespace sp
{

/* An id's key is first_key + its row, or first_key + rows if it takes no part. So the sort keeps
 * the jobs in order, and each has the same pairs before and after. */
struct Update {
    sp_row_update job;
    uint64_t first_carry; /* in floats; each of its tiles may carry a row's sum to the next */
    uint32_t first_pair, ids, first_key;
    bool is_whole; /* its rows, state and gradients all move 4 columns at a time */
};

/* A lookup whose ids are sorted. A pair's value is first_value + the id's bag. Where the id has a
 * weight or a position it is first_value + the id's index, and `bags` keeps the bag. */
struct Source {
    sp_lookup lookup;
    uint32_t *bags;
    uint32_t first_pair, ids, first_key, first_value;
};

/* What all the jobs of a call share. */
struct Updates {
    const Update *updates;
    const Source *sources;
    sp_pairs sorted;
    float *carries;
};

/* One job's sorted ids, counted from 0. */
struct SortedIds {
    const Updates &all;
    const Update &update;

    /* The cell's row count stands for no row, as it does before the first id and past the last. */
    SP_DEVICE uint32_t row(uint32_t index) const
    {
        if (index >= update.ids)
            return update.job.cell.rows;
        return __ldg(&all.sorted.keys[update.first_pair + index]) - update.first_key;
    }

    /* The cells of one row band agree on this place, since they sort the same ids. */
    SP_DEVICE float *row_sum(uint32_t last_id, uint32_t its_row) const
    {
        return update.job.row_sums + (update.job.cell.rows <= update.ids ? its_row : last_id);
    }
};

/* Each takes the jobs of its own actions that are due in this pass. */
void launch_updates(sp_queue *queue, const Upload &upload, const Deal &tiles,
                    const Staged<Update> &updates, const Updates &all, bool second_pass);
void launch_renorms(sp_queue *queue, const Upload &upload, const Deal &tiles,
                    const Staged<Update> &updates, const Updates &all, bool second_pass);

} // namespace sp
#endif
