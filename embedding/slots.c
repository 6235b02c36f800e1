#include "embedding/slots.h"

#include "runtime/store_order.h"

static size_t store_count(const sp_slots *slots)
{
    return slots->step->runtime->store_count;
}

static size_t lists_of(const sp_store *store)
{
    return store->layout->table->feature_count * (size_t)store->layout->senders;
}

void sp_slots_init(sp_slots *slots, sp_lists *lists, sp_arena *host)
{
    *slots = (sp_slots){.step = lists->step, .lists = lists};
    size_t finds = 0;
    for (size_t s = 0; s < store_count(slots); s++)
        finds += lists_of(&slots->step->runtime->stores[s]);
    slots->visits = SP_TAKE(host, sp_visit, store_count(slots));
    slots->finds = SP_TAKE(host, sp_find, finds);
    slots->chosen = SP_TAKE(host, sp_find, finds);
    slots->tallies = SP_TAKE(host, sp_tally, store_count(slots));
    slots->dedupes = SP_TAKE(host, sp_dedupe, store_count(slots));
}

static sp_list *list_of(const sp_slots *slots, const sp_store *store, size_t index)
{
    const sp_table_layout *table = store->layout;
    const sp_local_cell cell = {.held_band = (uint32_t)(store - table->stores)};
    const size_t senders = (size_t)table->senders;
    return &slots->lists->received[sp_received_index(
        slots->lists, table->table->first_feature + index / senders, &cell,
        table->first_sender + (int)(index % senders))];
}

/* A store's slots lie together, as does its log, so that one job finds the new keys of all lists.
 */
static void lay_out_visit(const sp_slots *slots, sp_visit *visit, sp_tally *tally)
{
    sp_arena *scratch = &slots->step->scratch;
    const sp_table *table = visit->store->layout->table;
    size_t total = 0, done = 0;
    for (size_t i = 0; i < visit->find_count; i++)
        total += list_of(slots, visit->store, i)->count;
    uint32_t *found = SP_TAKE(scratch, uint32_t, total);
    int64_t *log = SP_TAKE(scratch, int64_t, visit->trains ? total : 0);
    int64_t *new_keys = SP_TAKE(scratch, int64_t, visit->trains ? total : 0);
    if (!tally)
        return;
    visit->new_keys =
        (sp_dedupe){log, true, (uint32_t)total, found, new_keys, .found = &tally->fresh};
    for (size_t i = 0; i < visit->find_count; i++) {
        sp_list *list = list_of(slots, visit->store, i);
        visit->finds[i] = (sp_find){.keys = list->keys,
                                    .slots = list->ids = found + done,
                                    .log = visit->trains ? log + done : NULL,
                                    .count = list->count,
                                    .has_padding = table->has_padding,
                                    .padding = sp_mix((uint64_t)table->padding_id),
                                    .tally = tally};
        done += list->count;
    }
}

void sp_lay_out_slots(sp_slots *slots)
{
    sp_context *step = slots->step;
    sp_find *finds = slots->finds;
    slots->device_tallies = SP_TAKE(&step->scratch, sp_tally, store_count(slots));
    for (size_t s = 0; s < store_count(slots); s++) {
        sp_store *store = &step->runtime->stores[s];
        slots->visits[s] =
            (sp_visit){store, finds, lists_of(store),
                       .trains = step->training && sp_table_trains(store->layout->table)};
        lay_out_visit(slots, &slots->visits[s],
                      slots->device_tallies ? slots->device_tallies + s : NULL);
        finds += lists_of(store);
    }
}

static bool is_wanted(const sp_slots *slots, const sp_visit *visit, sp_find_mode mode)
{
    switch (mode) {
    case SP_LOOK:
        return !visit->trains;
    case SP_RESOLVE:
        return visit->trains && slots->tallies[visit - slots->visits].fresh > 0;
    case SP_VERIFY:
        return visit->trains && visit->losses != visit->store->losses;
    case SP_TOUCH:
        return visit->trains && visit->stamp != sp_coming_stamp(visit->store);
    default:
        return visit->trains;
    }
}

/* On the stores that want it. Gives whether any did; the tallies of those that count are then here.
 */
