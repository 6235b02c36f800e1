/* A served table. Its rows in the file are mapped, and the rows of applied files lie in memory
 * right behind them. So the kernels see one array, whichever holds a row. */
#ifndef SP_SERVE_TABLE_H
#define SP_SERVE_TABLE_H

#include "checkpoint/origin.h"
#include "serve/index.h"

typedef struct {
    char *start;
    size_t bytes;
} sp_mapping;

typedef struct {
    uint64_t key;
    uint32_t row;
} sp_keyed_row;

typedef struct {
    const sp_table *table;
    sp_cell cell; /* with all the rows that it may ever have */
    uint32_t file_rows;
    uint32_t zero_row; /* the first behind them, which a dynamic table's unknown ids read */
    /* Of a dynamic table: the ids, by rising key; or where the file has another order, the keys. */
    const int64_t *ids;
    sp_keyed_row *ordered;
    sp_index indexes[2]; /* one for each side of the model */

    /* The rest is for the thread that applies. */
    sp_mapping rows_mapping, ids_mapping;
    sp_origin origins[SP_PARTS];
    sp_base base;      /* {0} until changes need it */
    uint32_t next_row; /* the first that has never been used */
    uint32_t *vacant;
    size_t vacant_count, vacant_capacity;
} sp_served_table;

/* `table` and `origins` are given. Whatever the outcome, end with sp_served_table_close(). */
shardplan_status sp_served_table_open(sp_served_table *served, size_t table_count,
                                      shardplan_error **error);
void sp_served_table_close(sp_served_table *served);

/* Gives memory to so many rows from next_row on. */
shardplan_status sp_make_room_for_rows(sp_served_table *served, size_t count, const char *path,
                                       shardplan_error **error);

/* Of a dynamic table; zero_row if the file lacks the key. */
uint32_t sp_row_in_file(const sp_served_table *served, uint64_t key);

#endif
