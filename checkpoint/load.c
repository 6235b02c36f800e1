/* Matches the files' tensors to the runtime's, and only then reads them. */
#include "base/alloc.h"
#include "base/random.h"
#include "base/sized.h"
#include "checkpoint/dynamic.h"
#include "checkpoint/history.h"
#include "checkpoint/match.h"
#include "checkpoint/one_version.h"
#include "checkpoint/transfer.h"
#include "exchange/agree.h"
#include "runtime/layout.h"
#include "runtime/optimizer.h"
#include "runtime/shards.h"

enum { MOST_MISMATCHES = 10 };

typedef struct {
    shardplan_runtime *runtime;
    const char *call;
    const shardplan_weights *weights;
    shardplan_checkpoint_options options;
    sp_match match;
    /* Two for each tensor. Each replica reads it anew, so they are the sum of all that was read,
     * and how often the first row was. */
    uint64_t *sums;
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
    const shardplan_status status =
        sp_match_create(&in->match, in->runtime, in->weights, &in->options, error);
    if (status != SHARDPLAN_OK)
        return status;
    in->sums = SP_NEW(uint64_t, 2 * in->match.contents.count);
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
        bool lacks_rows = false;
        for (size_t i = contents->first[p]; i < contents->first[p + 1]; i++)
            lacks_rows |= contents->tensors[i].rows < contents->tensors[i].shape[0];
        if (lacks_rows)
            status = sp_shards_reset(in->runtime, p, weights->rows < weights->shape[0], error);
        sp_set_steps(in->runtime, p, SP_MAX(in->match.steps[p], 0));
    }
    return status;
}

static shardplan_status read_rows(void *context, size_t tensor, sp_range rows, void *data,
                                  shardplan_error **error)
{
    const loader *in = context;
    shardplan_error *fault = NULL;
    in->sums[2 * tensor + 1] += rows.offset == 0;
    if (sp_read_rows(&in->match.origins[tensor], rows, in->match.contents.tensors[tensor].type,
                     data, &in->sums[2 * tensor], &fault) == SHARDPLAN_OK)
        return SHARDPLAN_OK;
    /* Also for a value that is too large: SHARDPLAN_INVALID would promise that nothing changed. */
    sp_add_faults(error, SHARDPLAN_IO_ERROR, shardplan_error_message(fault));
    shardplan_error_destroy(fault);
    return SHARDPLAN_IO_ERROR;
}

static shardplan_status verify(const loader *in, shardplan_error **error)
{
    shardplan_status status =
        sp_comm_add(in->runtime->comm, in->sums, 2 * in->match.contents.count, error);
    const shardplan_tensors *file;
    for (size_t f = 0; status == SHARDPLAN_OK && (file = shardplan_weights_file(in->weights, f));
         f++)
        status = sp_check_unchanged(file, error);
    if (status != SHARDPLAN_OK)
        return status;
    int mismatches = 0;
    for (size_t i = 0; i < in->match.contents.count && mismatches < MOST_MISMATCHES; i++) {
        const sp_origin *origin = &in->match.origins[i];
        mismatches += sp_compare_checksum(origin->tensor, origin->checksum, in->sums[2 * i],
                                          in->sums[2 * i + 1], error) != SHARDPLAN_OK;
    }
    return mismatches ? SHARDPLAN_IO_ERROR : SHARDPLAN_OK;
}

static shardplan_status read_files(loader *in, shardplan_error **error)
{
    sp_transfer transfer;
    shardplan_error *local = NULL;
    shardplan_status status =
        sp_transfer_create(&transfer, in->runtime, &in->match.contents, false, error);
    const bool has_stores = in->runtime->layout->has_stores;
    if (status == SHARDPLAN_OK && has_stores)
        status =
            agree(in, 0, sp_prepare_dynamic_tables(in->runtime, &in->match, &local), &local, error);
    if (status == SHARDPLAN_OK)
        status = agree(in, 0, start_afresh(in, &local), &local, error);
    if (status == SHARDPLAN_OK)
        status = sp_transfer_run(&transfer, read_rows, in, error);
    if (status == SHARDPLAN_OK && has_stores)
        status = agree(in, 0, sp_load_dynamic_tables(in->runtime, &in->match, in->sums, &local),
                       &local, error);
    if (status == SHARDPLAN_OK)
        status = agree(in, 0, verify(in, &local), &local, error);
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
