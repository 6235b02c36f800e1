/* Whole bags from their partial bags, and the way back. */
#include "kernels/cpu/bags.h"
#include "kernels/cpu/isa.h"

/* Rows wider than a panel are taken panel by panel, this many at a time. */
enum { BAGS_PER_ROUND = 8, ANY_VECTORS = 32 };

typedef struct {
    const sp_merge *jobs;
    const sp_bag_matrix *parts;
    bool streams;
} merge_call;

typedef struct {
    void *values;
    uint32_t *winners;
    shardplan_dtype dtype;
} slot;

SP_INLINE slot bag_row(const sp_bag_matrix *matrix, int64_t row)
{
    return (slot){sp_bag_values(matrix, row),
                  matrix->winners ? matrix->winners + row * matrix->winner_stride : NULL,
                  matrix->dtype};
}

/* Walks the partial bags of one bag. */
typedef struct {
    const sp_bag_matrix *parts;
    const sp_pick *picks;
    int64_t bag;
    uint32_t next, end;
} part_walk;

SP_INLINE part_walk walk_parts(const sp_merge *job, const sp_bag_matrix *parts, int64_t bag)
{
    part_walk walk = {parts + job->first_part, job->picks, bag, 0, job->parts};
    if (job->picks) {
        walk.next = sp_bag_start(job->offsets, (size_t)bag);
        walk.end = sp_bag_start(job->offsets, (size_t)bag + 1);
    }
    return walk;
}

SP_INLINE bool next_part(part_walk *walk, slot *part)
{
    while (walk->next < walk->end) {
        const uint32_t i = walk->next++;
        const sp_pick pick = walk->picks ? walk->picks[i] : (sp_pick){i, (uint32_t)walk->bag};
        if (pick.slot != SP_NONE) {
            *part = bag_row(&walk->parts[pick.band], pick.slot);
            return true;
        }
    }
    return false;
}

static void max_parts(part_walk all, size_t width, slot out)
{
    const sp_bit_vector none = ~(sp_bit_vector){0};
    for (size_t c = 0; c < width; c += SP_LANES) {
        const unsigned lanes = sp_lanes_at(c, width);
        sp_vector best = {0};
        sp_bit_vector winner = none;
        slot part;
        for (part_walk walk = all; next_part(&walk, &part);) {
            const sp_vector value = sp_load_stored(part.values, part.dtype, c, lanes);
            const sp_bit_vector position =
                part.winners ? (sp_bit_vector)sp_load(part.winners + c, lanes) : (sp_bit_vector){0};
            const sp_int_vector wins =
                (position != none) & ((winner == none) | sp_exceeding(value, best) |
                                      (~sp_exceeding(best, value) & (position < winner)));
            best = sp_select(wins, value, best);
            winner = (sp_bit_vector)sp_select(wins, (sp_vector)position, (sp_vector)winner);
        }
        sp_store_stored(out.values, out.dtype, c, best, lanes);
        if (out.winners)
            sp_store(out.winners + c, (sp_vector)winner, lanes);
    }
}

typedef struct {
    const sp_merge *job;
    const sp_bag_matrix *parts;
    int64_t first_bag, end_bag;
    size_t column, columns;
} panel;

/* These loops keep off the stack: a store there would queue behind those that miss the cache. */
SP_INLINE void combine_panel(size_t vectors, bool streams, bool picks, panel p)
{
    sp_merge job = *p.job; /* a copy, as the stores could alias it */
    job.picks = picks ? job.picks : NULL;
    const size_t columns = streams ? vectors * SP_LANES : p.columns;
    for (int64_t bag = p.first_bag; bag < p.end_bag; bag++) {
        sp_vector sums[SP_PANEL_VECTORS];
        SP_EACH_VECTOR (v, vectors)
            sums[v] = (sp_vector){0};
        slot part;
        for (part_walk walk = walk_parts(&job, p.parts, bag); next_part(&walk, &part);) {
            const float *row = (float *)part.values + p.column;
            sp_prefetch_panel(sp_bytes_after(row, SP_LIST_BYTES_AHEAD), vectors, SHARDPLAN_FP32);
            SP_EACH_VECTOR (v, vectors)
                sums[v] += sp_load(row + v * SP_LANES, sp_panel_lanes(v, vectors, columns));
        }
        if (job.scales) {
            SP_EACH_VECTOR (v, vectors)
                sums[v] *= job.scales[bag];
        }
        float *out = (float *)job.whole.values + bag * job.whole.stride + p.column;
        if (!streams)
            sp_prefetch_output(out, job.whole.stride, vectors, columns);
        SP_EACH_VECTOR (v, vectors)
            sp_write(out + v * SP_LANES, sums[v], sp_panel_lanes(v, vectors, columns), streams);
    }
}

