#include "planner/validate/validate.h"

#include "base/alloc.h"
#include "base/json/write.h"

#include <inttypes.h>
#include <string.h>

static bool read_byte_count(const sp_node *node, int64_t *out)
{
    const char *text = json_string_value(node->value);
    const bool ok = text ? strlen(text) == json_string_length(node->value) &&
                               shardplan_parse_bytes(text, out, NULL) == SHARDPLAN_OK
                         : sp_json_whole(node->value, out) && *out >= 1;
    if (!ok)
        sp_refuse(node, "a whole number of bytes from 1 to 2^63 - 1, or text such as \"80GiB\" or "
                        "\"1.5 GB\"");
    return ok;
}

static void read_memory_limits(const sp_node *node, shardplan_plan *plan)
{
    const size_t ranks = (size_t)plan->world_size, listed = json_array_size(node->value);
    const bool is_list = json_is_array(node->value);
    int64_t *limits = SP_NEW(int64_t, SP_MAX(SP_MAX(ranks, listed), 1));
    if (!sp_allocated(node->faults, limits))
        return;
    bool ok = is_list || read_byte_count(node, limits);
    for (size_t rank = 1; !is_list && rank < ranks; rank++)
        limits[rank] = limits[0];
    for (size_t rank = 0; rank < listed; rank++) {
        const sp_node entry = sp_element(node, rank);
        ok &= read_byte_count(&entry, &limits[rank]);
    }
    if (is_list && ranks > 0 && listed != ranks) {
        sp_refuse(node, "one byte count, or a list with one for each of the %zu ranks", ranks);
        ok = false;
    }
    if (ok)
        plan->memory_limits = limits;
    else
        free(limits);
}

static void read_sizes(const sp_node *topology, shardplan_plan *plan)
{
    const sp_node world_size = sp_member(topology, "world_size");
    const sp_node local_size = sp_member(topology, "local_size");
    int64_t world = 0, local = 0;
    sp_read_whole(&world_size, 1, SP_MAX_RANKS, &world);
    if (!local_size.value) {
        local = world;
    } else if (sp_read_whole(&local_size, 1, SP_MAX_RANKS, &local) && world % local != 0) {
        sp_refuse(&local_size, "a divisor of world_size, which is %" PRId64, world);
        local = 0;
    }
    plan->world_size = (int)world;
    plan->has_local_size = local_size.value != NULL;
    plan->local_size = world > 0 ? (int)local : 0;
}

static void read_topology(const sp_node *topology, shardplan_plan *plan)
{
    if (!sp_read_object(topology, sp_topology_keys))
        return;
    read_sizes(topology, plan);
    sp_read_scalars(topology, sp_topology_keys, SP_READ_EARLY, SP_ALL, plan);
    const sp_node memory = sp_member(topology, "memory_per_rank");
    if (memory.value)
        read_memory_limits(&memory, plan);
    sp_read_scalars(topology, sp_topology_keys, SP_READ_LATE, SP_ALL, plan);
}

void sp_read_optimizer(const sp_node *node, shardplan_optimizer *out)
{
    int type = SHARDPLAN_NO_OPTIMIZER;
    *out = (shardplan_optimizer){.size = sizeof *out};
    if (!node->value || sp_is_none(node->value))
        return;
    if (!json_is_object(node->value)) {
        sp_refuse(node, "an object, such as {\"type\": \"sgd\"}, or \"none\"");
        return;
    }
    sp_read_object(node, sp_optimizer_keys);
    /* Under a type with a fault, eps is checked all the same, as most types take it. */
    const unsigned groups = sp_read_type(node, sp_optimizer_keys, SP_ALL, &type)
                                ? sp_optimizer_kinds[type].keys
                                : SP_TAKES_EPS;
    out->type = (shardplan_optimizer_type)type;
    sp_read_scalars(node, sp_optimizer_keys, SP_READ_LATE, groups, out);
    sp_give_scalars(sp_optimizer_keys, groups, out, out); /* sets its has_ fields */
}

bool sp_read_own_name(const sp_node *node, shardplan_plan *plan, int64_t owner, const char **out)
{
    if (!sp_read_name(node, out))
        return false;
    const json_t *other = json_object_get(plan->names, *out);
    if (!other)
        return sp_allocated(node->faults, sp_set(plan->names, *out, json_integer(owner)));
    const int64_t index = json_integer_value(other);
    sp_refuse(node, "a unique name, and %s[%" PRId64 "] already has this one",
              index < 0 ? "dense.layers" : "tables", index < 0 ? -1 - index : index);
    return false;
}

/* False for a later version, whose other keys cannot be judged. */
static bool read_version(const sp_node *document)
{
    const sp_node node = sp_member(document, "version");
    int64_t version;
    if (!sp_json_whole(node.value, &version) || version <= SP_PLAN_VERSION) {
        sp_read_whole(&node, SP_PLAN_VERSION, SP_PLAN_VERSION, &version);
        return true;
    }
    sp_fault_at(&node, "is %" PRId64 ", but shardplan %s reads only version %d; upgrade shardplan",
                version, shardplan_version(), SP_PLAN_VERSION);
    return false;
}

void sp_read_plan(const sp_node *document, shardplan_plan *plan)
{
    plan->names = json_object();
    if (!sp_allocated(document->faults, plan->names) || !read_version(document))
        return;
    sp_read_object(document, sp_plan_keys);
    const sp_node topology = sp_member(document, "topology");
    const sp_node optimizer = sp_member(document, "optimizer");
    const sp_node tables = sp_member(document, "tables"), dense = sp_member(document, "dense");
    sp_read_scalars(document, sp_plan_keys, SP_READ_EARLY, SP_ALL, plan);
    read_topology(&topology, plan);
    if (!sp_read_scalars(document, sp_plan_keys, SP_READ_LATE, SP_ALL, plan))
        plan->batch_size = 1; /* so that no fault of memory follows from these */
    sp_read_optimizer(&optimizer, &plan->optimizer);
    const bool has_no_tables =
        !tables.value || (json_is_array(tables.value) && json_array_size(tables.value) == 0);
    if (!has_no_tables || !dense.value)
        sp_read_tables(&tables, plan);
    if (dense.value)
        sp_read_dense(&dense, plan);
}
