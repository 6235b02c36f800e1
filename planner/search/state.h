/* The search under way, and its parts. */
#ifndef SP_PLANNER_SEARCH_STATE_H
#define SP_PLANNER_SEARCH_STATE_H

#include "base/text.h"
#include "planner/cost/tally.h"
#include "planner/cost/transfer.h"

/* A way to cut a table, not yet on any ranks. */
typedef struct {
    shardplan_sharding type;
    int hosts;      /* that it takes the same number of ranks from; 0: any ranks */
    int ranks;      /* in each of those hosts, or in all */
    int64_t shards; /* as the plan would list them */
    sp_shape shape;
    sp_priced_shard cell; /* the first of an even cut */
    double seconds;       /* that it adds to the mean rank */
    double bytes;         /* over all ranks */
    double common_bytes;  /* on each rank */
    unsigned extras;
} sp_option;

/* Where an earlier plan had a table. */
typedef struct {
    sp_grid grid; /* clipped or stretched to the table's size, but on that plan's ranks */
    sp_holdings held;
    bool can_stay; /* its ranks are still there, and its type is allowed */
    sp_placement stay;
} sp_home;

/* An auto table. */
typedef struct {
    sp_table *table;
    sp_option *options; /* the quickest first */
    size_t option_count;
    double least_bytes, least_common_bytes; /* of its options; the last is kept free for it */
    int64_t least_shards;
    double size;   /* larger ones are placed first */
    bool is_rigid; /* it cannot be cut by rows to fit whatever room is left */
    bool is_placed;
    sp_placement placement;
    sp_placement kept; /* from the best pass so far */
    sp_home *home;     /* or NULL */
} sp_item;

/* How one pass weighs a placement. */
typedef struct {
    double weight[SP_SHARD_STAGES];  /* 1 / the mean rank's time once every table is placed */
    double byte_weight;              /* 1 / mean_room */
    double ceiling[SP_SHARD_STAGES]; /* a rank's time up to this does not lengthen the step */
    double byte_seconds;             /* the price of memory */
    double move_seconds;             /* the price of a byte that leaves its home */
    double margin;                   /* bytes that a placement tries to leave on each rank */
    double noise;                    /* blurs the choice of ranks, by this part of a cell */
    unsigned free_extras;            /* taken as paid for already */
    bool is_best_fit;                /* takes the fullest ranks that have room */
} sp_policy;

/* A rank or host, as a place for one cell. */
typedef struct {
    double shortage, score;
    int index;
} sp_candidate;

typedef struct {
    shardplan_plan *plan;
    sp_tally tally;
    sp_item *items;
    size_t count;
    double mean_room;      /* of a rank, before any item; without limits, what they will take */
    double spare_bytes;    /* of the mean rank, if each item takes its least */
    double least_seconds;  /* of a step, if each item could be spread evenly at no cost */
    double enough_seconds; /* a step as quick as this ends the local moves */
    sp_policy policy;
    uint64_t draws;
    int64_t work; /* counts what the search has looked at, in place of a clock */
    bool failed;  /* out of memory */

    /* Scratch, so that trying a placement allocates nothing. */
    sp_grid grid;
    sp_placement trial, best;
    sp_candidate *candidates, *selection, *hosts;
    double *loads, *rooms;
    int64_t *limits;
    int *chosen;
    double *held_shares, *held_middles; /* by rank, of the item that is being placed; from 0 to 1 */
} sp_search;

/* The work of pricing a cell of one feature, where weighing a rank is 1. */
enum { SP_PRICING_WORK = 25 };

static inline int64_t sp_pricing_work(const sp_table *table)
{
    return SP_PRICING_WORK * (int64_t)table->feature_count +
           (table->id_profile ? 10 + (int64_t)table->id_profile->group_count / 2 : 0);
}

/* The most halvings in search of a level. */
enum { SP_LEVEL_STEPS = 48 };

/* Options cut a table into every count of pieces up to this, and into only some past it. */
enum { SP_EVERY_COUNT = 8 };

/* How many times a grid may name each host, on average. */
enum { SP_MOST_HOST_REPEATS = 8 };

/* options.c. False when out of memory. */
bool sp_list_options(sp_search *search);
sp_option sp_price_option(const sp_model *model, const sp_table *table, shardplan_sharding type,
                          int64_t hosts, int64_t ranks);
