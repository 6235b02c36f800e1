#include "planner/validate/node.h"

#include "base/alloc.h"
#include "base/json/write.h"
#include "base/unicode.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* One for each table of the largest plan. The rest are only counted, to bound the memory. */
enum { MAX_LISTED_FAULTS = SP_MAX_TABLES };
enum { SHOWN_ENTRIES = 8, COMPARED_BYTES = 32 };

sp_node sp_member(const sp_node *object, const char *key)
{
    json_t *value = json_object_get(object->value, key);
    return (sp_node){.value = json_is_null(value) ? NULL : value,
                     .parent = object,
                     .key = key,
                     .faults = object->faults};
}

sp_node sp_element(const sp_node *list, size_t index)
{
    return (sp_node){.value = json_array_get(list->value, index),
                     .parent = list,
                     .index = index,
                     .faults = list->faults};
}

/* The named table or layer that a node lies in. */
static void put_owner(sp_text *out, const sp_node *node)
{
    for (; node->parent; node = node->parent) {
        const char *list = node->key ? NULL : node->parent->key;
        const json_t *name = json_object_get(node->value, "name");
        if (!list || !json_is_string(name))
            continue;
        if (strcmp(list, "tables") == 0 || strcmp(list, "layers") == 0) {
            sp_put(out, list[0] == 't' ? "table " : "layer ");
            sp_put_scalar(out, name, SP_SHOWN_BYTES);
            sp_put(out, ": ");
        }
    }
}

static void put_path(sp_text *out, const sp_node *node)
{
    if (node->parent->parent)
        put_path(out, node->parent);
    if (!node->key) {
        sp_text_printf(out, "[%zu]", node->index);
        return;
    }
    if (node->parent->parent)
        sp_put(out, ".");
    const size_t length = strlen(node->key);
    bool is_plain = length > 0 && length <= SP_SHOWN_BYTES;
    for (size_t i = 0; is_plain && i < length; i++)
        is_plain = node->key[i] > ' ' && node->key[i] <= '~';
    if (is_plain)
        sp_put(out, node->key);
    else
        sp_put_quoted(out, node->key, length, SP_SHOWN_BYTES);
}

static void put_value(sp_text *out, const json_t *value)
{
    const size_t count = json_array_size(value);
    bool is_short = count <= SHOWN_ENTRIES;
    for (size_t i = 0; is_short && i < count; i++)
        is_short =
            !json_is_array(json_array_get(value, i)) && !json_is_object(json_array_get(value, i));
    if (!value) {
        sp_put(out, "missing");
    } else if (json_is_object(value)) {
        sp_put(out, "an object");
    } else if (!json_is_array(value)) {
        sp_put_scalar(out, value, SP_SHOWN_BYTES);
    } else if (count == 0) {
        sp_put(out, "an empty list");
    } else {
        sp_text_printf(out, "a list of %zu", count);
        for (size_t i = 0; is_short && i < count; i++) {
            sp_put(out, i == 0 ? ", [" : ", ");
            sp_put_scalar(out, json_array_get(value, i), SP_SHOWN_BYTES);
        }
        sp_put(out, is_short ? "]" : "");
    }
}

SP_PRINTF(3, 0)
static void add_fault(const sp_node *node, bool with_value, const char *format, va_list arguments)
{
    sp_faults *faults = node->faults;
    if (++faults->count > MAX_LISTED_FAULTS || faults->out_of_memory)
        return;
    sp_text line = {0};
    if (faults->source)
        sp_text_printf(&line, "%s: ", faults->source);
    put_owner(&line, node);
    put_path(&line, node);
    sp_put(&line, " ");
    if (with_value) {
        sp_put(&line, "is ");
        put_value(&line, node->value);
        sp_put(&line, "; allowed: ");
    }
    sp_text_vprintf(&line, format, arguments);
    if (sp_allocated(faults, !line.failed))
        sp_add_fault(faults->error, SHARDPLAN_INVALID, "%s", line.data);
    free(line.data);
}

void sp_fault_at(const sp_node *node, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_fault(node, false, format, arguments);
    va_end(arguments);
}

void sp_refuse(const sp_node *node, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_fault(node, true, format, arguments);
    va_end(arguments);
}

bool sp_allocated(sp_faults *faults, bool ok)
{
    if (!ok && !faults->out_of_memory) {
        faults->out_of_memory = true;
        faults->count++;
        (void)sp_out_of_memory(faults->error, "the plan");
    }
    return ok;
}

shardplan_status sp_finish_faults(sp_faults *faults)
{
    if (faults->out_of_memory)
        return SHARDPLAN_OUT_OF_MEMORY;
    if (faults->count > MAX_LISTED_FAULTS)
        sp_add_fault(faults->error, SHARDPLAN_INVALID, "and %zu more faults",
                     faults->count - MAX_LISTED_FAULTS);
    return faults->count > 0 ? SHARDPLAN_INVALID : SHARDPLAN_OK;
}

