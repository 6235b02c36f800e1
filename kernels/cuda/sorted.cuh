/* A call's ids in the order of their rows. The kernels that visit rows take them in tiles, one id
 * for each thread of a block. */
#ifndef SP_KERNELS_CUDA_SORTED_CUH
#define SP_KERNELS_CUDA_SORTED_CUH

#include "kernels/cuda/cub.h"
#include "kernels/cuda/lists.cuh"

namespace sp
{

/* An id's key is first_key + its row, or first_key + rows if it takes no part. So the sort keeps
 * the jobs in order, and each has the same pairs before and after. */
struct Visit {
    sp_visit job;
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
struct Visits {
    const Visit *visits;
    const Source *sources;
    sp_pairs sorted;
    float *carries;
};

/* One job's sorted ids, counted from 0. */
struct SortedIds {
    const Visits &all;
    const Visit &visit;

    /* The cell's row count stands for no row, as it does before the first id and past the last. */
    SP_DEVICE uint32_t row(uint32_t index) const
    {
        if (index >= visit.ids)
            return visit.job.cell.rows;
        return __ldg(&all.sorted.keys[visit.first_pair + index]) - visit.first_key;
    }

    /* The cells of one row band agree on this place, since they sort the same ids. */
    SP_DEVICE float *row_sum(uint32_t last_id, uint32_t its_row) const
    {
        return visit.job.row_sums + (visit.job.cell.rows <= visit.ids ? its_row : last_id);
    }
};

/* Each takes the jobs of its own actions that are due in this pass. */
void launch_updates(sp_queue *queue, const Upload &upload, const Deal &tiles,
                    const Staged<Visit> &visits, const Visits &all, bool second_pass);
void launch_renorms(sp_queue *queue, const Upload &upload, const Deal &tiles,
                    const Staged<Visit> &visits, const Visits &all, bool second_pass);

} // namespace sp
#endif