SP_INLINE void spread_panel(size_t vectors, bool streams, bool picks, panel p)
{
    sp_merge job = *p.job;
    job.picks = picks ? job.picks : NULL;
    const size_t columns = streams ? vectors * SP_LANES : p.columns;
    /* The caller's rows lie too far apart for the processor to see a stream. */
    const size_t ahead =
        sp_rows_ahead(job.width * sizeof(float)) / 2 * (size_t)job.whole.stride * sizeof(float);
    for (int64_t bag = p.first_bag; bag < p.end_bag; bag++) {
        const float *whole = (float *)job.whole.values + bag * job.whole.stride + p.column;
        const float scale = job.scales ? job.scales[bag] : 1;
        sp_prefetch_panel(sp_bytes_after(whole, ahead), vectors, SHARDPLAN_FP32);
        if (!streams)
            sp_prefetch_line(sp_bytes_after(whole + columns - 1, ahead));
        slot part;
        for (part_walk walk = walk_parts(&job, p.parts, bag); next_part(&walk, &part);) {
            SP_EACH_VECTOR (v, vectors) {
                const unsigned lanes = sp_panel_lanes(v, vectors, columns);
                sp_write((float *)part.values + p.column + v * SP_LANES,
                         sp_load(whole + v * SP_LANES, lanes) * scale, lanes, streams);
            }
        }
    }
}

SP_INLINE void merge_panel(size_t vectors, bool spreads, bool streams, panel p)
{
    if (spreads && p.job->picks)
        spread_panel(vectors, streams, true, p);
    else if (spreads)
        spread_panel(vectors, streams, false, p);
    else if (p.job->picks)
        combine_panel(vectors, streams, true, p);
    else
        combine_panel(vectors, streams, false, p);
}

SP_INLINE void merge_panels(bool spreads, bool streams, const sp_merge *job,
                            const sp_bag_matrix *parts, sp_range bags)
{
    const int64_t end = bags.offset + bags.size;
    const int64_t round = sp_panel_columns(job->width) < job->width ? BAGS_PER_ROUND : bags.size;
    for (panel p = {job, parts, .first_bag = bags.offset}; p.first_bag < end;
         p.first_bag = p.end_bag) {
        p.end_bag = SP_MIN(p.first_bag + round, end);
        for (p.column = 0; p.column < job->width; p.column += p.columns) {
            p.columns = sp_panel_columns(job->width - p.column);
            if (streams) {
                SP_FOR_PANEL(p.columns, merge_panel, spreads, true, p)
            } else {
                SP_FOR_PANEL(p.columns, merge_panel, spreads, false, p)
            }
        }
    }
}

static bool is_all_fp32(const sp_merge *job, const sp_bag_matrix *parts)
{
    bool is = job->whole.dtype == SHARDPLAN_FP32;
    for (uint32_t i = job->first_part; i < job->first_part + job->parts; i++)
        is &= parts[i].dtype == SHARDPLAN_FP32;
    return is;
}

