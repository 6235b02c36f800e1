#include "serve/table.h"

#include "base/alloc.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_ROWS (INT64_C(1) << 31)
/* A dynamic table's num_embeddings may be far more than there are addresses. */
#define MOST_GROWTH_BYTES (INT64_C(32) << 30)

enum { ORDER_SAMPLES = 64, READ_WHOLE_IDS = 1 << 16, TABLES_WITH_MOST = 256 };

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static shardplan_status cannot_map(const sp_tensor_entry *tensor, shardplan_error **error)
{
    return sp_fail(error, errno == ENOMEM ? SHARDPLAN_OUT_OF_MEMORY : SHARDPLAN_IO_ERROR,
                   "%s: cannot map tensor \"%s\": %s%s", tensor->file->path, tensor->name,
                   strerror(errno),
                   errno == ENOMEM ? "; each table takes up to five mappings, and three times its "
                                     "size in addresses: see vm.max_map_count and ulimit -v"
                                   : "");
}

/* Gives where the tensor starts, with `spare` bytes of addresses behind its last page. One that the
 * kernels cannot read as it lies is converted into memory. */
static shardplan_status map_tensor(const sp_origin *origin, shardplan_tensor_type type,
                                   size_t bytes, size_t spare, sp_mapping *mapping, char **out,
                                   shardplan_error **error)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const size_t offset = (size_t)(tensor->file->data_start + tensor->begin);
    const bool fits = tensor->type == type && offset % sp_tensor_type_of(type)->bytes == 0;
    const size_t skipped = fits ? offset % page_bytes() : 0;
    const size_t total = sp_round_up(skipped + bytes, page_bytes()) + spare + page_bytes();
    char *start = mmap(NULL, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return cannot_map(tensor, error);
    *mapping = (sp_mapping){start, total};
    *out = start + skipped;
    if (bytes == 0)
        return SHARDPLAN_OK;
    if (fits)
        return mmap(start, skipped + bytes, PROT_READ, MAP_SHARED | MAP_FIXED,
                    tensor->file->descriptor, (off_t)(offset - skipped)) == MAP_FAILED
                   ? cannot_map(tensor, error)
                   : SHARDPLAN_OK;
    if (mprotect(start, bytes, PROT_READ | PROT_WRITE) != 0)
        return cannot_map(tensor, error);
    return sp_read_rows(origin, (sp_range){0, tensor->shape[0]}, type, start, NULL, error);
}

static uint64_t key_at(const sp_served_table *served, size_t place)
{
    return served->ordered ? served->ordered[place].key : sp_mix((uint64_t)served->ids[place]);
}

/* Reading all of a large table's ids would take long, so those that shardplan saved are sampled. */
static bool is_in_order(const sp_served_table *served)
{
    const size_t rows = served->file_rows;
    const bool is_sampled = served->origins[SP_IDS].checksum && rows > READ_WHOLE_IDS;
    const size_t step = is_sampled ? rows / ORDER_SAMPLES : 1;
    for (size_t end = rows; end > step; end -= step) {
        if (key_at(served, end - 2) >= key_at(served, end - 1) ||
            key_at(served, end - 1 - step) >= key_at(served, end - 1))
            return false;
    }
    return true;
}

static int by_key(const void *a, const void *b)
{
    const uint64_t left = ((const sp_keyed_row *)a)->key, right = ((const sp_keyed_row *)b)->key;
    return (left > right) - (left < right);
}

static shardplan_status open_ids(sp_served_table *served, shardplan_error **error)
{
    const sp_tensor_entry *tensor = served->origins[SP_IDS].tensor;
    const size_t rows = served->file_rows;
    char *ids;
    const shardplan_status status =
        map_tensor(&served->origins[SP_IDS],
                   tensor->type == SHARDPLAN_TENSOR_U64 ? tensor->type : SHARDPLAN_TENSOR_I64,
                   rows * sizeof(int64_t), 0, &served->ids_mapping, &ids, error);
    if (status != SHARDPLAN_OK)
        return status;
    served->ids = (const int64_t *)ids;
    if (is_in_order(served))
        return SHARDPLAN_OK;
    sp_keyed_row *ordered = SP_NEW(sp_keyed_row, rows);
    if (!ordered)
        return sp_out_of_memory(error, "the ids of a dynamic table");
    for (uint32_t row = 0; row < rows; row++)
        ordered[row] = (sp_keyed_row){key_at(served, row), row};
    qsort(served->ordered = ordered, rows, sizeof *ordered, by_key);
    for (size_t i = 1; i < rows; i++) {
        if (ordered[i].key == ordered[i - 1].key)
            return sp_fail(error, SHARDPLAN_INVALID, SP_REPEATED_ID, tensor->file->path,
                           tensor->name, served->ids[ordered[i].row], served->table->name);
    }
    return SHARDPLAN_OK;
}

