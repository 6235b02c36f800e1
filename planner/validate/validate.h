/* The one validation, of plans from JSON and from C alike: it reads a document into a plan. A value
 * with a fault keeps its default or 0, and checks that depend on it are left out. */
#ifndef SP_PLANNER_VALIDATE_VALIDATE_H
#define SP_PLANNER_VALIDATE_VALIDATE_H

#include "planner/plan/plan.h"
#include "planner/validate/node.h"

/* Fills a zeroed plan, and gives a grid to each table that has a directive and no fault. */
void sp_read_plan(const sp_node *document, shardplan_plan *plan);

/* Holds the "shards" of a table that has a grid against that grid. */
void sp_check_shards(const sp_node *table, const sp_grid *grid);
/* Refuses a plan that has too many shards. */
bool sp_check_shard_count(const sp_node *tables, int64_t count);

/* The parts of sp_read_plan(). */
void sp_read_optimizer(const sp_node *node, shardplan_optimizer *out);
void sp_read_tables(const sp_node *list, shardplan_plan *plan);
/* features.c. `readers` starts as an empty object, and serves both. The second follows all tables.
 */
void sp_read_table_names(const sp_node *table, shardplan_plan *plan, json_t *readers);
void sp_name_features(const sp_node *tables, shardplan_plan *plan, json_t *readers);
void sp_read_id_profile(const sp_node *node, sp_table *table);
void sp_read_directive(const sp_node *node, const shardplan_plan *plan, sp_table *table);
void sp_read_dense(const sp_node *node, shardplan_plan *plan);
/* Reads a directive's object or string, as far as its type. */
bool sp_read_sharding(const sp_node *node, const sp_key *keys, unsigned allowed,
                      shardplan_sharding *out);
/* Reads the name of a table or layer, and enters it in plan->names unless it is taken. */
bool sp_read_own_name(const sp_node *node, shardplan_plan *plan, int64_t owner, const char **out);

#endif