/* Levenshtein's distance between the starts of two keys, blind to letter case. */
static size_t edit_distance(const char *typed, const char *known)
{
    const size_t length = strnlen(known, COMPARED_BYTES);
    size_t row[COMPARED_BYTES + 1];
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; i < COMPARED_BYTES && typed[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            const size_t replaced = diagonal + ((typed[i] | 0x20) != (known[j - 1] | 0x20));
            diagonal = row[j];
            row[j] = SP_MIN(replaced, SP_MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static bool abbreviates(const char *brief, const char *full)
{
    for (size_t i = 0; *brief && i < COMPARED_BYTES && full[i]; i++)
        brief += (*brief | 0x20) == (full[i] | 0x20);
    return *brief == '\0';
}

static bool is_known(const char *name, const sp_key *keys)
{
    while (keys->name && strcmp(keys->name, name) != 0)
        keys++;
    return keys->name != NULL;
}

/* Our key, if the object has it, for what TorchRec, FBGEMM or PyTorch call otherwise. */
static const char *translate(const char *typed, const sp_key *keys)
{
    static const struct {
        const char *theirs, *ours;
    } names[] = {
        {"local_world_size", "local_size"},
        {"compute_device", "device"},
        {"hbm_cap", "memory_per_rank"},
        {"ddr_cap", "memory_per_rank"},
        {"hbm_mem_bw", "hardware"},
        {"ddr_mem_bw", "hardware"},
        {"intra_host_bw", "hardware"},
        {"inter_host_bw", "hardware"},
        {"data_type", "dtype"},
        {"weights_precision", "dtype"},
        {"mode", "pooling"},
        {"pooling_mode", "pooling"},
        {"is_weighted", "weighted"},
        {"weight_init_min", "init"},
        {"weight_init_max", "init"},
        {"init_fn", "init"},
        {"sharding_type", "type"},
        {"sharding_type", "sharding"},
        {"sharding_types", "allow"},
        {"sharding_types", "sharding"},
        {"fused_params", "optimizer"},
        {"optimizer", "type"},
    };
    for (size_t i = 0; i < SP_COUNT(names); i++) {
        if (strcmp(typed, names[i].theirs) == 0 && is_known(names[i].ours, keys))
            return names[i].ours;
    }
    return NULL;
}

/* Keys within a slip or two, and such as "learning_rate" for "lr", come before all others. */
static const char *nearest_key(const char *typed, const sp_key *keys)
{
    const char *nearest = translate(typed, keys);
    if (nearest)
        return nearest;
    size_t least = SIZE_MAX;
    for (const sp_key *key = keys; key->name; key++) {
        const size_t distance = edit_distance(typed, key->name);
        const bool is_akin =
            distance <= 2 || abbreviates(typed, key->name) || abbreviates(key->name, typed);
        const size_t score = distance + (is_akin ? 0 : COMPARED_BYTES);
        if (score < least) {
            least = score;
            nearest = key->name;
        }
    }
    return nearest;
}

/* Refuses a key that is in none of these `groups`; `type_name` is NULL for all types. */
static void refuse_key(const sp_node *node, const sp_key *keys, unsigned groups,
                       const char *type_name)
{
    if (node->faults->count >= MAX_LISTED_FAULTS) {
        node->faults->count++;
        return;
    }
    sp_text words = {0};
    if (type_name)
        sp_text_printf(&words, "is not a key of %s", type_name);
    else
        sp_text_printf(&words, "is an unknown key; the nearest known one is \"%s\"",
                       nearest_key(node->key, keys));
    for (const sp_key *key = keys; key->name; key++) {
        if (sp_takes(key, groups))
            sp_text_printf(&words, "%s%s", key == keys ? "; allowed: " : ", ", key->name);
    }
    if (sp_allocated(node->faults, !words.failed))
        sp_fault_at(node, "%s", words.data);
    free(words.data);
}

static bool is_text(const json_t *value, bool with_controls)
{
    return json_is_string(value) &&
           sp_is_text(json_string_value(value), json_string_length(value), with_controls);
}

static bool read_text(const sp_node *node, const char **out)
{
    const bool ok = is_text(node->value, true);
    if (ok)
        *out = json_string_value(node->value);
    else
        sp_refuse(node, "UTF-8 text, in quotes");
    return ok;
}

bool sp_read_object(const sp_node *node, const sp_key *keys)
{
    if (!json_is_object(node->value)) {
        sp_refuse(node, "an object, with keys such as \"%s\"", keys->name);
        return false;
    }
    const char *name, *text;
    json_t *value;
    json_object_foreach(node->value, name, value)
    {
        if (is_known(name, keys))
            continue;
        const sp_node unknown = sp_member(node, name);
        refuse_key(&unknown, keys, SP_ALL, NULL);
    }
    const sp_node description = sp_member(node, "description");
    if (description.value)
        read_text(&description, &text);
    return true;
}

bool sp_read_type(const sp_node *object, const sp_key *keys, unsigned allowed, int *out)
{
    const sp_key *type = keys;
    while (!type->choices)
        type++;
    /* A directive may be its type alone. */
    const sp_node choice = json_is_string(object->value) ? *object : sp_member(object, type->name);
    if (!sp_read_choice(&choice, type->choices, allowed, out))
        return false;
    const sp_choice found = sp_choice_of(type->choices, *out);
    for (const sp_key *key = keys; key->name; key++) {
        const sp_node member = sp_member(object, key->name);
        if (member.value && !sp_takes(key, found.keys))
            refuse_key(&member, keys, found.keys, found.name);
    }
    return true;
}

size_t sp_read_list(const sp_node *node, const char *entries)
{
    const size_t count = json_array_size(node->value);
    if (count == 0)
        sp_refuse(node, "a list of one or more %s", entries);
    return count;
}

bool sp_read_choice(const sp_node *node, const sp_choices *choices, unsigned allowed, int *out)
{
    const int found = sp_find_choice(choices, node->value);
    if (found >= 0 && (allowed & SP_BIT(found))) {
        *out = found;
        return true;
    }
    sp_text names = {0};
    for (int value = 0; value < SP_MAX_CHOICES; value++) {
        const char *name = sp_choice_of(choices, value).name;
        if (name && (allowed & SP_BIT(value)))
            sp_text_printf(&names, "%s%s", names.length ? ", " : "", name);
    }
    if (sp_allocated(node->faults, !names.failed))
        sp_refuse(node, "%s", names.data);
    free(names.data);
    return false;
}

static const char *quotes_hint(const sp_node *node)
{
    return json_is_string(node->value) ? ", without quotes" : "";
}

bool sp_read_whole(const sp_node *node, int64_t min, int64_t max, int64_t *out)
{
    int64_t value;
    if (sp_json_whole(node->value, &value) && value >= min && value <= max) {
        *out = value;
        return true;
    }
    if (min == max)
        sp_refuse(node, "only %" PRId64 "%s", min, quotes_hint(node));
    else
        sp_refuse(node, "a whole number from %" PRId64 " to %" PRId64 "%s", min, max,
                  quotes_hint(node));
    return false;
}

bool sp_read_real(const sp_node *node, const sp_interval *allowed, double *out)
{
    static const sp_choices infinity = {.names = {"inf"}};
    if (allowed->or_infinite && sp_find_choice(&infinity, node->value) == 0) {
        *out = INFINITY;
        return true;
    }
    const double value = json_number_value(node->value);
    if (json_is_number(node->value) && value >= allowed->min && value <= allowed->max) {
        *out = value;
        return true;
    }
    const bool past_fp32 =
        value > FLT_MAX || value < -FLT_MAX || (value > 0 && value < allowed->min);
    sp_refuse(node, "%s%s", allowed->words, past_fp32 ? ", that fp32 can hold" : quotes_hint(node));
    return false;
}

bool sp_read_name(const sp_node *node, const char **out)
{
    const bool ok = is_text(node->value, false) && json_string_length(node->value) > 0;
    if (ok)
        *out = json_string_value(node->value);
    else
        sp_refuse(node, "UTF-8 text, not empty and without control characters");
    return ok;
}

/* A switch, a whole number or a choice. */
static bool read_integer(const sp_node *node, const sp_key *key, int64_t *out)
{
    if (key->type == SP_KEY_SWITCH) {
        if (json_is_boolean(node->value))
            *out = json_is_true(node->value);
        else
            sp_refuse(node, "true or false");
        return json_is_boolean(node->value);
    }
    if (key->type == SP_KEY_CHOICE) {
        int choice = (int)*out;
        const bool ok = sp_read_choice(node, key->choices, SP_ALL, &choice);
        *out = choice;
        return ok;
    }
    return sp_read_whole(node, key->min, key->max, out);
}

static bool read_scalar(const sp_node *node, const sp_key *key, void *object)
{
    const bool is_default = !node->value && !key->required;
    if (key->type == SP_KEY_REAL) {
        double *real = &SP_FIELD_AT(double, object, key->place);
        *real = key->fallback;
        return is_default || sp_read_real(node, key->interval, real);
    }
    if (key->type == SP_KEY_NAME || key->type == SP_KEY_TEXT) {
        const char *unkept,
            **text = key->place.size ? &SP_FIELD_AT(const char *, object, key->place) : &unkept;
        return is_default || (key->type == SP_KEY_NAME ? sp_read_name : read_text)(node, text);
    }
    int64_t whole = (int64_t)key->fallback;
    const bool ok = is_default || read_integer(node, key, &whole);
    sp_set_whole(object, key->place, whole);
    return ok;
}

bool sp_read_scalars(const sp_node *object, const sp_key *keys, sp_reading time, unsigned groups,
                     void *out)
{
    bool ok = true;
    for (const sp_key *key = keys; key->name; key++) {
        if (key->type == SP_KEY_OTHER || key->reading != time || !sp_takes(key, groups))
            continue;
        const sp_node node = sp_member(object, key->name);
        ok &= read_scalar(&node, key, out);
    }
    return ok;
}
