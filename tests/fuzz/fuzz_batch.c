/* Any bytes give a batch or an error, and bags that pass their checks lie within the ids. */
#include "tests/fuzz/files.h"
#include "tools/batch/bags.h"
#include "tools/batch/file.h"

static char plan_text[] =
    "{'version':1,'topology':{'world_size':1},'optimizer':{'type':'sgd'},'tables':["
    "{'name':'a','num_embeddings':4,'embedding_dim':1},"
    "{'name':'a.b','num_embeddings':4,'embedding_dim':1,'pooling':'none'}]}";

static void read_bags(const batch_file *batch, const batch_feature *feature)
{
    const int64_t ids = feature->ids.about.elements;
    if (feature->bag_length >= 0) {
        assert(feature->bags * feature->bag_length == ids);
        return;
    }
    int64_t *offsets = calloc((size_t)feature->bags + 1, sizeof *offsets);
    shardplan_error *error = NULL;
    const bool ok = batch_read_bags(batch, feature, (piece){0, feature->bags}, offsets, &error) &&
                    (batch_has(&feature->offsets) ||
                     batch_check_total(batch, feature, offsets[feature->bags], &error));
    check_outcome(ok, error);
    assert(!ok || (offsets[0] == 0 && offsets[feature->bags] == ids));
    for (int64_t bag = 0; ok && bag < feature->bags; bag++)
        assert(offsets[bag] <= offsets[bag + 1]);
    free(offsets);
}

static void try_file(const char *path)
{
    static shardplan_plan *plan;
    plan = plan ? plan : make_plan(plan_text);
    batch_file batch;
    shardplan_error *error = NULL;
    const bool ok = batch_open(&batch, plan, path, &error);
    check_outcome(ok, error);
    for (size_t f = 0; ok && f < batch.feature_count; f++)
        read_bags(&batch, &batch.features[f]);
    batch_close(&batch);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    try_as_tensor_files(try_file, data, size);
    return 0;
}
