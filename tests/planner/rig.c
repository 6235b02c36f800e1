#include "tests/planner/rig.h"

#include "tests/support/testing.h"

#include <stdio.h>

table_name name_of(size_t table)
{
    table_name result;
    (void)snprintf(result.text, sizeof result.text, "t%d", (int)table);
    return result;
}

shardplan_builder *start_plan(int world_size, int local_size, shardplan_device device,
                              int64_t batch_size, shardplan_optimizer_type type)
{
    shardplan_builder *builder;
    assert_int_equal(shardplan_builder_create(&builder, NULL), SHARDPLAN_OK);
    const shardplan_topology topology = {sizeof topology, world_size, local_size, .device = device};
    const shardplan_optimizer optimizer = {sizeof optimizer, .type = type};
    shardplan_builder_set_topology(builder, &topology);
    shardplan_builder_set_batch_size(builder, batch_size);
    shardplan_builder_set_optimizer(builder, type ? &optimizer : NULL);
    return builder;
}

void add_table(shardplan_builder *builder, size_t index, int64_t rows, int64_t columns,
               double factor)
{
    const table_name named = name_of(index);
    const shardplan_table table = {sizeof table, named.text, rows, columns,
                                   .pooling_factor = factor};
    shardplan_builder_add_table(builder, &table);
}

void limit_memory(shardplan_builder *builder, const int64_t *bytes, size_t count)
{
    const shardplan_topology topology = {sizeof topology, .memory_per_rank = bytes,
                                         .memory_count = count};
    shardplan_builder_set_topology(builder, &topology);
}

shardplan_plan *construct_plan(const shardplan_builder *builder, const char *what, uint64_t seed)
{
    shardplan_plan *plan;
    shardplan_error *error = NULL;
    if (shardplan_construct_plan(builder, &plan, &error) != SHARDPLAN_OK)
        fail_msg("%s, seed %d: %s", what, (int)seed, shardplan_error_message(error));
    return plan;
}
