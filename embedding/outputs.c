#include "embedding/outputs.h"

#include "base/random.h"
#include "base/sized.h"

#include <inttypes.h>

void sp_outputs_init(sp_outputs *outputs, const sp_inputs *inputs, sp_arena *host)
{
    const sp_context *step = inputs->step;
    size_t bands = 0;
    for (size_t f = 0; f < step->plan->feature_count; f++)
        bands += step->layout->features[f].table->columns;
    outputs->inputs = inputs;
    outputs->matrices = SP_TAKE(host, shardplan_matrix, step->layout->jobs);
    outputs->bindings = SP_TAKE(host, sp_output_binding, bands);
    outputs->extents = SP_TAKE(host, sp_extent, step->plan->feature_count);
}

static bool trains(const sp_context *step, size_t f)
{
    return sp_table_trains(step->layout->features[f].table->table);
}

static void check_matrix(const sp_outputs *outputs, size_t f, bool backward,
                         sp_known_memory known[2], shardplan_error **error)
{
    const sp_context *step = outputs->inputs->step;
    const shardplan_matrix *matrix = &outputs->matrices[f];
    const sp_feature_job *job = &outputs->inputs->features[f];
    const char *what = backward ? "gradient" : "output";
    sp_check_matrix(SP_CALLER(step), f, matrix, sp_output_rows(job), backward, error);
    if (*error)
        return;
    if (backward && matrix->weights_grad && !job->weights && job->checked.count > 0)
        SP_FEATURE_FAULT(step, f, error, "%s", "weights_grad is set, but its input had no weights");
    else if (sp_output_rows(job) > 0)
        sp_check_memory(step, f, what, matrix->data, &known[0], error);
    if (backward && job->weights && job->checked.count > 0)
        sp_check_memory(step, f, "weights_grad", matrix->weights_grad, &known[1], error);
}

/* Of what the call writes: outputs, or the gradients of per-id weights. */
static void check_overlaps(const sp_outputs *outputs, bool backward, shardplan_error **error)
{
    const sp_context *step = outputs->inputs->step;
    size_t count = 0, pair[2];
    for (size_t f = 0; f < step->plan->feature_count; f++) {
        const shardplan_matrix *matrix = &outputs->matrices[f];
        const sp_feature_job *job = &outputs->inputs->features[f];
        const size_t id_bytes = job->checked.count * sizeof(float);
        if (!backward && sp_output_rows(job) > 0)
            outputs->extents[count++] = sp_extent_of(matrix, step->layout->features[f].table->table,
                                                     sp_output_rows(job), f);
        else if (backward && matrix->weights_grad && id_bytes > 0)
            outputs->extents[count++] = (sp_extent){
                (uintptr_t)(matrix->weights_grad + job->checked.first), id_bytes, id_bytes, 1, f};
    }
    if (sp_find_overlap(outputs->extents, count, pair))
        sp_report_overlap(SP_CALLER(step), pair, backward, error);
}

void sp_read_outputs(sp_outputs *outputs, const shardplan_matrices *theirs, bool backward,
                     shardplan_error **error)
{
    const sp_context *step = outputs->inputs->step;
    shardplan_matrices all;
    if (sp_read_sized(&all, sizeof all, theirs, "shardplan_matrices", error) != SHARDPLAN_OK ||
        !sp_has_every_feature(step, backward ? "gradients" : "outputs", all.features, all.count,
                              error))
        return;
    sp_known_memory known[2] = {{0}};
    outputs->types = 0;
    for (size_t f = 0; f < all.count && !*error; f++) {
        shardplan_matrix *matrix = &outputs->matrices[f];
        const sp_table *table = step->layout->features[f].table->table;
        if (sp_read_matrix(&all, f, table, matrix, error))
            return;
        if (outputs->inputs->is_absent[f])
            *matrix = (shardplan_matrix){.row_stride = table->columns};
        if (matrix->dtype != SHARDPLAN_FP32 && (!backward || trains(step, f)))
            outputs->types = sp_random_at(outputs->types + matrix->dtype, f) | 1;
        check_matrix(outputs, f, backward, known, error);
    }
    if (!*error)
        check_overlaps(outputs, backward, error);
}

void sp_bind_outputs(const sp_outputs *outputs)
{
    for (size_t i = 0; i < outputs->binding_count; i++) {
        const sp_output_binding *binding = &outputs->bindings[i];
        const shardplan_matrix *matrix = &outputs->matrices[binding->job];
        binding->matrix->values =
            matrix->data ? (char *)matrix->data +
                               binding->first_column * (int64_t)sp_float_bytes(matrix->dtype)
                         : NULL;
        binding->matrix->dtype = matrix->dtype;
        binding->matrix->stride = matrix->row_stride;
    }
}
