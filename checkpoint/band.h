/* The bands of a checkpoint that a rank takes part in. A band is a run of a tensor's rows, and so
 * contiguous in the file, with the cells that hold it side by side. */
#ifndef SP_CHECKPOINT_BAND_H
#define SP_CHECKPOINT_BAND_H

#include "checkpoint/contents.h"

typedef struct {
    int rank;
    int64_t turn; /* how many of the band's earlier cells lie on that rank */
    sp_range columns;
    int64_t bytes, start;   /* of one row; and of the cells to its left */
    char *data;             /* device memory; NULL on other ranks */
    struct sp_store *store; /* NULL; or that of a dynamic table, whose rows lie in another order */
    const sp_shard_selection *selected; /* NULL where it saves or loads all its rows */
} sp_band_cell;

typedef struct {
    size_t tensor;    /* in the contents */
    bool is_selected; /* its rows do not lie together in the cells */
    bool is_repeat;   /* another band has the same rows */
    sp_range rows;
    shardplan_dtype dtype;
    int64_t width, row_bytes, cells_bytes, widest_cell;
    size_t cell_count;
    const sp_band_cell *cells;   /* turn by turn */
    int member_count, own_place; /* the cells' ranks, each once; and which of them is this one */
    const int *members;
} sp_file_band;

typedef struct {
    const shardplan_runtime *runtime;
    const sp_checkpoint_contents *contents;
    bool saving; /* then only one of several copies takes part */
    sp_band_cell *cells;
    int *members;
    int64_t *cells_on_rank;
} sp_bands;

/* False when out of memory. Either way, end with sp_bands_destroy(). */
bool sp_bands_create(sp_bands *bands, const shardplan_runtime *runtime,
                     const sp_checkpoint_contents *contents, bool saving);
void sp_bands_destroy(sp_bands *bands);

/* Ranks meet the bands that they share in the same order, so exchanges in them cannot deadlock. */
void sp_visit_bands(sp_bands *bands, void (*visit)(const sp_file_band *band, void *context),
                    void *context);

#endif
