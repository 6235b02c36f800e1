/* Writes a manifest's tensors, and then its header again, with their checksums. */
#include "base/alloc.h"
#include "base/safetensors/weights.h"
#include "base/sized.h"
#include "checkpoint/changes.h"
#include "checkpoint/history.h"
#include "checkpoint/manifest.h"
#include "checkpoint/names.h"
#include "checkpoint/one_version.h"
#include "checkpoint/shared_file.h"
#include "checkpoint/transfer.h"
#include "exchange/agree.h"
#include "runtime/store_state.h"
#include "runtime/tracking.h"

#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

/* A block this long stays in the cache from being tested to being written. */
enum { BLOCK_BYTES = 4 * SP_PIECE_BYTES };

/* The first row that is not finite. */
typedef struct {
    size_t tensor; /* SIZE_MAX for none */
    int64_t row;
    bool replaces_a_file; /* on rank 0 */
} ruin;

typedef struct {
    shardplan_runtime *runtime;
    const char *call;
    shardplan_checkpoint_options options;
    shardplan_tensors *older; /* NULL, unless it has tensors to keep */
    sp_manifest manifest;
    sp_shared_file shared;
    sp_transfer transfer;
    sp_selection selection;
    uint64_t *sums; /* by tensor */
    ruin ruin;
} saver;

/* Without their base, changes are of no use. */
static shardplan_status spare_bases(const char *path, sp_file_role role, shardplan_error **error)
{
    shardplan_tensors *older;
    if (shardplan_tensors_open(path, &older, NULL) == SHARDPLAN_OUT_OF_MEMORY)
        return sp_out_of_memory(error, "a tensor file's header");
    const bool is_whole = older && !sp_holds_changes(older);
    shardplan_tensors_close(older);
    return is_whole || (older && role != SP_NOT_LOADED)
               ? sp_fail(error, SHARDPLAN_INVALID,
                         "--save-changes (from C, changes_only) would replace %s, %s; name another "
                         "file",
                         path, is_whole ? "which holds whole tensors" : "which they follow")
               : SHARDPLAN_OK;
}

static shardplan_status open_older(saver *out, shardplan_error **error)
{
    const char *path = out->shared.path;
    const sp_file_role role = sp_recall_file(out->runtime, path);
    if (sp_names_an_index(path))
        return sp_fail(
            error, SHARDPLAN_INVALID,
            "%s would be read as an index, for its name ends in index.json; name another "
            "file",
            path);
    if (out->options.changes_only)
        return spare_bases(path, role, error);
    if (role == SP_LOADED_AS_PART)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s is listed in an index, which would go on giving older weights from its "
                       "other files; save to a new file, and load that after the index",
                       path);
    if ((role == SP_NOT_LOADED && !out->options.keep_other_tensors) ||
        (access(path, F_OK) != 0 && errno == ENOENT))
        return SHARDPLAN_OK;
    const shardplan_status status = shardplan_tensors_open(path, &out->older, error);
    if (out->older && sp_holds_changes(out->older)) {
        shardplan_tensors_close(out->older);
        out->older = NULL;
    }
    return status;
}

/* Collective. */
static shardplan_status find_older(saver *out, const shardplan_checkpoint_options *options,
                                   shardplan_error **error)
{
    shardplan_error *local = NULL;
    shardplan_status status = sp_read_sized(&out->options, sizeof out->options, options,
                                            "shardplan_checkpoint_options", &local);
    if (status == SHARDPLAN_OK)
        status = open_older(out, &local);
    const sp_intent intent = {.call = out->call,
                              .detail = (out->older != NULL) + 2U * out->options.changes_only,
                              .mismatch = "they must write the same path, with the same options"};
    status = sp_comm_agree(out->runtime->comm, &intent, status, local, error);
    return status == SHARDPLAN_OK && out->older
               ? sp_compare_versions(out->runtime->comm, out->older, error)
               : status;
}

