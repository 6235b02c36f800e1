#include "kernels/cpu/workspace.h"

#include "base/arena.h"

static sp_sorted_ids take_arrays(sp_arena *arena, const sp_row_update *job,
                                 const sp_lookup *lookups)
{
    sp_sorted_ids sorted = {.lookups = lookups + job->first_lookup, .is_plain = true};
    size_t terms = 0;
    bool any_max = false;
    for (uint32_t i = 0; i < job->lookups; i++) {
        const sp_lookup *lookup = &lookups[job->first_lookup + i];
        sorted.listed += lookup->list.count;
        terms += sp_term_count(lookup);
        any_max |= lookup->is_max;
        sorted.is_plain &= !lookup->is_max && lookup->matrix.dtype == SHARDPLAN_FP32;
    }
    sorted.ids = SP_TAKE(arena, sp_sorted_id, sorted.listed);
    sorted.spare = SP_TAKE(arena, sp_sorted_id, sorted.listed);
    if (job->action == SP_RENORM)
        return sorted;
    sorted.terms = SP_TAKE(arena, sp_term, terms);
    sorted.max_terms = any_max ? SP_TAKE(arena, sp_max_term, terms) : NULL;
    sorted.block_sums =
        SP_TAKE(arena, float, (size_t)(sorted.listed / SP_BLOCK_IDS) * job->cell.width);
    return sorted;
}

static sp_update_memory take_heads(sp_arena *arena, const sp_row_update *jobs, size_t count,
                                   int threads)
{
    sp_update_memory memory = {0};
    for (size_t i = 0; i < count; i++) {
        if (jobs[i].cell.width > SP_STACK_FLOATS)
            memory.thread_floats =
                SP_MAX(memory.thread_floats, sp_round_up(jobs[i].cell.width, 32));
    }
    memory.places = SP_TAKE(arena, sp_update_place, count);
    memory.warm = SP_TAKE(arena, sp_region, threads);
    memory.thread_rows = SP_TAKE(arena, float, memory.thread_floats *(size_t)threads);
    return memory;
}

size_t sp_update_workspace(const sp_device *device, const sp_row_update *jobs, size_t count,
                           const sp_lookup *lookups)
{
    sp_arena arena = {0};
    take_heads(&arena, jobs, count, device->threads);
    for (size_t i = 0; i < count; i++)
        take_arrays(&arena, &jobs[i], lookups);
    return arena.used;
}

/* A job is solo if those after it keep the other threads busy meanwhile. */
static void choose_solos(sp_update_place *places, const sp_row_update *jobs, size_t count,
                         int threads)
{
    double later = 0;
    for (size_t i = count; i-- > 0;) {
        const double work = (double)sp_update_bytes(&jobs[i], places[i].sorted.listed);
        places[i].is_solo =
            !jobs[i].row_sums && (work * (threads - 1) <= later || work <= (double)SP_SHARE_BYTES);
        later += work;
    }
}

sp_update_memory sp_place_updates(const sp_queue *queue, const sp_row_update *jobs, size_t count,
                                  const sp_lookup *lookups, bool second_pass)
{
    const int threads = queue->device->threads;
    sp_arena arena = {.base = queue->workspace};
    const sp_update_memory memory = take_heads(&arena, jobs, count, threads);
    if (second_pass)
        return memory;
    /* NOLINTBEGIN(clang-analyzer-core.NullDereference): the workspace is reserved */
    for (int thread = 0; thread < threads; thread++)
        memory.warm[thread] = (sp_region){0};
    for (size_t i = 0; i < count; i++) {
        const size_t before = arena.used;
        memory.places[i].sorted = take_arrays(&arena, &jobs[i], lookups);
        memory.places[i].region = (sp_region){arena.base + before, arena.used - before};
    }
    /* NOLINTEND(clang-analyzer-core.NullDereference) */
    choose_solos(memory.places, jobs, count, threads);
    return memory;
}

sp_sorted_ids sp_warm_arrays(const sp_row_update *job, const sp_lookup *lookups, sp_region own,
                             sp_region *warm)
{
    if (warm->bytes < own.bytes)
        *warm = own;
    return take_arrays(&(sp_arena){.base = warm->start}, job, lookups);
}
