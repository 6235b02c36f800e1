#include "planner/report/format.h"

#include "base/unicode.h"

#include <string.h>

enum { LISTED_RUNS = 4, WIDEST_NAME = 40 };

static void put_runs(sp_text *out, const int *places, size_t count)
{
    for (size_t first = 0, runs = 0; first < count; runs++) {
        if (runs == LISTED_RUNS) {
            sp_text_printf(out, " and %zu more", count - first);
            return;
        }
        size_t last = first;
        while (last + 1 < count && places[last + 1] == places[last] + 1)
            last++;
        sp_text_printf(out, "%s%d", runs ? ", " : "", places[first]);
        if (last > first)
            sp_text_printf(out, "-%d", places[last]);
        first = last + 1;
    }
}

void sp_put_placement(sp_text *out, const shardplan_plan *plan, const sp_table *table)
{
    const sp_directive *directive = &table->directive;
    const bool names_hosts = sp_names_hosts(directive->type);
    const size_t count = names_hosts ? directive->count : (size_t)sp_grid_shard_count(&table->grid);
    sp_text_printf(out, "%s on %s%s ", shardplan_sharding_name(directive->type),
                   names_hosts ? "host" : "rank", count > 1 ? "s" : "");
    if (table->grid.copies > 1)
        sp_text_printf(out, "0-%d", plan->world_size - 1);
    else
        put_runs(out, names_hosts ? directive->places : table->grid.ranks, count);
    if (directive->sizes)
        sp_put(out, ", sized");
}

static int count_characters(const char *name)
{
    int count = 0;
    for (; *name && count <= WIDEST_NAME; name++)
        count += (*name & 0xc0) != 0x80;
    return count;
}

int sp_widen_for(int width, const char *name)
{
    return SP_MAX(width, SP_MIN(count_characters(name), WIDEST_NAME));
}

void sp_put_padded(sp_text *out, const char *name, int width)
{
    const bool is_cut = count_characters(name) > width;
    for (; width > (is_cut ? 3 : 0) && *name; width--) {
        const char *start = name;
        name = sp_next_character(name);
        if (sp_steers_terminal(start))
            sp_put(out, "?");
        else
            sp_text_append(out, start, (size_t)(name - start));
    }
    sp_text_printf(out, "%*s", width, is_cut ? "..." : "");
}
