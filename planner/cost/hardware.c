#include "planner/cost/hardware.h"

#include "base/alloc.h"
#include "base/json/parse.h"
#include "base/json/write.h"
#include "planner/plan/keys.h"

#include <string.h>

#define GB_PER_S                                                                                   \
    0.0 /* marks a rate in 10^9 a second, where other keys have their unit in seconds */
#define NS 1e-9
#define US 1e-6
#define LEAST_VALUE 1e-6
#define MOST_VALUE 1e15
/* 80 GiB, less an estimate of the driver's and the context's. */
#define CARD_BYTES (79 * 0x1p30)

enum { CPU, A100, H100, BUILT_IN_COUNT };

static const struct {
    const char *name, *origin;
    double cache_bytes, line_bytes, memory_bytes;
} built_in[BUILT_IN_COUNT] = {
    {"cpu", "typical of one server core per rank", 16 << 20, 64, 0},
    {"a100", "from data sheets and estimates, not measured", 40 << 20, 32, CARD_BYTES},
    {"h100", "from data sheets and estimates, not measured", 50 << 20, 32, CARD_BYTES},
};

/* The GPUs are the SXM 80 GB models, each with its own 200 or 400 Gb/s network port. Their copy,
 * gather, link and fp32 rates are the data sheets'; an update moves each byte twice. */
static const struct {
    const char *key;
    double unit;
    double values[BUILT_IN_COUNT];
} units[SP_UNIT_COUNT] = {
    [SP_COPIED_BYTE] = {"copy_gb_per_s", GB_PER_S, {25, 2039, 3350}},
    [SP_GATHERED_BYTE] = {"gather_gb_per_s", GB_PER_S, {20, 2039, 3350}},
    [SP_CACHED_BYTE] = {"cache_gb_per_s", GB_PER_S, {80, 6000, 9000}},
    [SP_UPDATED_BYTE] = {"update_gb_per_s", GB_PER_S, {12, 1020, 1675}},
    [SP_HOST_BYTE] = {"host_gb_per_s", GB_PER_S, {8, 300, 450}},
    [SP_NETWORK_BYTE] = {"network_gb_per_s", GB_PER_S, {1.25, 25, 50}},
    [SP_GEMM_FLOP] = {"gemm_gflop_per_s", GB_PER_S, {80, 19500, 67000}},
    [SP_CHECKED_ID] = {"check_id_ns", NS, {0.5, 0.008, 0.005}},
    [SP_BUCKETIZED_ID] = {"bucketize_id_ns", NS, {3, 0.03, 0.02}},
    [SP_POOLED_ID] = {"pool_id_ns", NS, {1, 0.008, 0.005}},
    [SP_SORTED_ID] = {"sort_id_ns", NS, {6, 0.06, 0.04}},
    [SP_GATHERED_ROW] = {"gather_row_ns", NS, {2, 0.016, 0.01}},
    [SP_UPDATED_ROW] = {"update_row_ns", NS, {3, 0.032, 0.02}},
    [SP_PAGE_WALK] = {"page_walk_ns", NS, {5, 0.008, 0.005}},
    [SP_BAG] = {"bag_ns", NS, {1, 0.008, 0.005}},
    [SP_LIST] = {"list_ns", NS, {50, 10, 10}},
    [SP_LAUNCH] = {"launch_us", US, {2, 10, 10}},
    [SP_HOST_LATENCY] = {"host_latency_us", US, {1, 3, 3}},
    [SP_NETWORK_LATENCY] = {"network_latency_us", US, {20, 5, 5}},
};

static double to_seconds(int unit, double value)
{
    return units[unit].unit == GB_PER_S ? NS / value : value * units[unit].unit;
}

static double from_seconds(int unit, double seconds)
{
    return units[unit].unit == GB_PER_S ? NS / seconds : seconds / units[unit].unit;
}