static bool find(sp_slots *slots, sp_find_mode mode)
{
    const sp_context *step = slots->step;
    const size_t tally_bytes = store_count(slots) * sizeof(sp_tally);
    size_t count = 0;
    for (const sp_visit *visit = slots->visits; visit < slots->visits + store_count(slots);
         visit++) {
        for (size_t i = 0; is_wanted(slots, visit, mode) && i < visit->find_count; i++) {
            sp_find *job = &slots->chosen[count++];
            *job = visit->finds[i];
            job->map = visit->store->map;
            job->mode = mode;
            job->stamp = sp_coming_stamp(visit->store);
            job->old_birth = visit->births;
            job->last_birth = visit->store->births;
        }
    }
    if (count == 0)
        return false;
    const bool counts = mode == SP_TOUCH || mode == SP_VERIFY;
    if (counts)
        step->ops->copy(step->queue, &(sp_copy){.to = slots->device_tallies, .bytes = tally_bytes},
                        1);
    step->ops->find(step->queue, slots->chosen, count);
    if (counts)
        step->ops->download(step->queue, slots->tallies, slots->device_tallies, tally_bytes);
    return true;
}

static bool touch(sp_slots *slots)
{
    if (!find(slots, SP_TOUCH))
        return false;
    for (size_t s = 0; s < store_count(slots); s++)
        sp_spare_rows(slots->visits[s].store, slots->tallies[s].stamped);
    return true;
}

static void list_new_keys(sp_slots *slots, shardplan_error **error)
{
    sp_context *step = slots->step;
    size_t count = 0;
    for (size_t s = 0; s < store_count(slots); s++) {
        if (slots->tallies[s].missing > 0)
            slots->dedupes[count++] = slots->visits[s].new_keys;
    }
    if (count == 0 ||
        sp_reserve_workspace(
            step, step->ops->dedupe_workspace(step->runtime->device, slots->dedupes, count), error))
        return;
    step->ops->dedupe(step->queue, slots->dedupes, count);
    step->ops->download(step->queue, slots->tallies, slots->device_tallies,
                        store_count(slots) * sizeof(sp_tally));
}

void sp_find_slots(sp_slots *slots, shardplan_error **error)
{
    for (size_t s = 0; s < store_count(slots); s++)
        slots->visits[s].stamp = 0;
    (void)find(slots, SP_LOOK);
    slots->has_touched = touch(slots);
    if (slots->has_touched && slots->step->ops->wait(slots->step->queue, error) == SHARDPLAN_OK)
        list_new_keys(slots, error);
    if (store_count(slots) > 0)
        sp_end_stage(slots->step, SP_STAGE_POOL);
}

void sp_fill_new_slots(sp_slots *slots)
{
    for (size_t s = 0; s < store_count(slots); s++) {
        sp_visit *visit = &slots->visits[s];
        if (!visit->trains)
            continue;
        sp_end_choosing(visit->store, true);
        sp_store_drop_victims(visit->store, slots->step->queue);
        sp_store_add(visit->store, slots->step->queue, (const uint64_t *)visit->new_keys.distinct,
                     slots->tallies[s].fresh);
        visit->losses = visit->store->losses;
        visit->births = visit->store->births;
        visit->stamp = sp_coming_stamp(visit->store);
    }
    (void)find(slots, SP_RESOLVE);
    slots->has_touched = false;
}

void sp_undo_finding(sp_slots *slots)
{
    if (!slots->has_touched)
        return;
    (void)find(slots, SP_UNTOUCH);
    for (size_t s = 0; s < store_count(slots); s++) {
        slots->visits[s].store->stamped -= slots->tallies[s].stamped;
        sp_end_choosing(slots->visits[s].store, false);
    }
    slots->has_touched = false;
}

void sp_check_slots(sp_slots *slots, shardplan_error **error)
{
    if (!find(slots, SP_VERIFY) ||
        slots->step->ops->wait(slots->step->queue, error) != SHARDPLAN_OK)
        return;
    for (size_t s = 0; s < store_count(slots) && !*error; s++) {
        if (slots->tallies[s].missing > 0)
            sp_add_fault(error, SHARDPLAN_INVALID,
                         "shardplan_backward: a row of table \"%s\" that the step names has been "
                         "dropped since its forward; run the forward again, or with several steps "
                         "in flight, set call.deferred and update after the last",
                         slots->visits[s].store->layout->table->name);
    }
}

void sp_spare_slots(sp_slots *slots)
{
    (void)touch(slots);
}