/* For matrices of any types. A row's sums are few vectors at a time, which stay in the cache. */
static void merge_any(bool spreads, const sp_merge *job, const sp_bag_matrix *parts, sp_range bags)
{
    const size_t width = job->width;
    for (int64_t bag = bags.offset; bag < bags.offset + bags.size; bag++) {
        const slot whole = bag_row(&job->whole, bag);
        const float scale = job->scales ? job->scales[bag] : 1;
        for (size_t first = 0; first < width; first += ANY_VECTORS * SP_LANES) {
            const size_t end = SP_MIN(first + ANY_VECTORS * SP_LANES, width);
            sp_vector row[ANY_VECTORS];
            for (size_t c = first, v = 0; c < end; c += SP_LANES, v++)
                row[v] =
                    spreads
                        ? sp_load_stored(whole.values, whole.dtype, c, sp_lanes_at(c, end)) * scale
                        : (sp_vector){0};
            slot part;
            for (part_walk walk = walk_parts(job, parts, bag); next_part(&walk, &part);) {
                for (size_t c = first, v = 0; c < end && spreads; c += SP_LANES, v++)
                    sp_store_stored(part.values, part.dtype, c, row[v], sp_lanes_at(c, end));
                for (size_t c = first, v = 0; c < end && !spreads; c += SP_LANES, v++)
                    row[v] += sp_load_stored(part.values, part.dtype, c, sp_lanes_at(c, end));
            }
            for (size_t c = first, v = 0; c < end && !spreads; c += SP_LANES, v++)
                sp_store_stored(whole.values, whole.dtype, c, row[v] * scale, sp_lanes_at(c, end));
        }
    }
}

static void combine_share(const void *context, size_t index, sp_share share)
{
    const merge_call *call = context;
    const sp_merge *job = &call->jobs[index];
    const sp_range bags = sp_share_of(share, job->bags);
    if (!job->is_max && !is_all_fp32(job, call->parts))
        merge_any(false, job, call->parts, bags);
    else if (!job->is_max)
        merge_panels(false,
                     call->streams &&
                         sp_fills_lines(job->whole.values, job->whole.stride, job->width),
                     job, call->parts, bags);
    for (int64_t bag = bags.offset; job->is_max && bag < bags.offset + bags.size; bag++)
        max_parts(walk_parts(job, call->parts, bag), job->width, bag_row(&job->whole, bag));
}

/* The processor fills only a few lines at once, so many parts need rows of whole lines. */
static bool can_stream_parts(const sp_merge *job, const sp_bag_matrix *parts)
{
    bool can = job->parts <= 2 || job->width * sizeof(float) % SP_LINE_BYTES == 0;
    for (uint32_t i = job->first_part; can && i < job->first_part + job->parts; i++)
        can = sp_fills_lines(parts[i].values, parts[i].stride, job->width);
    return can;
}

static void spread_share(const void *context, size_t index, sp_share share)
{
    const merge_call *call = context;
    const sp_merge *job = &call->jobs[index];
    const sp_range bags = sp_share_of(share, job->bags);
    if (!is_all_fp32(job, call->parts))
        merge_any(true, job, call->parts, bags);
    else
        merge_panels(true, call->streams && can_stream_parts(job, call->parts), job, call->parts,
                     bags);
    for (int64_t bag = bags.offset; job->whole.winners && bag < bags.offset + bags.size; bag++) {
        slot part;
        for (part_walk walk = walk_parts(job, call->parts, bag); next_part(&walk, &part);) {
            if (part.winners)
                memcpy(part.winners, bag_row(&job->whole, bag).winners,
                       job->width * sizeof *part.winners);
        }
    }
}

static uint64_t merge_bytes(const void *context, size_t index)
{
    const sp_merge *job = &((const merge_call *)context)->jobs[index];
    return job->bags * (uint64_t)job->width * sizeof(float) * (job->picks ? 2 : 1 + job->parts);
}

static void merge(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                  void (*run)(const void *, size_t, sp_share))
{
    uint64_t written = 0;
    for (size_t i = 0; i < count; i++)
        written += jobs[i].bags * (uint64_t)jobs[i].width * sizeof(float);
    const merge_call call = {jobs, parts, written > SP_STREAMING_BYTES};
    sp_run_tasks(&(sp_tasks){&call, count, merge_bytes, run, SP_SHARE_BYTES},
                 queue->device->threads);
}

static void combine(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                    size_t part_count)
{
    (void)part_count;
    merge(queue, jobs, count, parts, combine_share);
}

static void spread(sp_queue *queue, const sp_merge *jobs, size_t count, const sp_bag_matrix *parts,
                   size_t part_count)
{
    (void)part_count;
    merge(queue, jobs, count, parts, spread_share);
}

void SP_ISA(sp_use_merge_kernels)(sp_device_ops *ops)
{
    ops->combine = combine;
    ops->spread = spread;
}
