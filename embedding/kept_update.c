/* The public calls on kept gradients, of tables and layers together: their norm and their update.
 */
#include "base/random.h"
#include "base/sized.h"
#include "embedding/kept.h"
#include "runtime/layer_gradients.h"

/* The replicas' sums of squares come first, then the layers', then each cell's. */
static void lay_out_measures(sp_kept *kept)
{
    sp_context *context = &kept->context;
    const sp_row_updates *rows = &kept->update.rows;
    size_t count =
        kept->update.replicas.row_count + sp_measure_layer_gradients(context->runtime, NULL, NULL);
    kept->square_sums = SP_TAKE(&context->scratch, float, 0);
    for (size_t i = 0; i < rows->count; i++) {
        sp_row_update *job = &kept->measures[i];
        *job = rows->jobs[i];
        if (job->action == SP_ACCUMULATE)
            continue;
        job->action = SP_MEASURE;
        job->row_sums = NULL;
        job->square_sums = kept->square_sums ? kept->square_sums + count : NULL;
        count += sp_listed_ids(rows, job) / SP_MEASURED_IDS + 1;
    }
    kept->square_sum_count = count;
    (void)SP_TAKE(&context->scratch, float, count);
}

static void lay_out(sp_context *context)
{
    sp_kept *kept = (sp_kept *)context;
    sp_lay_out_update(&kept->update, kept->merged, kept->count);
    lay_out_measures(kept);
}

static sp_row_updates measures_of(const sp_kept *kept)
{
    sp_row_updates rows = kept->update.rows;
    rows.jobs = kept->measures;
    rows.sums.count = 0;
    return rows;
}

static void prepare(sp_kept *kept, shardplan_error **error)
{
    sp_context *context = &kept->context;
    sp_merge_kept(kept);
    if (sp_context_place(context, lay_out, error) != SHARDPLAN_OK ||
        sp_place_replicas(&kept->update.replicas, error) != SHARDPLAN_OK)
        return;
    for (size_t i = 0; i < kept->update.rows.count; i++)
        kept->measures[i].dense = kept->update.rows.jobs[i].dense;
    const sp_row_updates measures = measures_of(kept);
    size_t bytes = sp_row_update_workspace(&kept->update.rows, error);
    if (!*error) {
        const size_t to_measure = sp_row_update_workspace(&measures, error);
        bytes = SP_MAX(bytes, to_measure);
    }
    if (!*error && sp_reserve_workspace(context, bytes, error) == SHARDPLAN_OK)
        (void)context->ops->queue_reserve(context->queue,
                                          4 * measures.lookup_count * sizeof(sp_lookup), error);
}

static double sum_on_host(const sp_context *context, const float *values, size_t count)
{
    float piece[8192] = {0};
    double sum = 0;
    for (size_t done = 0; done < count; done += SP_COUNT(piece)) {
        const size_t length = SP_MIN(SP_COUNT(piece), count - done);
        context->ops->download(context->queue, piece, values + done, length * sizeof *piece);
        for (size_t i = 0; i < length; i++)
            sum += piece[i];
    }
    return sum;
}

static shardplan_status measure(sp_kept *kept, double *norm, shardplan_error **error)
{
    sp_context *context = &kept->context;
    const sp_replicas *replicas = &kept->update.replicas;
    const sp_row_updates measures = measures_of(kept);
    const sp_copy zeros = {.to = kept->square_sums,
                           .bytes = kept->square_sum_count * sizeof(float)};
    context->ops->copy(context->queue, &zeros, 1);
    sp_clear_replica_gradients(replicas);
    shardplan_status status = sp_run_row_updates(&measures, SP_STAGE_UPDATE, error);
    if (status == SHARDPLAN_OK)
        status = sp_update_replicas(replicas, kept->square_sums, error);
    if (status != SHARDPLAN_OK)
        return status;
    double own = 0, sum = 0;
    if (kept->square_sum_count > 0) {
        sp_measure_layer_gradients(context->runtime, context->queue,
                                   kept->square_sums + replicas->row_count);
        const size_t skipped = context->rank == 0 ? 0 : replicas->row_count;
        own = sum_on_host(context, kept->square_sums + skipped, kept->square_sum_count - skipped);
    }
    const double *all = sp_comm_gather(context->runtime->comm, &own, sizeof own, error);
    for (int rank = 0; all && rank < context->plan->world_size; rank++)
        sum += all[rank];
    *norm = sqrt(sum);
    return all ? SHARDPLAN_OK : SHARDPLAN_TRANSPORT_ERROR;
}

