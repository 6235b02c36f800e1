/* Matches the files' tensors to the runtime's, and only then reads them. */
#include "base/alloc.h"
#include "base/random.h"
#include "base/sized.h"
#include "checkpoint/dynamic.h"
#include "checkpoint/history.h"
#include "checkpoint/match.h"
#include "checkpoint/one_version.h"
#include "checkpoint/patch.h"
#include "checkpoint/transfer.h"
#include "exchange/agree.h"
#include "runtime/layout.h"
#include "runtime/optimizer.h"
#include "runtime/shards.h"
#include "runtime/tracking.h"

enum { MOST_MISMATCHES = 10 };

typedef struct {
    shardplan_runtime *runtime;
    const char *call;
    const shardplan_weights *weights;
    shardplan_checkpoint_options options;
    sp_match match;
    sp_chain chain;
    sp_tensor_sums *sums;
} loader;

static shardplan_status agree(const loader *in, uint64_t detail, shardplan_status status,
                              shardplan_error **local, shardplan_error **error)
{
    const sp_intent intent = {.call = in->call,
                              .detail = detail,
                              .mismatch = "they must load the same files, with the same options"};
    shardplan_error *faults = *local;
    *local = NULL;
    return sp_comm_agree(in->runtime->comm, &intent, status, faults, error);
}

static uint64_t hash_request(const loader *in)
{
    const bool options[] = {in->options.weights_only, in->options.warm_start,
                            in->options.no_verify};
    uint64_t hash = sp_hash(0, options, sizeof options);
    for (size_t s = 0; s < in->weights->count; s++)
        hash = sp_random_at(hash, in->weights->sources[s].count);
    return hash;
}

/* Ranks that found different tensors would make different exchanges. */
static uint64_t hash_match(const sp_match *match, size_t parameters)
{
    uint64_t hash = sp_hash(0, match->steps, parameters * sizeof *match->steps);
    for (size_t i = 0; i < match->contents.count; i++) {
        const sp_tensor_entry *tensor = match->origins[i].tensor;
        hash = sp_random_at(hash, tensor ? tensor->file->header_hash + (uint64_t)tensor->end : 0);
    }
    return hash;
}

static bool remember_files(const loader *in)
{
    for (size_t s = 0; s < in->weights->count; s++) {
        const sp_source_use *use = &in->match.uses[s];
        for (size_t f = 0; f < in->weights->sources[s].count; f++) {
            const shardplan_tensors *file = in->weights->sources[s].files[f];
            const bool is_part = use->are_spread || (use->file && use->file != file);
            if (!sp_remember_file(in->runtime, file->path, is_part ? SP_LOADED_AS_PART : SP_LOADED))
                return false;
        }
    }
    return true;
}

static shardplan_status prepare(loader *in, shardplan_error **error)
{
    shardplan_status status = sp_match_create(&in->match, sp_contents_of(in->runtime, NULL),
                                              in->weights, &in->options, error);
    if (status == SHARDPLAN_OK)
        status =
            sp_chain_create(&in->chain, in->runtime, &in->match, in->weights, &in->options, error);
    if (status != SHARDPLAN_OK)
        return status;
    in->sums = SP_NEW(sp_tensor_sums, in->match.contents.count);
    return in->sums && remember_files(in) ? sp_runtime_wait(in->runtime, error)
                                          : sp_out_of_memory(error, "loading a checkpoint");
}

/* Gives its first values to all that the files lack. */
static shardplan_status start_afresh(const loader *in, shardplan_error **error)
{
    const sp_checkpoint_contents *contents = &in->match.contents;
    shardplan_status status = SHARDPLAN_OK;
    for (size_t p = 0; status == SHARDPLAN_OK && p < in->runtime->parameter_count; p++) {
        const sp_checkpoint_tensor *weights = &contents->tensors[contents->first[p]];
        if (p < in->chain.table_count && (!in->match.stays[p] || in->chain.tables[p].count > 0))
            sp_stop_tracking(in->runtime, p);
        if (in->match.stays[p])
            continue;
        bool lacks_rows = false;
        for (size_t i = contents->first[p]; i < contents->first[p + 1]; i++)
            lacks_rows |= contents->tensors[i].rows < contents->tensors[i].shape[0];
        if (lacks_rows)
            status = sp_shards_reset(in->runtime, p, weights->rows < weights->shape[0], error);
        sp_set_steps(in->runtime, p, SP_MAX(in->match.steps[p], 0));
    }
    return status;
}

