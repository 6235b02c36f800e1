#include "sharders/grid.h"

#include "base/alloc.h"

void sp_grid_chunk(sp_grid *grid, int64_t rows, int64_t row_bands, int64_t columns,
                   int64_t column_bands)
{
    grid->row_bands = row_bands;
    grid->column_bands = column_bands;
    for (int64_t band = 0; band <= row_bands; band++)
        grid->row_cuts[band] = sp_chunk(rows, row_bands, band).offset;
    for (int64_t band = 0; band <= column_bands; band++)
        grid->column_cuts[band] = sp_chunk(columns, column_bands, band).offset;
}

static bool keep_if_whole(sp_grid *grid)
{
    if (grid->row_cuts && grid->column_cuts && grid->ranks)
        return true;
    sp_grid_destroy(grid);
    return false;
}

bool sp_grid_create(sp_grid *grid, int64_t rows, int64_t row_bands, int64_t columns,
                    int64_t column_bands)
{
    *grid = (sp_grid){.row_cuts = SP_NEW(int64_t, row_bands + 1),
                      .column_cuts = SP_NEW(int64_t, column_bands + 1),
                      .ranks = SP_NEW(int, sp_multiply(row_bands, column_bands)),
                      .copies = 1,
                      .copy_stride = 1};
    if (keep_if_whole(grid))
        sp_grid_chunk(grid, rows, row_bands, columns, column_bands);
    return grid->ranks != NULL;
}

bool sp_grid_copy(sp_grid *copy, const sp_grid *grid)
{
    const size_t rows = (size_t)grid->row_bands, columns = (size_t)grid->column_bands;
    *copy = *grid;
    copy->row_cuts = sp_duplicate(grid->row_cuts, rows + 1, sizeof *grid->row_cuts);
    copy->column_cuts = sp_duplicate(grid->column_cuts, columns + 1, sizeof *grid->column_cuts);
    copy->ranks = sp_duplicate(grid->ranks, rows * columns, sizeof *grid->ranks);
    return keep_if_whole(copy);
}

void sp_grid_destroy(sp_grid *grid)
{
    free(grid->row_cuts);
    free(grid->column_cuts);
    free(grid->ranks);
    *grid = (sp_grid){0};
}

int64_t sp_grid_shard_count(const sp_grid *grid)
{
    return grid->row_bands * grid->column_bands * grid->copies;
}

sp_shard sp_grid_shard(const sp_grid *grid, int64_t index)
{
    const int64_t cells = grid->row_bands * grid->column_bands, cell = index % cells;
    const int64_t *rows = &grid->row_cuts[cell % grid->row_bands];
    const int64_t *columns = &grid->column_cuts[cell / grid->row_bands];
    return (sp_shard){.rows = {rows[0], rows[1] - rows[0]},
                      .columns = {columns[0], columns[1] - columns[0]},
                      .rank = grid->ranks[cell] + (int)(index / cells) * grid->copy_stride};
}
