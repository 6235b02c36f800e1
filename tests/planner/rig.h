/* Building plans of numbered tables, for the tests of the search. */
#ifndef SP_TESTS_PLANNER_RIG_H
#define SP_TESTS_PLANNER_RIG_H

#include <shardplan/plan.h>

typedef struct {
    char text[16];
} table_name;

table_name name_of(size_t table);
shardplan_builder *start_plan(int world_size, int local_size, shardplan_device device,
                              int64_t batch_size, shardplan_optimizer_type type);
void add_table(shardplan_builder *builder, size_t index, int64_t rows, int64_t columns,
               double factor);
void limit_memory(shardplan_builder *builder, const int64_t *bytes, size_t count);

/* A refusal fails the test, and names `what` and `seed`. */
shardplan_plan *construct_plan(const shardplan_builder *builder, const char *what, uint64_t seed);

#endif