/* Once weights have begun to change: SHARDPLAN_INVALID would promise that none has. */
static shardplan_status fail_late(shardplan_status status, shardplan_error **faults)
{
    if (status != SHARDPLAN_INVALID && status != SHARDPLAN_OUT_OF_MEMORY)
        return status;
    shardplan_error *before = *faults;
    *faults = NULL;
    sp_add_faults(faults, SHARDPLAN_IO_ERROR, shardplan_error_message(before));
    shardplan_error_destroy(before);
    return SHARDPLAN_IO_ERROR;
}

static shardplan_status read_rows(void *context, const sp_file_band *band, sp_range rows,
                                  void *data, shardplan_error **error)
{
    const loader *in = context;
    const size_t tensor = band->tensor;
    uint64_t sum = 0;
    const shardplan_status status =
        sp_read_rows(&in->match.origins[tensor], rows, in->match.contents.tensors[tensor].type,
                     data, &sum, error);
    sp_add_reading(&in->sums[tensor], sum, rows, band->is_repeat);
    return fail_late(status, error);
}

static shardplan_status verify(const loader *in, shardplan_error **error)
{
    shardplan_status status =
        sp_comm_add(in->runtime->comm, (uint64_t *)in->sums,
                    in->match.contents.count * sizeof *in->sums / sizeof(uint64_t), error);
    const shardplan_tensors *file;
    for (size_t f = 0; status == SHARDPLAN_OK && (file = shardplan_weights_file(in->weights, f));
         f++)
        status = sp_check_unchanged(file, error);
    if (status != SHARDPLAN_OK)
        return status;
    int mismatches = 0;
    for (size_t i = 0; i < in->match.contents.count && mismatches < MOST_MISMATCHES; i++) {
        mismatches += in->match.contents.tensors[i].part != SP_STEP_COUNT &&
                      sp_compare_checksum(&in->match.origins[i], in->sums[i].of_all,
                                          in->sums[i].readings, error) != SHARDPLAN_OK;
    }
    return mismatches ? SHARDPLAN_IO_ERROR : SHARDPLAN_OK;
}

/* A table that the files did not give whole has no base. */
static shardplan_status base_of(const loader *in, size_t table, sp_base *out,
                                shardplan_error **error)
{
    const sp_checkpoint_contents *contents = &in->match.contents;
    const sp_checkpoint_tensor *weights = &contents->tensors[contents->first[table]];
    const sp_table_chain *chain = &in->chain.tables[table];
    sp_origin origins[SP_PARTS];
    uint64_t sums[SP_PARTS] = {0};
    *out = (sp_base){0};
    if (!in->match.stays[table] &&
        (!sp_origins_of(&in->match, table, origins) ||
         (weights->rows < weights->shape[0] && !sp_is_dynamic(&contents->plan->tables[table]))))
        return SHARDPLAN_OK;
    if (chain->count > 0) {
        *out = (sp_base){chain->links[chain->count - 1].result, .is_derived = true};
        out->version.state = chain->takes_state ? out->version.state : SP_FRESH_STATE;
        return SHARDPLAN_OK;
    }
    for (size_t i = contents->first[table]; i < contents->first[table + 1]; i++)
        sums[contents->tensors[i].part] = in->sums[i].of_first;
    return in->match.stays[table] ? SHARDPLAN_OK : sp_base_of(origins, sums, out, error);
}

static shardplan_status start_tracking(const loader *in, shardplan_error **error)
{
    const sp_device_ops *ops = in->runtime->device->ops;
    shardplan_status status = SHARDPLAN_OK;
    ops->begin(in->runtime->queue, NULL);
    for (size_t t = 0; status == SHARDPLAN_OK && t < in->chain.table_count; t++) {
        sp_base base;
        status = base_of(in, t, &base, error);
        base.lowering = in->chain.tables[t].lowering;
        if (status == SHARDPLAN_OK && base.version.weights)
            sp_start_tracking(in->runtime, t, base);
    }
    (void)ops->end(in->runtime->queue, NULL);
    return status == SHARDPLAN_OK ? ops->wait(in->runtime->queue, error) : status;
}