static sp_hardware built_in_hardware(int index)
{
    sp_hardware hardware = {.name = built_in[index].name,
                            .base = built_in[index].name,
                            .device = index == CPU ? SHARDPLAN_CPU : SHARDPLAN_CUDA,
                            .origin = built_in[index].origin,
                            .memory_bytes = built_in[index].memory_bytes,
                            .cache_bytes = built_in[index].cache_bytes,
                            .line_bytes = built_in[index].line_bytes,
                            .warm_factor = 0.25};
    for (int unit = 0; unit < SP_UNIT_COUNT; unit++)
        hardware.seconds[unit] = to_seconds(unit, units[unit].values[index]);
    return hardware;
}

static int find_built_in(const char *name)
{
    for (int index = 0; name && index < BUILT_IN_COUNT; index++) {
        if (strcmp(name, built_in[index].name) == 0)
            return index;
    }
    return -1;
}

sp_hardware sp_default_hardware(shardplan_device device)
{
    return built_in_hardware(device == SHARDPLAN_CUDA ? H100 : CPU);
}

static shardplan_status refuse_key(const char *path, const char *key, shardplan_error **error)
{
    sp_text known = {0};
    for (int unit = 0; unit < SP_UNIT_COUNT; unit++)
        sp_text_printf(&known, ", %s", units[unit].key);
    sp_add_fault(
        error, SHARDPLAN_INVALID,
        "%s: unknown key \"%s\"; allowed: $schema, version, description, base, memory_bytes, "
        "cache_bytes, line_bytes, warm_factor%s",
        path, key, known.failed ? ", ..." : known.data);
    free(known.data);
    return SHARDPLAN_INVALID;
}

/* The figures that are no times. */
static double *find_plain_figure(sp_hardware *hardware, const char *key)
{
    if (strcmp(key, "memory_bytes") == 0)
        return &hardware->memory_bytes;
    if (strcmp(key, "cache_bytes") == 0)
        return &hardware->cache_bytes;
    if (strcmp(key, "line_bytes") == 0)
        return &hardware->line_bytes;
    return strcmp(key, "warm_factor") == 0 ? &hardware->warm_factor : NULL;
}

static shardplan_status read_figure(const char *path, const char *key, const json_t *value,
                                    sp_hardware *hardware, shardplan_error **error)
{
    int unit = 0;
    while (unit < SP_UNIT_COUNT && strcmp(key, units[unit].key) != 0)
        unit++;
    double *plain = find_plain_figure(hardware, key);
    if (unit == SP_UNIT_COUNT && !plain)
        return refuse_key(path, key, error);
    if (json_is_null(value))
        return SHARDPLAN_OK;
    int64_t bytes = 0;
    if (plain == &hardware->memory_bytes && json_is_string(value) &&
        shardplan_parse_bytes(json_string_value(value), &bytes, NULL) != SHARDPLAN_OK)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: %s is no byte count; allowed: a number, or text such as \"24GiB\"",
                       path, key);
    const double number = bytes ? (double)bytes : json_number_value(value);
    const double most = plain == &hardware->warm_factor ? 1 : MOST_VALUE;
    if (!bytes && !json_is_number(value))
        return sp_fail(error, SHARDPLAN_INVALID, "%s: %s is not a number", path, key);
    if (number < LEAST_VALUE || number > most)
        return sp_fail(error, SHARDPLAN_INVALID, "%s: %s is %g; allowed: %g to %g", path, key,
                       number, LEAST_VALUE, most);
    if (plain)
        *plain = number;
    else
        hardware->seconds[unit] = to_seconds(unit, number);
    return SHARDPLAN_OK;
}

