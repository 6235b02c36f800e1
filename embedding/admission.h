/* The ranks settle whether a step's new rows fit their dynamic tables, and which old ones make way.
 *
 * Rows go by (last step, key), and bands are ranges of keys. So a band need only tell how many of
 * its oldest rows have each last step. Every rank hears all bands, and comes to the same end. */
#ifndef SP_EMBEDDING_ADMISSION_H
#define SP_EMBEDDING_ADMISSION_H

#include "embedding/slots.h"
#include "exchange/agree.h"

enum { SP_COHORTS = 8 };

typedef struct {
    uint32_t held, spared, fresh; /* `held` is without the victims so far */
    uint32_t cohorts;
    int64_t steps[SP_COHORTS];
    uint32_t rows[SP_COHORTS];
} sp_band_report;

typedef struct {
    sp_band_report *report;
    uint32_t next, victims; /* of its cohorts, and of its rows, in this round */
} sp_band_turn;

typedef struct {
    sp_slots *slots;
    sp_band_turn **tables; /* [tables][bands]; NULL for a table that admits no rows */
    int64_t *excess;       /* [tables] */
    sp_span *send, *receive;
} sp_admission;

void sp_admission_init(sp_admission *admission, sp_slots *slots, sp_arena *host);
/* Follows sp_find_slots(), in place of an agreement. After a failure no table has changed. */
shardplan_status sp_admit(sp_admission *admission, sp_intent intent, shardplan_error *local,
                          shardplan_error **error);

#endif
