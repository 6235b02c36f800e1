#include "tools/plan_file.h"

#include <stdio.h>

void tool_override(const tool_arguments *arguments, shardplan_builder *builder)
{
    const shardplan_topology topology = {
        .size = sizeof topology,
        .world_size = (int)arguments->world_size,
        .device = arguments->device,
        .has_device = arguments->has_device,
        .memory_per_rank = arguments->memory_per_rank ? &arguments->memory_per_rank : NULL,
        .memory_count = 1,
    };
    const shardplan_topology hosts = {sizeof hosts, .local_size = (int)arguments->local_size};
    /* The builder remembers a failure of these. */
    shardplan_builder_set_topology(builder, &topology);
    if (arguments->unpin)
        shardplan_builder_unpin(builder);
    /* After that, as a --local-size that does not fit is a fault all the same. */
    shardplan_builder_set_topology(builder, &hosts);
    if (arguments->batch_size)
        shardplan_builder_set_batch_size(builder, arguments->batch_size);
    if (arguments->accumulate)
        shardplan_builder_set_accumulate(builder, arguments->accumulate);
    if (arguments->max_rows)
        shardplan_builder_limit_rows(builder, arguments->max_rows);
    shardplan_builder_set_previous(builder, arguments->previous);
    if (arguments->allow_overflow)
        shardplan_builder_allow_overflow(builder);
}

shardplan_plan *tool_load_plan(const tool_arguments *arguments, const char *path,
                               shardplan_error **error)
{
    shardplan_builder *builder;
    if (shardplan_builder_from_file(path, &builder, error) != SHARDPLAN_OK)
        return NULL;
    tool_override(arguments, builder);
    shardplan_plan *plan;
    shardplan_construct_plan(builder, &plan, error);
    shardplan_builder_destroy(builder);
    return plan;
}

void tool_warn_of_card(const tool_command *command, const shardplan_plan *plan)
{
    shardplan_error *faults = NULL;
    const bool is_checked = shardplan_plan_check_card(plan, &faults) == SHARDPLAN_DOES_NOT_FIT;
    for (size_t i = 0; i < shardplan_error_count(faults); i++)
        (void)fprintf(stderr, "%s: warning: %s%s\n", command->name,
                      is_checked ? "" : "the card's memory is not checked: ",
                      shardplan_error_fault(faults, i));
    shardplan_error_destroy(faults);
}
