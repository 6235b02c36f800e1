/* shardplan profile: streams batch files through the profiler. */
#include "tools/batch/bags.h"
#include "tools/batch/file.h"
#include "tools/commands.h"
#include "tools/paths.h"
#include "tools/plan_file.h"

#include <shardplan/profile.h>

#include <stdlib.h>
#include <string.h>

enum { READ_AT_ONCE = 8192 };

static piece piece_from(int64_t first, int64_t total)
{
    return (piece){first, total - first < READ_AT_ONCE ? total - first : READ_AT_ONCE};
}

/* The profile needs only their number, but a batch that cannot run should not shape a plan. */
static bool check_bags(const batch_file *batch, const batch_feature *feature,
                       shardplan_error **error)
{
    if (feature->bag_length >= 0)
        return true;
    int64_t offsets[READ_AT_ONCE + 1], ids = 0, first = 0;
    do {
        const piece bags = piece_from(first, feature->bags);
        if (!batch_read_bags(batch, feature, bags, offsets, error))
            return false;
        ids = batch_add_up_to_most(ids, offsets[bags.count] - offsets[0]);
        first += bags.count;
    } while (first < feature->bags);
    return batch_check_total(batch, feature, ids, error);
}

static bool add_feature(shardplan_profiler *profiler, const batch_file *batch, size_t index,
                        shardplan_error **error)
{
    const batch_feature *feature = &batch->features[index];
    const int64_t total = feature->ids.about.elements;
    int64_t ids[READ_AT_ONCE];
    shardplan_id_batch some = {.size = sizeof some,
                               .feature = index,
                               .ids = ids,
                               .bags = feature->bags,
                               .weighted = batch_has(&feature->weights)};
    shardplan_error *fault = NULL;
    do {
        some.id_count = piece_from(some.first_id, total).count;
        if (shardplan_tensors_read(batch->file, feature->ids.index, some.first_id, some.id_count,
                                   batch_id_type(feature), ids, error) != SHARDPLAN_OK)
            return false;
        shardplan_profiler_add(profiler, &some, &fault);
        some.first_id += some.id_count;
        some.bags = 0;
    } while (!fault && some.first_id < total);
    const bool ok =
        !fault || tool_fail(error, "%s: %s", batch->path, shardplan_error_message(fault));
    shardplan_error_destroy(fault);
    return ok;
}

/* Without a profiler it checks only the headers. */
static bool read_batches(shardplan_profiler *profiler, const shardplan_plan *plan,
                         const tool_list *inputs, shardplan_error **error)
{
    bool ok = true;
    for (size_t i = 0; ok && i < inputs->count; i++) {
        batch_file batch;
        ok = batch_open_ids(&batch, plan, inputs->items[i], error);
        for (size_t f = 0; ok && profiler && f < batch.feature_count; f++)
            ok = check_bags(&batch, &batch.features[f], error) &&
                 add_feature(profiler, &batch, f, error);
        batch_close(&batch);
    }
    return ok;
}

static void profile(const shardplan_plan *plan, const tool_list *inputs, const char *output,
                    shardplan_error **error)
{
    shardplan_profiler *profiler = NULL;
    char *text = NULL;
    if (read_batches(NULL, plan, inputs, error) &&
        shardplan_profiler_create(plan, &profiler, error) == SHARDPLAN_OK &&
        read_batches(profiler, plan, inputs, error)) {
        if (output)
            shardplan_profiler_save(profiler, output, error);
        else
            shardplan_profiler_to_json(profiler, &text, error);
    }
    tool_print_result(text);
    shardplan_profiler_destroy(profiler);
}

int tool_profile(int argc, char **argv)
{
    tool_list inputs = {0};
    const char *output = "-";
    const tool_flag flags[] = {
        {"input", "BATCH...", "the batch files to measure", .list = &inputs},
        {"output", "FILE", "write to FILE, whole or not at all", .letter = 'o', .text = &output},
        {0}};
    const tool_command command = {
        .name = "shardplan profile",
        .usage = "PLAN --input BATCH... [-o FILE]",
        .summary = "Prints the plan with each table's measured pooling_factor and id_profile.",
        .flags = flags,
        .min_operands = 1,
        .max_operands = 1};
    tool_arguments arguments;
    int status = tool_parse(&command, argc, argv, &arguments);
    if (status == TOOL_CONTINUE && inputs.count == 0)
        status = tool_wrong_usage(&command, "--input is missing");
    if (status == TOOL_CONTINUE) {
        shardplan_error *error = NULL;
        const char *path = arguments.operands[0];
        const tool_result result = {"-o", strcmp(output, "-") == 0 ? NULL : output};
        /* Its guesses, which are about to be replaced, may be why it does not fit. */
        arguments.allow_overflow = true;
        shardplan_plan *plan = tool_load_plan(&arguments, path, &error);
        if (plan && tool_spare_plan(result, path, &error) &&
            tool_spare_profile(result, path, plan, &error) &&
            tool_spare_batches(result, &inputs, &error))
            profile(plan, &inputs, result.path, &error);
        shardplan_plan_destroy(plan);
        status = tool_finish(&command, error);
    }
    free((void *)inputs.items);
    return status;
}
