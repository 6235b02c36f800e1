/* Floats from the caller, into a quantized table. */
#include "base/alloc.h"
#include "runtime/runtime.h"

#include <inttypes.h>

/* `whole` has the rows as a file would, and `packed` as much room. */
static shardplan_status write_shards(shardplan_runtime *runtime, size_t index, sp_range rows,
                                     const char *whole, char *packed, shardplan_error **error)
{
    const sp_table *table = &runtime->plan->tables[index];
    const sp_stored_shard *shard = &runtime->shards[runtime->states[index].first_shard];
    shardplan_status status = sp_runtime_wait(runtime, error);
    for (size_t s = 0; status == SHARDPLAN_OK && s < runtime->states[index].shard_count;
         s++, shard++) {
        const int64_t bytes = sp_row_bytes(table->dtype, shard->columns.size);
        const int64_t first = SP_MAX(rows.offset, shard->rows.offset);
        const int64_t end = SP_MIN(rows.offset + rows.size, shard->rows.offset + shard->rows.size);
        for (int64_t row = first; row < end; row++)
            sp_cut_row(table->dtype,
                       whole + (row - rows.offset) * sp_row_bytes(table->dtype, table->columns),
                       table->columns, shard->columns, packed + (row - first) * bytes);
        if (first < end)
            status = shardplan_runtime_upload(
                runtime, (char *)shard->weights + (first - shard->rows.offset) * bytes, packed,
                (size_t)((end - first) * bytes), error);
    }
    return status;
}

shardplan_status shardplan_runtime_quantize_rows(shardplan_runtime *runtime, size_t table,
                                                 int64_t first, int64_t count, const float *values,
                                                 shardplan_error **error)
{
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    const sp_table *own = table < runtime->plan->table_count ? &runtime->plan->tables[table] : NULL;
    if (!own || !sp_is_quantized(own->dtype) || sp_is_dynamic(own))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: table is %zu; allowed: one of dtype int8 or int4 that is not dynamic",
                       __func__, table);
    if (first < 0 || count < 0 || first > own->rows - count || (count > 0 && !values))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %" PRId64 " rows from row %" PRId64
                       "; allowed in table \"%s\": rows 0 to %" PRId64
                       ", and values that are not NULL",
                       __func__, count, first, own->name, own->rows - 1);
    const sp_row_format *format = &sp_row_formats[own->dtype];
    const int64_t bytes = sp_row_bytes(own->dtype, own->columns);
    char *whole = SP_NEW(char, 2 * count * bytes);
    status = whole ? SHARDPLAN_OK : sp_out_of_memory(error, "quantizing rows");
    for (int64_t i = 0; status == SHARDPLAN_OK && i < count; i++, values += own->columns) {
        const size_t bad =
            sp_quantize_row(own->dtype, values, (size_t)own->columns, whole + i * bytes);
        if (bad < (size_t)own->columns)
            status = sp_fail(error, SHARDPLAN_INVALID,
                             "table \"%s\" would hold %g at [%" PRId64 ", %zu]; allowed: %s",
                             own->name, values[bad], first + i, bad, format->range);
    }
    if (status == SHARDPLAN_OK)
        status = write_shards(runtime, table, (sp_range){first, count}, whole,
                              whole + count * bytes, error);
    free(whole);
    return status;
}
