/* Where a matrix lies: row bands by column bands, each cell on a rank. */
#ifndef SP_SHARDERS_GRID_H
#define SP_SHARDERS_GRID_H

#include "base/arithmetic.h"

typedef struct {
    int64_t row_bands, column_bands; /* a band may be empty */
    int64_t *row_cuts, *column_cuts; /* [bands + 1], from 0 to the matrix's size */
    int *ranks;                      /* [column_bands][row_bands] */
    int copies, copy_stride;         /* copy k of a cell lies on its rank + k * copy_stride */
} sp_grid;

typedef struct {
    sp_range rows, columns;
    int rank;
} sp_shard;

/* Chunks both ways, with one copy and every cell on rank 0. False when out of memory. */
bool sp_grid_create(sp_grid *grid, int64_t rows, int64_t row_bands, int64_t columns,
                    int64_t column_bands);
/* Chunks anew, within arrays that have room. */
void sp_grid_chunk(sp_grid *grid, int64_t rows, int64_t row_bands, int64_t columns,
                   int64_t column_bands);
bool sp_grid_copy(sp_grid *copy, const sp_grid *grid);
void sp_grid_destroy(sp_grid *grid);

/* Shards count down each column band in turn, and then copy by copy. */
int64_t sp_grid_shard_count(const sp_grid *grid);
sp_shard sp_grid_shard(const sp_grid *grid, int64_t index);

#endif
