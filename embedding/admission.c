#include "embedding/admission.h"

#include "runtime/store_order.h"

#include <inttypes.h>
#include <string.h>

static bool admits(const sp_table_layout *table)
{
    return sp_is_dynamic(table->table) && sp_table_trains(table->table);
}

/* Appends each band's report to its speaker's span. */
static void list_reports(sp_admission *admission, const sp_context *step)
{
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        for (uint32_t band = 0; admission->tables[t] && band < table->bands; band++)
            admission->tables[t][band].report = sp_span_append(
                &admission->receive[sp_speaker_of(table, band)], sizeof(sp_band_report), 8);
    }
}

void sp_admission_init(sp_admission *admission, sp_slots *slots, sp_arena *host)
{
    const sp_context *step = slots->step;
    *admission = (sp_admission){.slots = slots};
    if (!step->layout->admits)
        return;
    const int ranks = step->plan->world_size;
    size_t bands = 0;
    admission->tables = SP_TAKE(host, sp_band_turn *, step->plan->table_count);
    admission->excess = SP_TAKE(host, int64_t, step->plan->table_count);
    admission->send = SP_TAKE(host, sp_span, ranks);
    admission->receive = SP_TAKE(host, sp_span, ranks);
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const size_t own = admits(&step->layout->tables[t]) ? step->layout->tables[t].bands : 0;
        sp_band_turn *turns = SP_TAKE(host, sp_band_turn, own);
        if (admission->tables && own > 0)
            admission->tables[t] = turns;
        bands += own;
    }
    sp_arena reports = {.base = (char *)SP_TAKE(host, sp_band_report, bands)};
    if (!admission->tables)
        return;
    list_reports(admission, step);
    for (int rank = 0; rank < ranks; rank++)
        admission->receive[rank] =
            (sp_span){.data = sp_arena_take(&reports, admission->receive[rank].bytes, 8)};
    list_reports(admission, step);
    for (int rank = 0; rank < ranks; rank++)
        admission->send[rank] = admission->receive[step->rank];
    admission->send[step->rank] = admission->receive[step->rank] = (sp_span){0};
}

static void report(const sp_admission *admission, size_t s)
{
    const sp_slots *slots = admission->slots;
    sp_store *store = slots->visits[s].store;
    const int64_t excess = admission->excess[store->table];
    sp_band_report *out = admission->tables[store->table][store->band].report;
    *out = (sp_band_report){.held = store->held - store->victim_count,
                            .spared = sp_spared_rows(store),
                            .fresh = slots->tallies[s].fresh};
    const sp_ranked_row *rows = NULL;
    const size_t count =
        excess > 0 ? sp_oldest_rows(store, slots->step->queue, (size_t)excess, &rows) : 0;
    for (size_t i = 0; i < SP_MIN(count, (size_t)excess); i++) {
        const int64_t step = sp_step_of(rows[i].stamp);
        if (i == 0 || step != out->steps[out->cohorts - 1]) {
            if (out->cohorts == SP_COHORTS)
                break;
            out->steps[out->cohorts++] = step;
        }
        out->rows[out->cohorts - 1]++;
    }
}

static shardplan_status hear_reports(const sp_admission *admission, sp_intent intent,
                                     shardplan_error *local, shardplan_error **error)
{
    const sp_context *step = admission->slots->step;
    for (size_t s = 0; !local && s < step->runtime->store_count; s++) {
        if (admission->slots->visits[s].trains && step->runtime->stores[s].speaks)
            report(admission, s);
    }
    if (!local)
        (void)step->ops->wait(step->queue, &local);
    intent.send = admission->send;
    intent.receive = admission->receive;
    return sp_comm_agree(step->runtime->comm, &intent, shardplan_error_status(local), local, error);
}

static shardplan_status count_rows(sp_admission *admission, bool *grows, shardplan_error **error)
{
    const sp_context *step = admission->slots->step;
    for (size_t t = 0; t < step->plan->table_count; t++) {
        const sp_table_layout *table = &step->layout->tables[t];
        int64_t held = 0, spared = 0, fresh = 0;
        for (uint32_t band = 0; admission->tables[t] && band < table->bands; band++) {
            const sp_band_report *report = admission->tables[t][band].report;
            held += report->held;
            spared += report->spared;
            fresh += report->fresh;
        }
        if (spared + fresh > table->table->rows)
            return sp_fail(
                error, SHARDPLAN_INVALID,
                "table \"%s\" holds at most %" PRId64 " rows, but the coming update names %" PRId64
                " distinct ids; raise its num_embeddings, or use fewer ids in an update; "
                "nothing has changed",
                table->table->name, table->table->rows, spared + fresh);
        admission->excess[t] = SP_MAX(held + fresh - table->table->rows, 0);
        *grows |= fresh > 0;
    }
    return SHARDPLAN_OK;
}