/* All that can fail before the long work. Collective. */
static shardplan_status prepare(saver *out, const shardplan_checkpoint_options *options,
                                shardplan_error **error)
{
    shardplan_status status = find_older(out, options, error);
    if (status == SHARDPLAN_OK)
        status = sp_select_rows(&out->selection, out->runtime, out->options.changes_only, out->call,
                                error);
    if (status != SHARDPLAN_OK)
        return status;
    shardplan_error *local = NULL;
    status = sp_manifest_create(&out->manifest, out->runtime, &out->selection, out->shared.path,
                                out->older, &out->options, &local);
    if (status == SHARDPLAN_OK) {
        out->sums = SP_NEW(uint64_t, out->manifest.header.count);
        status = out->sums ? SHARDPLAN_OK : sp_out_of_memory(&local, "a checkpoint's header");
    }
    out->shared.partial_path = out->options.partial_path;
    status =
        sp_shared_file_open(&out->shared, &out->manifest.header, out->call, status, local, error);
    return status == SHARDPLAN_OK ? sp_transfer_create(&out->transfer, out->runtime,
                                                       &out->manifest.contents, true, error)
                                  : status;
}

static void write_block(saver *out, size_t tensor, const sp_blocks *at, const void *data)
{
    const sp_tensors_header *header = &out->manifest.header;
    out->sums[tensor] += sp_block_sum(at, data);
    sp_shared_file_write(&out->shared,
                         (int64_t)header->bytes.length + header->tensors[tensor].begin + at->offset,
                         data, at->bytes);
}

static bool comes_before(ruin a, ruin b)
{
    return a.tensor < b.tensor || (a.tensor == b.tensor && a.row < b.row);
}

static void test_block(saver *out, size_t tensor, const sp_blocks *at, const void *data)
{
    const shardplan_tensor_type type = out->manifest.header.tensors[tensor].type;
    const size_t bytes = sp_tensor_type_of(type)->bytes, count = (size_t)at->bytes / bytes;
    const size_t first =
        sp_tensor_type_of(type)->is_float ? sp_first_not_finite(data, type, count) : count;
    const ruin found = {.tensor = tensor,
                        .row = (at->offset + (int64_t)(first * bytes)) / at->row_bytes};
    if (first < count && comes_before(found, out->ruin))
        out->ruin = found;
}

static void test_scales(saver *out, size_t tensor, sp_range rows, const char *data)
{
    const sp_checkpoint_tensor *own = &out->manifest.contents.tensors[tensor];
    const size_t width = (size_t)out->runtime->parameters[own->parameter].columns;
    for (int64_t i = 0; sp_is_quantized(own->dtype) && i < rows.size; i++) {
        const sp_scaling scaling = sp_scaling_of(data + i * own->shape[1], own->dtype, width);
        const ruin found = {.tensor = tensor, .row = rows.offset + i};
        if (!(isfinite(scaling.scale) && isfinite(scaling.bias)) && comes_before(found, out->ruin))
            out->ruin = found;
    }
}

/* A failed write is left for the commit to report. */
static void write_rows(saver *out, size_t tensor, sp_range rows, const void *data)
{
    test_scales(out, tensor, rows, data);
    for (sp_blocks at = sp_blocks_of(&out->manifest.header.tensors[tensor], rows, BLOCK_BYTES);
         out->shared.status == SHARDPLAN_OK && sp_next_block(&at);) {
        const char *block = (const char *)data + (at.offset - at.start);
        test_block(out, tensor, &at, block);
        write_block(out, tensor, &at, block);
    }
}

static shardplan_status write_band(void *context, const sp_file_band *band, sp_range rows,
                                   void *data, shardplan_error **error)
{
    (void)error;
    write_rows(context, band->tensor, rows, data);
    return SHARDPLAN_OK;
}

static void write_dropped_ids(saver *out, size_t tensor, const sp_store *store, int64_t first)
{
    int64_t ids[1024];
    for (size_t done = 0; done < store->lost_count; done += SP_COUNT(ids)) {
        const size_t run = SP_MIN(SP_COUNT(ids), store->lost_count - done);
        for (size_t i = 0; i < run; i++)
            ids[i] = (int64_t)sp_unmix(store->lost_keys[done + i]);
        write_rows(out, tensor, (sp_range){first + (int64_t)done, (int64_t)run}, ids);
    }
}

static void write_changed_ids(saver *out)
{
    for (size_t s = 0; s < out->selection.shard_count; s++) {
        const sp_stored_shard *shard = &out->runtime->shards[s];
        const sp_shard_selection *own = &out->selection.shards[s];
        const size_t end = out->manifest.contents.first[shard->parameter + 1];
        const sp_range rows = {own->before.changed, own->own.changed};
        if (own->speaks)
            write_rows(out, end - (shard->store ? 3 : 1), rows, own->ids);
        if (own->speaks && shard->store) {
            write_rows(out, end - 2, rows, own->last_steps);
            write_dropped_ids(out, end - 1, shard->store, own->before.dropped);
        }
    }
}

