/* Writes a plan's document in one form, whatever way it was typed: keys in a fixed order, choices
 * by their own names, no nulls, and a table or layer on a line or a few. */
#include "planner/json/write.h"

#include "base/alloc.h"
#include "base/atomic_file.h"
#include "base/unicode.h"
#include "planner/cost/hardware.h"
#include "planner/json/edit.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { LINE_WIDTH = 100, LISTS_PER_LINE = 3, LISTS_INDENT = 7 };

static const json_t *member(const json_t *object, const sp_key *key)
{
    const json_t *value = json_object_get(object, key->name);
    return json_is_null(value) ? NULL : value;
}

static void put_key(sp_text *out, const sp_key *key)
{
    sp_text_printf(out, "\"%s\": ", key->name);
}

static void put_plain(sp_text *out, const json_t *value, const sp_key *key)
{
    if (key->choices && !json_is_array(value)) {
        const int choice = sp_find_choice(key->choices, value);
        sp_text_printf(out, "\"%s\"", sp_choice_of(key->choices, choice).name);
    } else if (json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++) {
            const json_t *entry = json_array_get(value, i);
            sp_put(out, i == 0 ? "[" : ",");
            if (json_is_array(entry) && i % LISTS_PER_LINE == 0)
                sp_text_printf(out, "\n%*s", LISTS_INDENT, "");
            else if (i > 0)
                sp_put(out, " ");
            put_plain(out, entry, key);
        }
        sp_put(out, "]");
    } else {
        sp_put_scalar(out, value, SIZE_MAX);
    }
}

/* A member on one line: a plain value, or an object of plain values. */
static void put_member(sp_text *out, const json_t *value, const sp_key *key)
{
    put_key(out, key);
    if (!key->keys) {
        put_plain(out, value, key);
        return;
    }
    if (sp_is_none(value)) {
        sp_put(out, "\"none\"");
        return;
    }
    const char *separator = "{";
    for (const sp_key *inner = key->keys; inner->name; inner++) {
        /* A directive that was typed as a string is its own first member, the type. */
        const bool is_bare_type = json_is_string(value) && inner == key->keys;
        const json_t *plain = is_bare_type ? value : member(value, inner);
        if (!plain)
            continue;
        sp_put(out, separator);
        put_key(out, inner);
        put_plain(out, plain, inner);
        separator = ", ";
    }
    sp_put(out, "}");
}

/* An entry of a list, without its closing brace. Its members fill lines as words do. */
static void put_entry(sp_text *out, const json_t *entry, const sp_key *keys, int indent)
{
    sp_text word = {0};
    size_t column = 0;
    for (const sp_key *key = keys; key->name; key++) {
        if (!member(entry, key) || key->keys == sp_shard_keys)
            continue;
        word.length = 0;
        put_member(&word, member(entry, key), key);
        if (word.failed)
            break;
        if (column > 0 && column + word.length + strlen(", },") <= LINE_WIDTH) {
            sp_put(out, ", ");
            column += strlen(", ");
        } else {
            sp_text_printf(out, column ? ",\n%*s " : "\n%*s{", indent, "");
            column = (size_t)indent + 1;
        }
        sp_text_append(out, word.data, word.length);
        column += word.length;
    }
    out->failed |= word.failed;
    free(word.data);
}

static void put_shards(sp_text *out, const sp_grid *grid, int indent)
{
    sp_text_printf(out, ",\n%*s \"shards\": [", indent, "");
    for (int64_t i = 0; i < sp_grid_shard_count(grid); i++) {
        const sp_shard shard = sp_grid_shard(grid, i);
        sp_text_printf(out,
                       "%s\n%*s   {\"rank\": %d, \"offsets\": [%" PRId64 ", %" PRId64
                       "], \"sizes\": [%" PRId64 ", %" PRId64 "]}",
                       i ? "," : "", indent, "", shard.rank, shard.rows.offset,
                       shard.columns.offset, shard.rows.size, shard.columns.size);
    }
    sp_put(out, "]");
}

/* `tables`, if given, supplies the shards: of all entries, or of those that list them. */
static void put_list(sp_text *out, const json_t *list, const sp_key *key, const sp_table *tables,
                     bool with_shards, int indent)
{
    put_key(out, key);
    sp_put(out, "[");
    for (size_t i = 0; i < json_array_size(list); i++) {
        put_entry(out, json_array_get(list, i), key->keys, indent + 2);
        if (tables &&
            (with_shards || json_is_array(json_object_get(json_array_get(list, i), "shards"))))
            put_shards(out, &tables[i].grid, indent + 2);
        sp_put(out, i + 1 < json_array_size(list) ? "}," : "}");
    }
    sp_text_printf(out, "\n%*s]", indent, "");
}