/* Goes on until a band has given all that it told of, and may have more that come next. */
static void pick_victims(sp_band_turn *turns, uint32_t bands, int64_t *excess)
{
    for (sp_band_turn *turn = turns; turn < turns + bands; turn++)
        turn->next = turn->victims = 0;
    while (*excess > 0) {
        int64_t oldest = INT64_MAX;
        for (const sp_band_turn *turn = turns; turn < turns + bands; turn++) {
            if (turn->next < turn->report->cohorts)
                oldest = SP_MIN(oldest, turn->report->steps[turn->next]);
        }
        if (oldest == INT64_MAX)
            *excess = 0;
        for (sp_band_turn *turn = turns; turn<turns + bands && * excess> 0; turn++) {
            const sp_band_report *report = turn->report;
            if (turn->next == report->cohorts || report->steps[turn->next] != oldest)
                continue;
            const uint32_t rows = (uint32_t)SP_MIN(*excess, report->rows[turn->next]);
            turn->victims += rows;
            *excess -= rows;
            if (++turn->next == report->cohorts && report->held > report->spared + turn->victims)
                return;
        }
    }
}

static void choose_victims(sp_store *store, sp_queue *queue, size_t wanted)
{
    const sp_ranked_row *rows;
    for (size_t count; wanted > 0 && (count = sp_oldest_rows(store, queue, wanted, &rows)) > 0;) {
        sp_choose_victims(store, SP_MIN(count, wanted));
        wanted -= SP_MIN(count, wanted);
    }
}

static shardplan_status evict(sp_admission *admission, sp_intent intent, shardplan_error **error)
{
    const sp_context *step = admission->slots->step;
    for (;;) {
        bool has_excess = false;
        for (size_t t = 0; t < step->plan->table_count; t++)
            has_excess |= admission->excess[t] > 0;
        const shardplan_status status =
            has_excess ? hear_reports(admission, intent, NULL, error) : SHARDPLAN_OK;
        if (!has_excess || status != SHARDPLAN_OK)
            return status;
        for (size_t t = 0; t < step->plan->table_count; t++) {
            const sp_table_layout *table = &step->layout->tables[t];
            if (admission->excess[t] == 0)
                continue;
            pick_victims(admission->tables[t], table->bands, &admission->excess[t]);
            for (sp_store *store = table->stores; store < table->stores + table->held_band_count;
                 store++)
                choose_victims(store, step->queue, admission->tables[t][store->band].victims);
        }
    }
}

static shardplan_status make_room(sp_admission *admission, sp_intent intent,
                                  shardplan_error **error)
{
    const sp_slots *slots = admission->slots;
    shardplan_runtime *runtime = slots->step->runtime;
    const shardplan_status status = evict(admission, intent, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    for (size_t s = 0; s < runtime->store_count && !local; s++) {
        sp_store *store = &runtime->stores[s];
        if (slots->visits[s].trains)
            (void)sp_store_reserve(
                store, slots->step->queue,
                (int64_t)store->held - store->victim_count + slots->tallies[s].fresh, &local);
    }
    return sp_comm_agree(runtime->comm, &intent, shardplan_error_status(local), local, error);
}

shardplan_status sp_admit(sp_admission *admission, sp_intent intent, shardplan_error *local,
                          shardplan_error **error)
{
    sp_context *step = admission->slots->step;
    bool grows = false;
    memset(admission->excess, 0, step->plan->table_count * sizeof *admission->excess);
    shardplan_status status = hear_reports(admission, intent, local, error);
    if (status == SHARDPLAN_OK)
        status = count_rows(admission, &grows, error);
    if (status == SHARDPLAN_OK && grows)
        status = make_room(admission, intent, error);
    if (status == SHARDPLAN_OK)
        sp_fill_new_slots(admission->slots);
    else
        sp_undo_finding(admission->slots);
    sp_end_stage(step, SP_STAGE_POOL);
    return status;
}