static shardplan_status read_profile(const char *path, json_t *root, sp_hardware *hardware,
                                     shardplan_error **error)
{
    const double version = json_number_value(json_object_get(root, "version"));
    if (version > 1)
        return sp_fail(
            error, SHARDPLAN_INVALID,
            "%s: version is %g, but shardplan %s reads only version 1; upgrade shardplan", path,
            version, shardplan_version());
    if (version != 1)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "%s: a hardware profile is an object with \"version\": 1", path);
    shardplan_status status = SHARDPLAN_OK;
    const json_t *base = json_object_get(root, "base");
    if (find_built_in(json_string_value(base)) >= 0)
        *hardware = built_in_hardware(find_built_in(json_string_value(base)));
    else if (base && !json_is_null(base))
        status = sp_fail(error, SHARDPLAN_INVALID,
                         "%s: base is not a built-in profile; allowed: cpu, a100, h100", path);
    const char *key;
    const json_t *value;
    json_object_foreach(root, key, value)
    {
        const bool is_figure = strcmp(key, "version") != 0 && strcmp(key, "base") != 0 &&
                               strcmp(key, "description") != 0 && strcmp(key, "$schema") != 0;
        if (is_figure && read_figure(path, key, value, hardware, error) != SHARDPLAN_OK)
            status = SHARDPLAN_INVALID;
    }
    return status;
}

static shardplan_status read_file(const char *path, sp_hardware *hardware, shardplan_error **error)
{
    json_t *root;
    shardplan_error *fault = NULL;
    shardplan_status status = sp_parse_object_file(path, sp_passed_limit, &root, &fault);
    if (status == SHARDPLAN_OK) {
        status = read_profile(path, root, hardware, error);
        json_decref(root);
    } else {
        sp_add_fault(error, status, "topology.hardware: %s", shardplan_error_message(fault));
    }
    shardplan_error_destroy(fault);
    return status;
}

bool sp_names_a_profile_file(const shardplan_plan *plan)
{
    return plan->hardware && strpbrk(plan->hardware, "./");
}

shardplan_status sp_check_hardware_name(const shardplan_plan *plan, shardplan_error **error)
{
    if (!plan->hardware || find_built_in(plan->hardware) >= 0 || sp_names_a_profile_file(plan))
        return SHARDPLAN_OK;
    return sp_fail(error, SHARDPLAN_INVALID,
                   "%s: topology.hardware is \"%s\"; allowed: cpu, a100, h100, or a profile file "
                   "such as \"machine.json\"",
                   plan->source ? plan->source : "plan", plan->hardware);
}

shardplan_status sp_load_hardware(const shardplan_plan *plan, sp_hardware *out,
                                  shardplan_error **error)
{
    const int index = find_built_in(plan->hardware);
    *out = index >= 0 ? built_in_hardware(index) : sp_default_hardware(plan->device);
    if (!sp_names_a_profile_file(plan))
        return sp_check_hardware_name(plan, error);
    sp_text path = {0};
    if (plan->hardware[0] != '/' && plan->folder_length > 0)
        sp_text_append(&path, plan->source, plan->folder_length);
    sp_put(&path, plan->hardware);
    const shardplan_status status = path.failed ? sp_out_of_memory(error, "the hardware profile")
                                                : read_file(path.data, out, error);
    free(path.data);
    out->name = plan->hardware;
    out->origin = "a profile file";
    return status;
}

void sp_write_hardware(sp_text *text, const sp_hardware *hardware, const char *description)
{
    json_t *root =
        json_pack("{si ss ss}", "version", 1, "description", description, "base", hardware->base);
    bool ok = true;
    for (int unit = 0; ok && unit < SP_UNIT_COUNT; unit++) {
        const double value = from_seconds(unit, hardware->seconds[unit]);
        ok = sp_set(root, units[unit].key, json_real(SP_MAX(value, LEAST_VALUE)));
    }
    ok = ok && sp_set(root, "warm_factor", json_real(hardware->warm_factor)) &&
         sp_set(root, "cache_bytes", json_integer((json_int_t)hardware->cache_bytes)) &&
         sp_set(root, "line_bytes", json_integer((json_int_t)hardware->line_bytes));
    sp_put_json(text, sp_keep_if(ok, root), JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    sp_put(text, "\n");
}
