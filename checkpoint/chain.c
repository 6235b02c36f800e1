#include "checkpoint/chain.h"

#include "base/alloc.h"
#include "checkpoint/names.h"
#include "exchange/agree.h"
#include "runtime/store.h"

typedef struct {
    const shardplan_runtime *runtime;
    sp_match *match;
    const shardplan_weights *weights;
    const shardplan_checkpoint_options *options;
    bool *is_used; /* by source */
    shardplan_error **error;
} linker;

static const shardplan_tensors *changes_in(const sp_weight_source *source)
{
    return source->count == 1 && sp_holds_changes(source->files[0]) ? source->files[0] : NULL;
}

static shardplan_status read_links(const linker *in, size_t table, sp_table_chain *out)
{
    const sp_weight_source *sources = in->weights->sources;
    const size_t first = in->match->stays[table] ? 0 : in->match->sources[table] + 1;
    shardplan_status status = SHARDPLAN_OK;
    for (size_t s = 1; s < first && first <= in->weights->count; s++)
        in->is_used[s] = true; /* a later file has overtaken it */
    for (size_t s = first; status == SHARDPLAN_OK && s < in->weights->count; s++) {
        if (!changes_in(&sources[s]))
            continue;
        if (!out->links && !(out->links = SP_NEW(sp_table_changes, in->weights->count - s)))
            return sp_out_of_memory(in->error, "a list of changes");
        sp_table_changes *link = &out->links[out->count];
        status = sp_read_table_changes(link, changes_in(&sources[s]), &in->match->contents, table,
                                       in->error);
        out->count += link->file != NULL;
        in->is_used[s] |= link->file != NULL;
        if (!link->file)
            sp_add_fault(&in->match->warnings, SHARDPLAN_OK, "%s has no changes for table \"%s\"",
                         sources[s].path, in->runtime->plan->tables[table].name);
    }
    return status;
}

/* State comes from all of a table's changes, or from none and not from their base either. */
static shardplan_status settle_state(const linker *in, size_t table, sp_table_chain *chain)
{
    const sp_table *own = &in->runtime->plan->tables[table];
    chain->takes_state = sp_table_trains(own) && !in->options->weights_only;
    for (size_t i = 0; chain->takes_state && i < chain->count; i++) {
        const sp_table_changes *link = &chain->links[i];
        const char *optimizer = shardplan_optimizer_name(own->optimizer.type);
        if (link->origins[SP_STEP_COUNT].tensor)
            continue;
        if (link->optimizer && !in->options->warm_start)
            return sp_fail(in->error, SHARDPLAN_INVALID, SP_OTHER_OPTIMIZER, link->file->path,
                           "table", own->name, optimizer, "the state of", link->optimizer);
        chain->takes_state = false;
        sp_add_fault(&in->match->warnings, SHARDPLAN_OK,
                     "table \"%s\" starts its %s state afresh, as %s has none for it", own->name,
                     optimizer, link->file->path);
    }
    if (!chain->takes_state || chain->links[0].follows.version.state == SP_FRESH_STATE)
        sp_leave_state(in->match, table);
    return SHARDPLAN_OK;
}

static bool has_moved_on(const shardplan_runtime *runtime, size_t table)
{
    const sp_parameter_state *state = &runtime->states[table];
    const sp_table_layout *layout = &runtime->layout->tables[table];
    bool has = state->changed_at != state->base.changed_at || state->is_kept;
    for (uint32_t i = 0; layout->stores && i < layout->held_band_count; i++)
        has |= layout->stores[i].births != layout->stores[i].base_births;
    return has && sp_has_base(runtime, table);
}

static shardplan_status check_chain(const linker *in, size_t table, const sp_table_chain *chain)
{
    const sp_table *own = &in->runtime->plan->tables[table];
    const char *path = chain->links[0].file->path;
    const bool stays = in->match->stays[table];
    sp_base base = stays ? in->runtime->states[table].base : (sp_base){0};
    if (stays && has_moved_on(in->runtime, table))
        return sp_fail(in->error, SHARDPLAN_INVALID,
                       "%s holds only changes, and table \"%s\" has been trained since it was last "
                       "loaded or saved; give their base again, before them",
                       path, own->name);
    if (!chain->takes_state && sp_table_trains(own) && base.version.state != SP_FRESH_STATE)
        return sp_fail(
            in->error, SHARDPLAN_INVALID,
            "%s would leave table \"%s\" with the optimizer state of older rows; give its "
            "base again, before it",
            path, own->name);
    sp_origin origins[SP_PARTS];
    shardplan_status status = SHARDPLAN_OK;
    if (sp_origins_of(in->match, table, origins))
        status = sp_base_of(origins, NULL, &base, in->error);
    for (size_t i = 0; status == SHARDPLAN_OK && i < chain->count; i++) {
        status = sp_check_order(&chain->links[i], &base, own->name, chain->takes_state, in->error);
        base = (sp_base){.version = chain->links[i].result};
    }
    return status;
}