static void write_step_counts(saver *out)
{
    const sp_checkpoint_contents *contents = &out->manifest.contents;
    for (size_t i = 0; out->runtime->rank == 0 && i < contents->count; i++) {
        if (contents->tensors[i].part == SP_STEP_COUNT)
            write_rows(out, i, (sp_range){0, 1},
                       &out->runtime->states[contents->tensors[i].parameter].steps);
    }
}

/* Each rank copies a share of each tensor's rows. */
static void copy_kept_tensors(saver *out)
{
    sp_shared_file *shared = &out->shared;
    char block[SP_PIECE_BYTES];
    for (size_t i = out->manifest.contents.count; i < out->manifest.header.count; i++) {
        const sp_tensor_entry *tensor = out->manifest.kept[i];
        const sp_range rows =
            sp_chunk(sp_rows_of(tensor), out->runtime->plan->world_size, out->runtime->rank);
        for (sp_blocks at = sp_blocks_of(tensor, rows, sizeof block);
             shared->status == SHARDPLAN_OK && sp_next_block(&at);) {
            shared->status =
                sp_read_tensor_bytes(tensor, at.offset, (size_t)at.bytes, block, &shared->faults);
            if (shared->status == SHARDPLAN_OK)
                write_block(out, i, &at, block);
        }
    }
    if (out->older && shared->status == SHARDPLAN_OK)
        shared->status = sp_check_unchanged(out->older, &shared->faults);
}

/* Collective. */
static shardplan_status write_checksums(saver *out, shardplan_error **error)
{
    sp_tensors_header *header = &out->manifest.header;
    sp_shared_file *shared = &out->shared;
    const shardplan_status status =
        sp_comm_add(out->runtime->comm, out->sums, header->count, error);
    if (status != SHARDPLAN_OK || out->runtime->rank != 0 || shared->status != SHARDPLAN_OK)
        return status;
    for (size_t i = 0; i < header->count; i++)
        out->manifest.checksums[i] = sp_format_checksum(out->sums[i]);
    *out->manifest.seal = sp_format_checksum(
        sp_seal_of(header->metadata, header->metadata_count, header->tensors, header->count));
    shared->status = sp_lay_out_header(header, shared->path, &shared->faults);
    sp_shared_file_write(shared, 0, header->bytes.data, (int64_t)header->bytes.length);
    return SHARDPLAN_OK;
}

/* Refuses to replace a file with what is not finite, and else gives a warning. Collective. */
static shardplan_status judge_ruin(saver *out, shardplan_error **warning, shardplan_error **error)
{
    struct stat older;
    out->ruin.replaces_a_file = out->shared.file.is_aside && stat(out->shared.path, &older) == 0;
    const ruin *all = sp_comm_gather(out->runtime->comm, &out->ruin, sizeof *all, error);
    if (!all)
        return SHARDPLAN_TRANSPORT_ERROR;
    ruin first = all[0];
    for (int rank = 1; rank < out->runtime->plan->world_size; rank++)
        first = comes_before(all[rank], first) ? all[rank] : first;
    if (first.tensor == SIZE_MAX)
        return SHARDPLAN_OK;
    const bool refuses = all[0].replaces_a_file;
    const sp_parameter *parameter =
        &out->runtime->parameters[out->manifest.contents.tensors[first.tensor].parameter];
    const shardplan_status status = refuses ? SHARDPLAN_INVALID : SHARDPLAN_OK;
    return sp_fail(refuses ? error : warning, status,
                   "%s: %s \"%s\" is not finite: row %" PRId64
                   " of tensor \"%s\" holds infinity or NaN; %s",
                   out->shared.path, sp_kind_of(parameter), parameter->owner, first.row,
                   out->manifest.header.tensors[first.tensor].name,
                   refuses ? "the older file stays, and a save to a new path would succeed"
                           : "it was saved all the same");
}

