/* One request: checks its bags, turns their ids into rows, and pools all features in one call. */
#include "base/arena.h"
#include "base/sized.h"
#include "embedding/bags.h"
#include "embedding/overlap.h"
#include "kernels/cpu/bags.h"
#include "serve/model.h"

#include <sched.h>
#include <stdlib.h>

typedef struct {
    const shardplan_model *model;
    sp_caller caller;
    shardplan_inputs inputs;
    shardplan_matrices outputs;
    const size_t *features;
    /* Beside the inputs. */
    sp_feature_job *jobs;
    sp_checked_ids *results;
    sp_lookup *lookups;
    sp_extent *extents;
    void *memory[2];
    shardplan_error *faults;
} request;

static size_t feature_of(const request *r, size_t input)
{
    return r->features ? r->features[input] : input;
}

static const sp_served_table *table_of(const request *r, size_t input)
{
    return &r->model->tables[r->model->plan->feature_tables[feature_of(r, input)]];
}

static bool allocate(request *r, void **memory, void (*place)(request *, sp_arena *))
{
    sp_arena arena = {0};
    place(r, &arena);
    if (!(*memory = malloc(arena.used + 1))) {
        (void)sp_out_of_memory(&r->faults, "a request");
        return false;
    }
    place(r, &(sp_arena){.base = *memory});
    return true;
}

static void place_jobs(request *r, sp_arena *arena)
{
    r->jobs = SP_TAKE(arena, sp_feature_job, r->inputs.count);
    r->results = SP_TAKE(arena, sp_checked_ids, r->inputs.count);
    r->lookups = SP_TAKE(arena, sp_lookup, r->inputs.count);
    r->extents = SP_TAKE(arena, sp_extent, r->inputs.count);
}

/* If the bounds are valid. Features may share a far longer array of ids. */
static uint32_t ids_in_bags(const sp_feature_job *job)
{
    uint64_t count = job->form == SP_BY_FIXED_LENGTH ? job->bags * (uint64_t)job->bag_length : 0;
    if (job->form == SP_BY_OFFSETS)
        count = (uint64_t)sp_index_at(job->bounds, job->wide_bounds, job->bags) -
                (uint64_t)sp_index_at(job->bounds, job->wide_bounds, 0);
    for (size_t bag = 0; job->form == SP_BY_LENGTHS && bag < job->bags; bag++)
        count += (uint64_t)sp_index_at(job->bounds, job->wide_bounds, bag);
    return count <= (uint64_t)SP_MIN(job->capacity, SP_MAX_IDS) ? (uint32_t)count : 0;
}

static void place_lists(request *r, sp_arena *arena)
{
    for (size_t i = 0; i < r->inputs.count; i++) {
        sp_feature_job *job = &r->jobs[i];
        const sp_served_table *served = table_of(r, i);
        job->offsets = sp_arena_take(arena, (job->bags + (size_t)1) * sizeof(uint32_t), 16);
        job->own_ids = sp_arena_take(arena, job->room * sizeof(uint32_t), 16);
        if (served->table->pooling == SHARDPLAN_POOL_MEAN)
            job->scales = sp_arena_take(arena, job->bags * sizeof(float), 16);
    }
}

static bool read_inputs(request *r)
{
    const size_t features = r->model->plan->feature_count;
    for (size_t i = 0; i < r->inputs.count; i++) {
        shardplan_input input;
        if (feature_of(r, i) >= features)
            sp_add_fault(&r->faults, SHARDPLAN_INVALID,
                         "shardplan_model_lookup: features[%zu] is %td, but the model has %zu", i,
                         (ptrdiff_t)feature_of(r, i), features);
        else if (sp_read_input(&r->inputs, i, &input, &r->faults))
            sp_check_input(&r->caller, feature_of(r, i), &input, &r->faults);
        if (r->faults)
            return false;
        sp_set_job(&r->jobs[i], table_of(r, i)->table, &input);
        r->jobs[i].room = ids_in_bags(&r->jobs[i]);
    }
    return true;
}