static shardplan_status link_tables(const linker *in, sp_chain *chain)
{
    const sp_weight_source *sources = in->weights->sources;
    shardplan_status status = SHARDPLAN_OK;
    for (size_t s = 0; status == SHARDPLAN_OK && s < in->weights->count; s++) {
        for (size_t f = 0; status == SHARDPLAN_OK && f < sources[s].count; f++) {
            if (!sp_holds_changes(sources[s].files[f]))
                continue;
            status =
                sources[s].count == 1
                    ? sp_check_seal(sources[s].files[f], in->error)
                    : sp_fail(in->error, SHARDPLAN_INVALID,
                              "%s lists %s, which holds only changes; give that after the index",
                              sources[s].path, sources[s].files[f]->path);
        }
    }
    for (size_t t = 0; status == SHARDPLAN_OK && t < chain->table_count; t++) {
        sp_table_chain *own = &chain->tables[t];
        status = read_links(in, t, own);
        chain->link_count += own->count;
        if (status == SHARDPLAN_OK && own->count > 0)
            status = settle_state(in, t, own);
        if (status == SHARDPLAN_OK && own->count > 0)
            status = check_chain(in, t, own);
    }
    for (size_t s = 0; status == SHARDPLAN_OK && s < in->weights->count; s++) {
        if (changes_in(&sources[s]) && !in->is_used[s] &&
            (chain->table_count > 0 || !in->match->uses[s].file))
            status =
                sp_fail(in->error, SHARDPLAN_INVALID,
                        "%s holds only changes, but none for a table that an earlier file has; "
                        "give it after the file that it follows",
                        sources[s].path);
    }
    return status;
}

shardplan_status sp_chain_create(sp_chain *chain, const shardplan_runtime *runtime, sp_match *match,
                                 const shardplan_weights *weights,
                                 const shardplan_checkpoint_options *options,
                                 shardplan_error **error)
{
    const size_t tables = runtime->plan->table_count;
    *chain = (sp_chain){tables, .tables = SP_NEW(sp_table_chain, tables)};
    const linker in = {runtime, match, weights, options, SP_NEW(bool, weights->count), error};
    shardplan_status status = chain->tables && in.is_used
                                  ? link_tables(&in, chain)
                                  : sp_out_of_memory(error, "a list of changes");
    if (status == SHARDPLAN_OK && shardplan_error_status(match->warnings) != SHARDPLAN_OK)
        status = sp_out_of_memory(error, "a warning");
    free(in.is_used);
    return status;
}

/* Gives that of the base's rows. `latest` is their greatest last step. */
static int64_t lower(sp_table_chain *chain, const sp_origin *weights, int64_t latest)
{
    /* Where training began with fresh state, it had lowered the base's steps to 0. */
    const bool restarts =
        chain->count > 0 && chain->links[0].follows.version.state == SP_FRESH_STATE;
    const int64_t top = restarts ? 0 : latest + sp_lowering_in(weights);
    chain->lowering = top;
    for (const sp_table_changes *link = chain->links; link && link < chain->links + chain->count;
         link++) {
        for (int64_t i = 0; link->last_steps && i < link->count; i++)
            chain->lowering = SP_MAX(chain->lowering, link->last_steps[i]);
    }
    return latest + chain->lowering - top;
}

shardplan_status sp_settle_lowering(sp_chain *chain, const shardplan_runtime *runtime,
                                    sp_match *match, shardplan_error **error)
{
    for (size_t t = 0; t < chain->table_count; t++) {
        if (sp_speaker_of(&runtime->layout->tables[t], 0) != runtime->rank)
            match->latest[t] = 0;
    }
    const shardplan_status status =
        sp_comm_add(runtime->comm, (uint64_t *)match->latest, chain->table_count, error);
    for (size_t t = 0; t < chain->table_count; t++) {
        sp_table_chain *own = &chain->tables[t];
        if (own->takes_state || match->steps[t] >= 0)
            continue;
        if (match->stays[t] && !sp_table_trains(&runtime->plan->tables[t]))
            own->lowering = runtime->states[t].base.lowering; /* its other rows cannot follow */
        else
            match->latest[t] =
                lower(own, &match->origins[match->contents.first[t]], match->latest[t]);
    }
    return status;
}

void sp_chain_destroy(sp_chain *chain)
{
    for (size_t t = 0; chain->tables && t < chain->table_count; t++) {
        for (size_t i = 0; i < chain->tables[t].count; i++)
            sp_table_changes_destroy(&chain->tables[t].links[i]);
        free(chain->tables[t].links);
    }
    free(chain->tables);
}

/* Sums this rank's share of each tensor of rows; or `compares` the sums of all ranks. */
static shardplan_status walk_rows(const sp_chain *chain, const shardplan_runtime *runtime,
                                  uint64_t *sums, bool compares, shardplan_error **error)
{
    shardplan_status status = SHARDPLAN_OK;
    for (const sp_table_chain *own = chain->tables; own < chain->tables + chain->table_count;
         own++) {
        for (size_t i = 0; i < own->count * SP_STEP_COUNT; i++, sums++) {
            const sp_table_changes *link = &own->links[i / SP_STEP_COUNT];
            const sp_origin *origin = &link->origins[i % SP_STEP_COUNT];
            if (status != SHARDPLAN_OK || !origin->tensor)
                continue;
            status =
                compares
                    ? sp_compare_checksum(origin, *sums, 1, error)
                    : sp_read_rows(origin,
                                   sp_chunk(link->count, runtime->plan->world_size, runtime->rank),
                                   origin->tensor->type, NULL, sums, error);
        }
    }
    return status;
}

shardplan_status sp_verify_chain(const sp_chain *chain, shardplan_runtime *runtime,
                                 shardplan_error **error)
{
    const size_t count = chain->link_count * SP_STEP_COUNT;
    uint64_t *sums = SP_NEW(uint64_t, count);
    shardplan_error *local = NULL;
    shardplan_status status = sums ? walk_rows(chain, runtime, sums, false, &local)
                                   : sp_out_of_memory(&local, "a list of changes");
    status = sp_comm_agree(runtime->comm, &(sp_intent){.call = "a checkpoint's transfer"}, status,
                           local, error);
    if (status == SHARDPLAN_OK)
        status = sp_comm_add(runtime->comm, sums, count, error);
    if (status == SHARDPLAN_OK && sums)
        status = walk_rows(chain, runtime, sums, true, error);
    free(sums);
    return status;
}
