/* Any bytes load into a plan's tables or give an error, also as changes or as descriptions of
 * tables; and so does a save over them. */
#include "checkpoint/changes.h"
#include "checkpoint/description.h"
#include "checkpoint/manifest.h"
#include "checkpoint/match.h"
#include "tests/fuzz/files.h"

static char plan_text[] =
    "{'version':1,'topology':{'world_size':1},'optimizer':{'type':'adagrad'},'tables':["
    "{'name':'a','num_embeddings':2,'embedding_dim':2,'dtype':'fp16'},"
    "{'name':'b.a','num_embeddings':2,'embedding_dim':1,'weight_key':'v'},"
    "{'name':'q','num_embeddings':2,'embedding_dim':3,'dtype':'int4','optimizer':'none'}],"
    "'dense':{'in_features':1,'layers':[{'name':'n','op':'layer_norm'}]}}";

/* As much of one as names and shapes need. */
static sp_parameter_state states[5];
static shardplan_runtime runtime = {.states = states};

static void read_tensor(const sp_checkpoint_tensor *tensor, const sp_origin *origin)
{
    assert(tensor->rows <= tensor->shape[0] && (origin->tensor || tensor->rows == 0));
    if (tensor->rows == 0)
        return;
    const int64_t width = tensor->axes == 2 ? runtime.parameters[tensor->parameter].columns : 1;
    void *rows = malloc((size_t)(tensor->rows * sp_row_bytes(tensor->dtype, width)));
    shardplan_error *error = NULL;
    uint64_t sum = 0;
    const bool ok =
        !sp_read_rows(origin, (sp_range){0, tensor->rows}, tensor->type, rows, &sum, &error) &&
        !sp_compare_checksum(origin, sum, 1, &error);
    check_outcome(ok, error);
    free(rows);
}

static void read_changes(const sp_checkpoint_contents *contents, size_t table,
                         const shardplan_tensors *file)
{
    sp_table_changes changes;
    shardplan_error *error = NULL;
    const bool ok = !sp_read_table_changes(&changes, file, contents, table, &error);
    check_outcome(ok, error);
    sp_checkpoint_tensor weights = contents->tensors[contents->first[table]];
    weights.rows = changes.count;
    if (ok)
        read_tensor(&weights, &changes.origins[SP_WEIGHTS]);
    sp_table_changes_destroy(&changes);
}

static void describe(const shardplan_weights *weights)
{
    shardplan_plan *plan = NULL;
    shardplan_error *error = NULL;
    const bool ok = !sp_described_plan(weights->sources, &plan, &error);
    check_outcome(ok, error);
    shardplan_plan_destroy(plan);
}

static void load(const shardplan_weights *weights, bool warm_start)
{
    const shardplan_checkpoint_options options = {.warm_start = warm_start};
    sp_match match;
    shardplan_error *error = NULL;
    const bool ok = sp_match_create(&match, sp_contents_of(&runtime, NULL), weights, &options,
                                    &error) == SHARDPLAN_OK;
    check_outcome(ok, error);
    for (size_t i = 0; ok && i < match.contents.count; i++)
        read_tensor(&match.contents.tensors[i], &match.origins[i]);
    for (size_t t = 0; t < runtime.plan->table_count; t++)
        read_changes(&match.contents, t, weights->sources->files[0]);
    sp_match_destroy(&match);
}

static void save_over(shardplan_tensors *older)
{
    const shardplan_checkpoint_options options = {0};
    const sp_selection selection = {.tables =
                                        (sp_row_tally[]){{.held = 2}, {.held = 2}, {.held = 2}}};
    sp_manifest manifest;
    shardplan_error *error = NULL;
    const bool ok =
        !sp_manifest_create(&manifest, &runtime, &selection, "saved", older, &options, &error);
    check_outcome(ok, error);
    for (size_t i = manifest.contents.count; ok && i < manifest.header.count; i++) {
        const sp_tensor_entry *kept = manifest.kept[i];
        int64_t bytes = 0;
        for (sp_blocks at = sp_blocks_of(kept, (sp_range){0, sp_rows_of(kept)}, SP_PIECE_BYTES);
             sp_next_block(&at);)
            bytes += at.bytes;
        assert(bytes == kept->end - kept->begin);
    }
    sp_manifest_destroy(&manifest);
}

static void try_file(const char *path)
{
    shardplan_weights *weights;
    if (shardplan_weights_open(&path, 1, &weights, NULL) != SHARDPLAN_OK)
        return;
    load(weights, false);
    load(weights, true);
    describe(weights);
    save_over(weights->sources->files[0]);
    shardplan_weights_close(weights);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!runtime.plan) {
        runtime.plan = make_plan(plan_text);
        sp_list_parameters(runtime.plan, &runtime.parameters, &runtime.parameter_count);
    }
    try_as_tensor_files(try_file, data, size);
    return 0;
}