/* The least that an even cut takes over all ranks, with its buffers. */
double sp_cut_bytes(const shardplan_plan *plan, const sp_table *table, const sp_cut *cut);
/* The bytes of the smallest piece that a type can cut, and how many the table has at least. */
double sp_smallest_piece(const shardplan_plan *plan, const sp_table *table, shardplan_sharding type,
                         double *count);

/* candidates.c: puts the option's cells on the best ranks, in search->grid, chunked. */
void sp_choose_ranks(sp_search *search, const sp_item *item, const sp_option *option);
/* The best first. */
void sp_sort_candidates(sp_search *search, sp_candidate *candidates, int count);
/* How loaded a rank is, as a number of such cells. */
double sp_relative_load(const sp_search *search, const sp_priced_shard *cell, int rank);

/* uneven.c: resizes the one-way cut in search->grid to level its ranks, in multiples of `granule`,
 * leaving `margin` bytes on each if it can. Ranks that get nothing are dropped. */
void sp_cut_unevenly(sp_search *search, const sp_item *item, const sp_option *option,
                     int64_t granule, double margin);

/* skewed.c, for a table with an id profile and the row cut in search->grid. */
/* Gives the least loaded ranks the heaviest bands, of this cut or of one by ids. */
void sp_order_by_load(sp_search *search, const sp_item *item, const sp_option *option,
                      bool is_chunked);
/* So many rows about the middle of the ids. */
sp_range sp_hot_rows(const sp_table *table, int64_t rows);
/* Resizes the cut to level its ranks by ids, leaving `margin` bytes on each; false if they lack the
 * room. `hot_rows`, if there are any, are cut apart from the rest, so a rank may get two bands. */
bool sp_cut_by_ids(sp_search *search, const sp_item *item, const sp_option *option, sp_cut cut,
                   sp_range hot_rows, double margin);

/* place.c */
void sp_place(sp_search *search, sp_item *item);
void sp_place_whole(sp_search *search, sp_item *item, int rank);
/* Counts item->placement in the tally, or takes it out and keeps the item's least free instead. */
void sp_set_placed(sp_search *search, sp_item *item, bool is_placed);
/* Makes a copy of `placement` the item's, in place of any other. */
void sp_adopt(sp_search *search, sp_item *item, const sp_placement *placement);
/* Copies every item's placement to its `kept`. */
void sp_keep_placements(sp_search *search);
/* From 0 up to 1. */
double sp_chance(sp_search *search);

/* improve.c: move placed items until no rank overflows, giving the least overflow met, or to
 * shorten the step. */
double sp_repair(sp_search *search, int64_t work);
void sp_improve(sp_search *search, int64_t work);

/* home.c: with a fresh plan placed, which overflows by that much, places the items near where
 * `previous` has them. Gives the overflow that is left. */
double sp_stay_near(sp_search *search, const shardplan_plan *previous, double overflow,
                    int64_t work);
void sp_home_destroy(sp_home *home);
/* Fills the search's held_shares and held_middles. */
void sp_find_holders(sp_search *search, const sp_item *item);
/* Orders the ranks of the one-way cut in search->grid so that they keep what they hold. */
void sp_order_by_home(sp_search *search);

/* packing.c: tries every packing of the tables that must stay whole, and places them if one fits.
 * No item may be placed yet. */
typedef enum { SP_PACKED, SP_UNPACKABLE, SP_PACKING_UNKNOWN } sp_packing;
sp_packing sp_pack_whole_tables(sp_search *search);

/* shortage.c: SHARDPLAN_DOES_NOT_FIT if it can prove that. No item may be placed yet. */
shardplan_status sp_check_room(const sp_search *search, shardplan_error **error);
/* Reports that the search ended with `overflow` bytes too many. */
shardplan_status sp_report_overflow(const sp_search *search, sp_packing packing, double overflow,
                                    shardplan_error **error);

/* remedies.c: continues a sentence about a shortage, on one rank or over all. */
enum { SP_ALL_RANKS = -1 };
void sp_put_remedies(const sp_search *search, int rank, double short_bytes, sp_text *text);

/* directive.c: gives the table its directive and grid. False when out of memory. */
bool sp_write_directive(const shardplan_plan *plan, const sp_placement *placement, sp_table *table);

#endif