static shardplan_status update(sp_kept *kept, const shardplan_call *call, shardplan_error **error)
{
    sp_context *context = &kept->context;
    double scale = sp_gradient_scale(call), norm = 0;
    if (call->max_grad_norm > 0) {
        const shardplan_status status = measure(kept, &norm, error);
        if (status != SHARDPLAN_OK)
            return status;
        if (!isfinite(norm))
            return sp_fail(error, SHARDPLAN_INVALID,
                           "the norm of the gradients is %s, so they cannot be clipped; no weight "
                           "has changed",
                           isnan(norm) ? "NaN" : "infinite");
        scale *= fmin(1, call->max_grad_norm / (fabs(scale) * norm + 1e-6));
    }
    const shardplan_status status = sp_run_update(&kept->update, scale, error);
    if (status == SHARDPLAN_OK) {
        sp_apply_layer_gradients(context->runtime, context->queue, scale);
        shardplan_runtime_drop_gradients(context->runtime);
    }
    return status;
}

static bool has_kept(const shardplan_runtime *runtime)
{
    for (size_t p = 0; p < runtime->parameter_count; p++) {
        if (runtime->states[p].is_kept)
            return true;
    }
    return false;
}

/* Updates, unless `norm` is wanted. `local` holds the caller's faults. */
static shardplan_status serve(shardplan_runtime *runtime, const char *name,
                              const shardplan_call *theirs, double *norm, shardplan_error *local,
                              shardplan_error **error)
{
    sp_intent intent = {.call = name,
                        .mismatch = "they must pass the same gradient_scale and max_grad_norm, and "
                                    "have the same learning rates and kept gradients"};
    shardplan_call call;
    (void)sp_runtime_check(runtime, name, &local);
    (void)sp_read_sized(&call, sizeof call, theirs, "shardplan_call", &local);
    intent.detail =
        sp_random_at(sp_check_update(runtime, name, &call, &local), sp_kept_backwards(runtime));
    if (!local && has_kept(runtime))
        (void)sp_open_kept(runtime, &local);
    shardplan_status status =
        sp_comm_agree(runtime->comm, &intent, shardplan_error_status(local), local, error);
    if (status != SHARDPLAN_OK || !has_kept(runtime)) {
        if (status == SHARDPLAN_OK)
            shardplan_runtime_drop_gradients(runtime);
        return sp_runtime_note(runtime, status);
    }

    sp_kept *kept = runtime->kept;
    sp_context *context = &kept->context;
    context->ops->begin(context->queue, call.stream);
    local = NULL;
    if (context->queue->is_captured)
        sp_add_fault(&local, SHARDPLAN_INVALID, "%s cannot be captured in a graph", name);
    else
        prepare(kept, &local);
    status = sp_comm_agree(runtime->comm, &intent, shardplan_error_status(local), local, error);
    if (status == SHARDPLAN_OK) {
        status = norm ? measure(kept, norm, error) : update(kept, &call, error);
    } else {
        sp_context_release(context);
        sp_replicas_release(&kept->update.replicas);
    }
    return sp_context_end(context, status, error);
}

shardplan_status shardplan_runtime_update(shardplan_runtime *runtime, const shardplan_call *call,
                                          shardplan_error **error)
{
    return sp_runtime_can_agree(runtime) ? serve(runtime, __func__, call, NULL, NULL, error)
                                         : sp_runtime_check(runtime, __func__, error);
}

shardplan_status shardplan_runtime_gradient_norm(shardplan_runtime *runtime,
                                                 const shardplan_call *call, double *norm,
                                                 shardplan_error **error)
{
    if (!sp_runtime_can_agree(runtime))
        return sp_runtime_check(runtime, __func__, error);
    shardplan_error *local = NULL;
    if (norm)
        *norm = 0;
    else
        sp_add_fault(&local, SHARDPLAN_INVALID, "%s: norm is NULL", __func__);
    return serve(runtime, __func__, call, norm, local, error);
}