shardplan_status sp_served_table_open(sp_served_table *served, size_t table_count,
                                      shardplan_error **error)
{
    const sp_table *table = served->table;
    const sp_origin *weights = &served->origins[SP_WEIGHTS];
    const int64_t rows = weights->tensor->shape[0];
    const int64_t row_bytes = sp_row_bytes(table->dtype, table->columns);
    if (rows > MOST_ROWS)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: table \"%s\" has %" PRId64 " rows; allowed in a model: up to 2^31",
                       weights->tensor->file->path, table->name, rows);
    const int64_t growth = MOST_GROWTH_BYTES / sp_divide_up((int64_t)table_count, TABLES_WITH_MOST);
    /* While a file is applied, a row may lie there twice. */
    const int64_t spare = SP_MIN(2 * SP_MIN(table->rows, 4 * rows + growth / row_bytes) + 1,
                                 MOST_ROWS - (int64_t)page_bytes());
    char *start;
    shardplan_status status =
        map_tensor(weights, sp_row_formats[table->dtype].file_type, (size_t)(rows * row_bytes),
                   (size_t)((spare + 1) * row_bytes), &served->rows_mapping, &start, error);
    if (status != SHARDPLAN_OK)
        return status;
    const size_t end = sp_round_up((uintptr_t)start + (size_t)(rows * row_bytes), page_bytes());
    served->file_rows = (uint32_t)rows;
    served->zero_row =
        (uint32_t)SP_MAX(sp_divide_up((int64_t)(end - (uintptr_t)start), row_bytes), 1);
    served->next_row = served->zero_row;
    served->cell = (sp_cell){.weights = start,
                             .rows = served->zero_row + (uint32_t)spare,
                             .width = (uint32_t)table->columns,
                             .dtype = table->dtype,
                             .row_bytes = (uint32_t)row_bytes};
    status = sp_make_room_for_rows(served, 1, weights->tensor->file->path, error);
    served->next_row++;
    return status == SHARDPLAN_OK && sp_is_dynamic(table) ? open_ids(served, error) : status;
}

void sp_served_table_close(sp_served_table *served)
{
    if (served->rows_mapping.start)
        (void)munmap(served->rows_mapping.start, served->rows_mapping.bytes);
    if (served->ids_mapping.start)
        (void)munmap(served->ids_mapping.start, served->ids_mapping.bytes);
    free(served->ordered);
    free(served->indexes[0].entries);
    free(served->indexes[1].entries);
    free(served->vacant);
}

shardplan_status sp_make_room_for_rows(sp_served_table *served, size_t count, const char *path,
                                       shardplan_error **error)
{
    const sp_cell *cell = &served->cell;
    if (count > cell->rows - served->next_row)
        return sp_fail(
            error, SHARDPLAN_OUT_OF_MEMORY,
            "%s: table \"%s\" would hold %zu rows beside its file; allowed: up to %" PRIu32
            "; open a newer checkpoint",
            path, served->table->name, served->next_row - served->zero_row + count,
            cell->rows - served->zero_row);
    char *first = (char *)cell->weights + (size_t)served->next_row * cell->row_bytes;
    const size_t before = (uintptr_t)first % page_bytes();
    return count == 0 || mprotect(first - before, before + count * cell->row_bytes,
                                  PROT_READ | PROT_WRITE) == 0
               ? SHARDPLAN_OK
               : sp_out_of_memory(error, "changed rows");
}

/* Keys are spread evenly, so a few guesses find one. Halving bounds the search where they fail. */
uint32_t sp_row_in_file(const sp_served_table *served, uint64_t key)
{
    enum { GUESSES = 8 };
    size_t low = 0, high = served->file_rows;
    uint64_t low_key = 0, high_key = UINT64_MAX;
    for (int turn = 0; low < high; turn++) {
        const double part =
            turn < GUESSES ? (double)(key - low_key) / ((double)(high_key - low_key) + 1) : 0.5;
        const size_t at = SP_MIN(low + (size_t)(part * (double)(high - low)), high - 1);
        const uint64_t found = key_at(served, at);
        if (found == key)
            return served->ordered ? served->ordered[at].row : (uint32_t)at;
        if (found < key)
            low = at + 1, low_key = found;
        else
            high = at, high_key = found;
    }
    return served->zero_row;
}