/* The plan, or its dense part, with a member to a line. */
static void put_block(sp_text *out, const json_t *object, const sp_key *keys,
                      const sp_table *tables, bool with_shards, int indent)
{
    const char *separator = "{";
    for (const sp_key *key = keys; key->name; key++) {
        const json_t *value = member(object, key);
        if (!value)
            continue;
        sp_text_printf(out, "%s\n%*s", separator, indent + 2, "");
        separator = ",";
        if (key->keys == sp_dense_keys) {
            put_key(out, key);
            put_block(out, value, key->keys, NULL, false, indent + 2);
        } else if (key->keys && json_is_array(value)) {
            put_list(out, value, key, tables, with_shards, indent + 2);
        } else {
            put_member(out, value, key);
        }
    }
    sp_text_printf(out, "\n%*s}", indent, "");
}

shardplan_status sp_document_to_text(const shardplan_plan *plan, json_t *document, bool with_shards,
                                     char **text, shardplan_error **error)
{
    sp_text out = {.failed = !document};
    put_block(&out, document, sp_plan_keys, plan->tables, with_shards, 0);
    sp_put(&out, "\n");
    json_decref(document);
    return sp_hand_over(&out, "the plan's text", text, error);
}

shardplan_status shardplan_plan_to_json(const shardplan_plan *plan, bool with_shards, char **text,
                                        shardplan_error **error)
{
    return sp_document_to_text(plan, json_incref(plan->document), with_shards, text, error);
}

/* False sets errno. */
static bool find_folder(const char *path, size_t length, char absolute[PATH_MAX])
{
    char folder[PATH_MAX];
    errno = ENAMETOOLONG;
    return snprintf(folder, sizeof folder, "%.*s.", (int)length, length ? path : "") < PATH_MAX &&
           realpath(folder, absolute);
}

/* Makes the document name the same hardware profile from a file at `path`. */
static shardplan_status document_at(const shardplan_plan *plan, const char *path, json_t **document,
                                    shardplan_error **error)
{
    char from[PATH_MAX], to[PATH_MAX];
    if (!sp_names_a_profile_file(plan) || plan->hardware[0] == '/')
        return SHARDPLAN_OK;
    if (!find_folder(plan->source, plan->folder_length, from))
        return sp_fail(
            error, SHARDPLAN_IO_ERROR,
            "cannot write %s: the folder of topology.hardware \"%s\" cannot be found: %s", path,
            plan->hardware, strerror(errno));
    if (find_folder(path, sp_folder_length(path), to) && strcmp(from, to) == 0)
        return SHARDPLAN_OK;
    if (!sp_is_text(from, strlen(from), false))
        return sp_fail(error, SHARDPLAN_INVALID,
                       "cannot write %s: topology.hardware would have to name the folder %s; "
                       "allowed: UTF-8 without control characters; save the plan in that folder",
                       path, from);
    sp_text profile = {0};
    sp_text_printf(&profile, "%s%s%s", from, from[1] ? "/" : "", plan->hardware);
    json_t *topology = sp_edit_member(sp_edit_root(document), "topology", json_object);
    const bool done = !profile.failed && sp_set(topology, "hardware", json_string(profile.data));
    free(profile.data);
    return done ? SHARDPLAN_OK : sp_out_of_memory(error, "the plan's text");
}

shardplan_status sp_save_document(const shardplan_plan *plan, json_t *document, bool with_shards,
                                  const char *path, shardplan_error **error)
{
    char *text = NULL;
    shardplan_status status = document_at(plan, path, &document, error);
    if (status == SHARDPLAN_OK)
        status = sp_document_to_text(plan, document, with_shards, &text, error);
    else
        json_decref(document);
    if (status == SHARDPLAN_OK)
        status = sp_write_whole_file(path, text, strlen(text), error);
    free(text);
    return status;
}

shardplan_status shardplan_plan_save(const shardplan_plan *plan, bool with_shards, const char *path,
                                     shardplan_error **error)
{
    return sp_save_document(plan, json_incref(plan->document), with_shards, path, error);
}
