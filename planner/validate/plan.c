#include "planner/validate/validate.h"

#include "base/alloc.h"
#include "planner/json/edit.h"

#include <inttypes.h>
#include <string.h>

enum { DEFAULT_BATCH_SIZE = 512 };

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
    const sp_node device = sp_member(topology, "device");
    const sp_node memory = sp_member(topology, "memory_per_rank");
    const sp_node hardware = sp_member(topology, "hardware");
    int choice;
    if (device.value && sp_read_choice(&device, &sp_devices, SP_ALL, &choice))
        plan->device = (shardplan_device)choice;
    if (memory.value)
        read_memory_limits(&memory, plan);
    if (hardware.value)
        sp_read_name(&hardware, &plan->hardware);
}

static double read_setting(const sp_node *optimizer, const char *key, const sp_interval *allowed,
                           double value)
{
    const sp_node node = sp_member(optimizer, key);
    if (node.value)
        sp_read_real(&node, allowed, &value);
    return value;
}

void sp_read_optimizer(const sp_node *node, shardplan_optimizer *out)
{
    static const sp_interval decay = {0, 1 - 0x1p-53, "a number, 0 or more and below 1"};
    int type = SHARDPLAN_NO_OPTIMIZER;
    *out = (shardplan_optimizer){.size = sizeof *out};
    if (!node->value || !sp_read_object(node, sp_optimizer_keys))
        return;
    sp_read_type(node, sp_optimizer_keys, SP_ALL, &type);
    out->type = (shardplan_optimizer_type)type;
    out->has_learning_rate = true;
    out->learning_rate = read_setting(node, "learning_rate", &sp_not_negative, 0.01);
    if (type != SHARDPLAN_SGD) {
        out->has_eps = true;
        out->eps = read_setting(node, "eps", &sp_not_negative, 1e-8);
    }
    if (type == SHARDPLAN_ADAM) {
        out->has_beta1 = out->has_beta2 = true;
        out->beta1 = read_setting(node, "beta1", &decay, 0.9);
        out->beta2 = read_setting(node, "beta2", &decay, 0.999);
    }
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
    const sp_node schema = sp_member(document, "$schema");
    const sp_node topology = sp_member(document, "topology");
    const sp_node batch_size = sp_member(document, "batch_size");
    const sp_node optimizer = sp_member(document, "optimizer");
    const sp_node tables = sp_member(document, "tables"), dense = sp_member(document, "dense");
    const char *text;
    if (schema.value)
        sp_read_text(&schema, &text);
    read_topology(&topology, plan);
    plan->batch_size = DEFAULT_BATCH_SIZE;
    if (batch_size.value && !sp_read_whole(&batch_size, 1, INT64_MAX, &plan->batch_size))
        plan->batch_size = 1; /* so that no fault of memory follows from this one */
    sp_read_optimizer(&optimizer, &plan->optimizer);
    const bool has_no_tables =
        !tables.value || (json_is_array(tables.value) && json_array_size(tables.value) == 0);
    if (!has_no_tables || !dense.value)
        sp_read_tables(&tables, plan);
    if (dense.value)
        sp_read_dense(&dense, plan);
}
