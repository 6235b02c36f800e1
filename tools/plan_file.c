#include "tools/plan_file.h"

void tool_override(const tool_arguments *arguments, shardplan_builder *builder)
{
    const shardplan_topology topology = {
        .size = sizeof topology,
        .world_size = (int)arguments->world_size,
        .local_size = (int)arguments->local_size,
        .device = arguments->device,
        .has_device = arguments->has_device,
        .memory_per_rank = arguments->memory_per_rank ? &arguments->memory_per_rank : NULL,
        .memory_count = 1,
    };
    /* The builder remembers a failure of these. */
    shardplan_builder_set_topology(builder, &topology);
    if (arguments->batch_size)
        shardplan_builder_set_batch_size(builder, arguments->batch_size);
    if (arguments->max_rows)
        shardplan_builder_limit_rows(builder, arguments->max_rows);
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