static void prepare_lookup(request *r, size_t i, size_t *extents)
{
    sp_feature_job *job = &r->jobs[i];
    const sp_served_table *served = table_of(r, i);
    shardplan_matrix output;
    if (job->checked.fault != SP_INPUT_OK) {
        sp_report_bad_bags(&r->caller, feature_of(r, i), job, &r->inputs, i, &r->faults);
        return;
    }
    if (sp_read_matrix(&r->outputs, i, served->table, &output, &r->faults) != SHARDPLAN_OK)
        return;
    const sp_routed_bags routed = sp_routed_bags_of(job, &job->checked);
    if (routed.bags > 0) {
        sp_check_matrix(&r->caller, feature_of(r, i), &output, routed.bags, false, &r->faults);
        r->extents[(*extents)++] =
            sp_extent_of(&output, served->table, routed.bags, feature_of(r, i));
    }
    r->lookups[i] = (sp_lookup){
        .cell = served->cell,
        .list = {.ids = job->own_ids,
                 .offsets = (uint32_t *)routed.offsets,
                 .weights = job->weights ? (float *)job->weights + job->checked.first : NULL,
                 .bags = routed.bags,
                 .count = job->checked.count},
        .matrix = {.values = output.data, .stride = output.row_stride, .dtype = output.dtype},
        .scales = job->scales,
        .padding = SP_NONE,
        .is_max = served->table->pooling == SHARDPLAN_POOL_MAX,
        .all_inside = true};
}

/* The check has left rows of the file in the list, but for a dynamic table. */
static void find_rows(const sp_served_table *served, const sp_index *index,
                      const sp_feature_job *job, sp_lookup *lookup)
{
    enum { GROUP = 64 }; /* of ids, whose waits for memory overlap */
    const bool is_dynamic = sp_is_dynamic(served->table);
    const bool skips_padding = job->padding >= 0 && (job->has_raw_ids || !job->unpooled);
    if (!is_dynamic && !skips_padding && index->count == 0)
        return;
    const void *ids = sp_routed_bags_of(job, &job->checked).ids;
    uint32_t *rows = lookup->list.ids;
    uint64_t keys[GROUP];
    for (uint32_t first = 0; first < lookup->list.count; first += GROUP, rows += GROUP) {
        const uint32_t count = SP_MIN(lookup->list.count - first, GROUP);
        for (uint32_t i = 0; i < count; i++) {
            const int64_t id = sp_index_at(ids, job->wide_ids, first + i);
            keys[i] = sp_mix(is_dynamic ? (uint64_t)id : rows[i]);
            rows[i] = skips_padding && id == job->padding_id ? SP_NONE : is_dynamic ? 0 : rows[i];
            if (index->count > 0)
                __builtin_prefetch(&index->entries[keys[i] & index->mask]);
        }
        for (uint32_t i = 0; i < count; i++) {
            const uint32_t applied = index->count > 0 ? sp_index_find(index, keys[i])->row : 0;
            if (rows[i] == SP_NONE)
                lookup->all_inside = false;
            else if (applied || is_dynamic)
                rows[i] = applied ? applied : sp_row_in_file(served, keys[i]);
        }
    }
}

static void scale_means(const sp_list *list, float *scales)
{
    for (uint32_t bag = 0, i = 0; bag < list->bags; bag++) {
        uint32_t count = 0;
        for (const uint32_t end = sp_bag_start(list->offsets, bag + 1); i < end; i++)
            count += list->ids[i] != SP_NONE;
        scales[bag] = count ? 1 / (float)count : 0;
    }
}

/* The file stays as it is, so max_norm scales a copy of each id's row. False when out of memory. */
static bool copy_and_limit(request *r, const sp_table *table, sp_lookup *lookup)
{
    const sp_cell from = lookup->cell;
    sp_queue *queue = r->caller.queue;
    uint32_t *ids = lookup->list.ids;
    lookup->cell.rows = lookup->list.count;
    if (!(lookup->cell.weights = malloc((size_t)lookup->list.count * from.row_bytes + 1)))
        return false;
    for (uint32_t i = 0; i < lookup->list.count; i++) {
        if (ids[i] == SP_NONE)
            continue;
        memcpy((char *)lookup->cell.weights + (size_t)i * from.row_bytes,
               (char *)from.weights + (size_t)ids[i] * from.row_bytes, from.row_bytes);
        ids[i] = i;
    }
    const sp_row_update job = {.cell = lookup->cell,
                               .action = SP_RENORM,
                               .lookups = 1,
                               .max_norm = (float)table->max_norm,
                               .norm_type = (float)table->norm_type};
    const sp_lookup named = {.cell = lookup->cell, .list = lookup->list, .padding = SP_NONE};
    queue->workspace_bytes = queue->device->ops->update_workspace(queue->device, &job, 1, &named);
    if (!(queue->workspace = aligned_alloc(256, sp_round_up(queue->workspace_bytes + 1, 256))))
        return false;
    queue->device->ops->update_rows(queue, &job, 1, &named, 1, false);
    free(queue->workspace);
    return true;
}