/* Collective. */
static shardplan_status change_weights(loader *in, sp_transfer *transfer, shardplan_error **error)
{
    shardplan_error *local = NULL;
    shardplan_status status = agree(in, 0, start_afresh(in, &local), &local, error);
    if (status == SHARDPLAN_OK)
        status = sp_transfer_run(transfer, read_rows, in, error);
    if (status == SHARDPLAN_OK && in->runtime->layout->has_stores) {
        status = sp_load_dynamic_tables(in->runtime, &in->match, in->sums, &local);
        status = agree(in, 0, fail_late(status, &local), &local, error);
    }
    if (status == SHARDPLAN_OK)
        status = agree(in, 0, verify(in, &local), &local, error);
    if (status == SHARDPLAN_OK && in->chain.link_count > 0) {
        status = sp_patch_tables(in->runtime, &in->chain, &local);
        status = agree(in, 0, fail_late(status, &local), &local, error);
    }
    return status == SHARDPLAN_OK ? agree(in, 0, start_tracking(in, &local), &local, error)
                                  : status;
}

static shardplan_status read_files(loader *in, shardplan_error **error)
{
    sp_transfer transfer;
    shardplan_error *local = NULL;
    shardplan_status status =
        sp_transfer_create(&transfer, in->runtime, &in->match.contents, false, error);
    if (status == SHARDPLAN_OK && in->chain.link_count > 0)
        status = sp_verify_chain(&in->chain, in->runtime, error);
    if (status == SHARDPLAN_OK && in->runtime->layout->has_stores)
        status =
            agree(in, 0, sp_prepare_dynamic_tables(in->runtime, &in->match, &local), &local, error);
    if (status == SHARDPLAN_OK && in->runtime->layout->has_stores)
        status = sp_settle_lowering(&in->chain, in->runtime, &in->match, error);
    if (status == SHARDPLAN_OK)
        status = change_weights(in, &transfer, error);
    sp_transfer_destroy(&transfer);
    return status;
}

/* `opened` and `local` are the outcome of opening the weights on this rank. */
static shardplan_status load(shardplan_runtime *runtime, const char *call,
                             const shardplan_weights *weights,
                             const shardplan_checkpoint_options *options, shardplan_status opened,
                             shardplan_error *local, shardplan_error **error)
{
    loader in = {.runtime = runtime, .call = call, .weights = weights};
    shardplan_status status = opened;
    if (status == SHARDPLAN_OK)
        status = sp_read_sized(&in.options, sizeof in.options, options,
                               "shardplan_checkpoint_options", &local);
    status = agree(&in, status == SHARDPLAN_OK ? hash_request(&in) : 0, status, &local, error);
    const shardplan_tensors *file;
    for (size_t f = 0; status == SHARDPLAN_OK && (file = shardplan_weights_file(weights, f)); f++)
        status = sp_compare_versions(runtime->comm, file, error);
    if (status == SHARDPLAN_OK && opened == SHARDPLAN_OK) {
        status = prepare(&in, &local);
        status =
            agree(&in, status == SHARDPLAN_OK ? hash_match(&in.match, runtime->parameter_count) : 0,
                  status, &local, error);
    }
    if (status == SHARDPLAN_OK && in.sums)
        status = read_files(&in, error);
    if (status == SHARDPLAN_OK) {
        sp_error_move(in.options.warnings, in.match.warnings);
        in.match.warnings = NULL;
    }
    sp_chain_destroy(&in.chain);
    sp_match_destroy(&in.match);
    free(in.sums);
    return sp_runtime_note(runtime, status);
}

shardplan_status shardplan_checkpoint_load_weights(shardplan_runtime *runtime,
                                                   const shardplan_weights *weights,
                                                   const shardplan_checkpoint_options *options,
                                                   shardplan_error **error)
{
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    if (!weights)
        status = sp_fail(&local, SHARDPLAN_INVALID, "%s: the weights are NULL", __func__);
    return load(runtime, __func__, weights, options, status, local, error);
}

shardplan_status shardplan_checkpoint_load(shardplan_runtime *runtime, const char *path,
                                           const shardplan_checkpoint_options *options,
                                           shardplan_error **error)
{
    shardplan_status status = sp_runtime_check(runtime, __func__, error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_weights *weights;
    shardplan_error *local = NULL;
    status = shardplan_weights_open(&path, 1, &weights, &local);
    status = load(runtime, __func__, weights, options, status, local, error);
    shardplan_weights_close(weights);
    return status;
}
