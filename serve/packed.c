/* Spells a packed request out as inputs and outputs. */
#include "base/alloc.h"
#include "base/sized.h"
#include "embedding/bags.h"
#include "serve/model.h"

#include <inttypes.h>

static shardplan_status unpack(const shardplan_plan *plan, shardplan_packed_request request,
                               shardplan_input *inputs, shardplan_matrix *outputs,
                               shardplan_error **error)
{
    const sp_caller caller = {plan, .rank = SP_NO_RANK};
    for (size_t i = 0; i < request.count; i++) {
        const size_t feature = request.features[i];
        const int64_t ids = request.sizes[2 * i], bags = request.sizes[2 * i + 1] - 1;
        if (feature >= plan->feature_count)
            break; /* for the lookup to refuse */
        if (ids < 0 || bags < 0) {
            SP_FEATURE_FAULT(&caller, feature, error,
                             "it has %" PRId64 " ids and %" PRId64
                             " offsets; allowed: bags + 1 offsets",
                             ids, bags + 1);
            return SHARDPLAN_INVALID;
        }
        const int64_t *offsets = request.numbers + ids;
        if (offsets[0] != 0 || offsets[bags] != ids) {
            SP_FEATURE_FAULT(&caller, feature, error,
                             "its offsets go from %" PRId64 " to %" PRId64
                             "; allowed: from 0 to the number of ids, %" PRId64
                             ", as with PyTorch's include_last_offset",
                             offsets[0], offsets[bags], ids);
            return SHARDPLAN_INVALID;
        }
        inputs[i].ids = request.numbers;
        inputs[i].id_count = ids;
        inputs[i].offsets = offsets;
        inputs[i].bags = bags;
        inputs[i].weights = request.weights ? request.weights[i] : NULL;
        outputs[i].data = request.outputs;
        const sp_table *table = &plan->tables[plan->feature_tables[feature]];
        request.numbers = offsets + bags + 1;
        request.outputs += table->columns * (table->pooling == SHARDPLAN_POOL_NONE ? ids : bags);
    }
    return SHARDPLAN_OK;
}

shardplan_status shardplan_model_lookup_packed(const shardplan_model *model,
                                               const shardplan_packed_request *request,
                                               shardplan_error **error)
{
    shardplan_packed_request own;
    if (sp_read_sized(&own, sizeof own, request, "shardplan_packed_request", error) != SHARDPLAN_OK)
        return SHARDPLAN_INVALID;
    if (!model || !own.features || !own.numbers || !own.sizes || !own.outputs)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: the model or an array is NULL; only `weights` may be", __func__);
    shardplan_input *features = SP_NEW(shardplan_input, own.count);
    shardplan_matrix *matrices = SP_NEW(shardplan_matrix, own.count);
    const shardplan_inputs inputs = {sizeof inputs, 0, features, own.count, sizeof *features, 0};
    const shardplan_matrices outputs = {sizeof outputs, matrices, own.count, sizeof *matrices};
    shardplan_status status = features && matrices
                                  ? unpack(model->plan, own, features, matrices, error)
                                  : sp_out_of_memory(error, "a request");
    if (status == SHARDPLAN_OK)
        status = shardplan_model_lookup(model, own.features, &inputs, &outputs, error);
    free(features);
    free(matrices);
    return status;
}