static atomic_uint *start_reading(const shardplan_model *model, unsigned *side)
{
    sp_readers *readers = &model->turns->readers[(unsigned)sched_getcpu() % SP_READER_STRIPES];
    for (;;) {
        *side = atomic_load(&model->side);
        atomic_fetch_add(&readers->sides[*side], 1);
        if (atomic_load(&model->side) == *side)
            return &readers->sides[*side];
        atomic_fetch_sub(&readers->sides[*side], 1);
    }
}

/* In a small request the waits for memory can only overlap across features. */
static void prefetch_first_row(const sp_served_table *served, const sp_index *index,
                               const sp_feature_job *job)
{
    if (job->checked.fault != SP_INPUT_OK || job->checked.count == 0 ||
        sp_is_dynamic(served->table))
        return;
    const uint32_t row = job->own_ids[0];
    __builtin_prefetch((char *)served->cell.weights + (size_t)row * served->cell.row_bytes);
    if (index->count > 0)
        __builtin_prefetch(&index->entries[sp_mix(row) & index->mask]);
}

static void pool(request *r, unsigned side)
{
    for (size_t i = 0; !r->faults && i < r->inputs.count; i++) {
        const sp_served_table *served = table_of(r, i);
        find_rows(served, &served->indexes[side], &r->jobs[i], &r->lookups[i]);
        if (r->jobs[i].scales)
            scale_means(&r->lookups[i].list, r->jobs[i].scales);
        if (served->table->max_norm > 0 && !copy_and_limit(r, served->table, &r->lookups[i]))
            (void)sp_out_of_memory(&r->faults, "a request");
    }
    if (!r->faults)
        r->model->device->ops->pool(r->caller.queue, r->lookups, r->inputs.count);
    for (size_t i = 0; i < r->inputs.count; i++) {
        if (r->lookups[i].cell.weights != table_of(r, i)->cell.weights)
            free(r->lookups[i].cell.weights);
    }
}

static void serve(request *r)
{
    const size_t count = r->inputs.count, all = r->model->plan->feature_count;
    if (count != r->outputs.count || (!r->features && count != all) || count > SP_MAX_IDS ||
        (count > 0 && (!r->inputs.features || !r->outputs.features))) {
        sp_add_fault(&r->faults, SHARDPLAN_INVALID,
                     "shardplan_model_lookup has %zu inputs and %zu outputs; allowed: one of each "
                     "for each of `features`, or where that is NULL, for the model's %zu",
                     r->inputs.features ? count : 0, r->outputs.features ? r->outputs.count : 0,
                     all);
        return;
    }
    if (!allocate(r, &r->memory[0], place_jobs) || !read_inputs(r) ||
        !allocate(r, &r->memory[1], place_lists))
        return;
    r->model->device->ops->check_ids(r->caller.queue, r->jobs, count, r->results, NULL, 0);
    unsigned side;
    atomic_uint *readers = start_reading(r->model, &side);
    for (size_t i = 0; i < count; i++) {
        r->jobs[i].checked = r->results[i];
        prefetch_first_row(table_of(r, i), &table_of(r, i)->indexes[side], &r->jobs[i]);
    }
    size_t extents = 0, pair[2];
    for (size_t i = 0; !r->faults && i < count; i++)
        prepare_lookup(r, i, &extents);
    if (!r->faults && sp_find_overlap(r->extents, extents, pair))
        sp_report_overlap(&r->caller, pair, false, &r->faults);
    if (!r->faults)
        pool(r, side);
    atomic_fetch_sub(readers, 1);
}

shardplan_status shardplan_model_lookup(const shardplan_model *model, const size_t *features,
                                        const shardplan_inputs *inputs,
                                        const shardplan_matrices *outputs, shardplan_error **error)
{
    if (!model)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: the model is NULL", __func__);
    sp_queue queue = {.device = model->device};
    request r = {model, {model->plan, SP_NO_RANK, &queue}, .features = features};
    if (!sp_read_sized(&r.inputs, sizeof r.inputs, inputs, "shardplan_inputs", &r.faults) &&
        !sp_read_sized(&r.outputs, sizeof r.outputs, outputs, "shardplan_matrices", &r.faults))
        serve(&r);
    free(r.memory[0]);
    free(r.memory[1]);
    const shardplan_status status = shardplan_error_status(r.faults);
    sp_error_move(error, r.faults);
    return status;
}