/* What the next changes of a table will follow. */
static sp_base saved_base(const saver *out, size_t table)
{
    const sp_checkpoint_contents *contents = &out->manifest.contents;
    const sp_parameter_state *state = &out->runtime->states[table];
    const sp_row_tally *rows = &out->selection.tables[table];
    const sp_table *own = &out->runtime->plan->tables[table];
    const sp_base before = state->base;
    const bool is_changes = out->options.changes_only, has_state = !out->options.weights_only;
    const bool is_unchanged = sp_has_base(out->runtime, table) &&
                              rows->changed + rows->dropped == 0 &&
                              state->changed_at == before.changed_at;
    if (!is_changes && before.is_derived && sp_is_quantized(own->dtype))
        return before;
    uint64_t sums[SP_PARTS] = {0};
    for (size_t i = contents->first[table]; i < contents->first[table + 1]; i++)
        sums[contents->tensors[i].part] = out->sums[i];
    sp_base base = {sp_version_after(is_changes ? before.version : (sp_version){0}, sums,
                                     has_state && sp_table_trains(own)),
                    .is_derived = is_changes, .lowering = is_changes ? before.lowering : 0};
    if (!has_state && sp_table_trains(own))
        base.version.state = is_unchanged ? before.version.state : SP_UNSAVED_STATE;
    if (is_unchanged && !is_changes)
        base.alias = before.version.weights == base.version.weights ? before.alias : before.version;
    return base;
}

/* Collective. */
static shardplan_status start_tracking(const saver *out, shardplan_error **error)
{
    shardplan_runtime *runtime = out->runtime;
    shardplan_error *local = NULL;
    const sp_intent intent = {.call = out->call};
    shardplan_status status = SHARDPLAN_OK;
    if (!out->options.changes_only && !out->options.weights_only)
        sp_forget_saved_changes(runtime);
    if (out->options.changes_only && !sp_remember_file(runtime, out->shared.path, SP_SAVED_CHANGES))
        status = sp_out_of_memory(&local, "the names of saved files");
    if ((status = sp_comm_agree(runtime->comm, &intent, status, local, error)) != SHARDPLAN_OK)
        return status;
    local = NULL;
    runtime->device->ops->begin(runtime->queue, NULL);
    for (size_t t = 0; t < runtime->plan->table_count; t++)
        sp_start_tracking(runtime, t, saved_base(out, t));
    (void)runtime->device->ops->end(runtime->queue, NULL);
    status = runtime->device->ops->wait(runtime->queue, &local);
    return sp_comm_agree(runtime->comm, &intent, status, local, error);
}

static shardplan_status write_file(saver *out, shardplan_error **error)
{
    shardplan_error *warning = NULL;
    shardplan_status status = sp_transfer_run(&out->transfer, write_band, out, error);
    if (status != SHARDPLAN_OK)
        return status;
    write_step_counts(out);
    if (out->options.changes_only)
        write_changed_ids(out);
    copy_kept_tensors(out);
    status = write_checksums(out, error);
    if (status == SHARDPLAN_OK)
        status = judge_ruin(out, &warning, error);
    if (status == SHARDPLAN_OK)
        status = sp_shared_file_commit(&out->shared, out->call, error);
    if (status == SHARDPLAN_OK)
        status = start_tracking(out, error);
    sp_error_move(status == SHARDPLAN_OK ? out->options.warnings : NULL, warning);
    return status;
}

static shardplan_status save(shardplan_runtime *runtime, const char *call, const char *path,
                             const shardplan_checkpoint_options *options, bool writes,
                             shardplan_error **error)
{
    shardplan_status status = sp_runtime_check(runtime, call, error);
    if (status != SHARDPLAN_OK)
        return status;
    saver out = {.runtime = runtime,
                 .call = call,
                 .shared = {.comm = runtime->comm, .path = path ? path : ""},
                 .ruin = {.tensor = SIZE_MAX}};
    status = prepare(&out, options, error);
    if (status == SHARDPLAN_OK && writes && out.sums)
        status = write_file(&out, error);
    sp_transfer_destroy(&out.transfer);
    sp_shared_file_close(&out.shared);
    sp_manifest_destroy(&out.manifest);
    shardplan_tensors_close(out.older);
    sp_selection_destroy(&out.selection);
    free(out.sums);
    return sp_runtime_note(runtime, status);
}

shardplan_status shardplan_checkpoint_save(shardplan_runtime *runtime, const char *path,
                                           const shardplan_checkpoint_options *options,
                                           shardplan_error **error)
{
    return save(runtime, __func__, path, options, true, error);
}

shardplan_status shardplan_checkpoint_check_save(shardplan_runtime *runtime, const char *path,
                                                 const shardplan_checkpoint_options *options,
                                                 shardplan_error **error)
{
    return save(runtime, __func__, path, options, false, error);
}
