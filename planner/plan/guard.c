/* Measures a plan's text before it is parsed. It does not judge syntax. */
#include "base/json/parse.h"
#include "planner/plan/keys.h"

#include <string.h>

enum {
    MAX_DEPTH = 32, /* a plan needs 6 */
    MAX_OTHER_VALUES = 1 << 23,
    VALUES_IN_A_SHARD = 8,
};

typedef enum { OTHER, TABLES, PLACES, SIZES, SHARDS, IN_A_SHARD, KIND_COUNT } container_kind;

typedef struct {
    const char *key; /* the last string, which before a container is its key */
    size_t key_length;
    int depth;
    container_kind open[MAX_DEPTH + 1];
    int64_t values[KIND_COUNT]; /* by the kind of container that holds them */
} scan;

static container_kind kind_of_next(const scan *s, char bracket)
{
    static const struct {
        const char *key;
        int depth;
        container_kind kind;
    } lists[] = {{"tables", 1, TABLES},
                 {"shards", 3, SHARDS},
                 {"ranks", 4, PLACES},
                 {"host_indexes", 4, PLACES},
                 {"sizes", 4, SIZES}};
    if (s->open[s->depth] == SHARDS || s->open[s->depth] == IN_A_SHARD)
        return IN_A_SHARD;
    for (size_t i = 0; bracket == '[' && i < SP_COUNT(lists); i++) {
        if (s->depth == lists[i].depth && s->key_length == strlen(lists[i].key) &&
            memcmp(s->key, lists[i].key, s->key_length) == 0)
            return lists[i].kind;
    }
    return OTHER;
}

static const char *count_value(scan *s)
{
    const container_kind kind = s->open[s->depth];
    const int64_t count = ++s->values[kind];
    if (kind == TABLES)
        return count > SP_MAX_TABLES ? "tables has over 100000 entries; allowed: at most 100000 "
                                       "tables"
                                     : NULL;
    if (kind == PLACES || kind == SIZES || kind == SHARDS)
        return count > SP_MAX_SHARDS ? "the tables list too many shards; allowed: at most 16777216 "
                                       "(2^24)"
                                     : NULL;
    const int64_t in_shards = kind == IN_A_SHARD ? s->values[SHARDS] * VALUES_IN_A_SHARD : 0;
    return count > MAX_OTHER_VALUES + in_shards ? "the file holds too many values; allowed: at "
                                                  "most 8388608 (2^23), beside its shards"
                                                : NULL;
}

const char *sp_passed_limit(const char *text, size_t length, size_t *longest_string)
{
    *longest_string = 0;
    scan s = {.key = text};
    const char *passed = NULL;
    for (const char *c = text, *end = text + length; c < end && !passed; c++) {
        if (*c == '"') {
            s.key = c + 1;
            c = sp_skip_json_string(c, end) - 1;
            s.key_length = (size_t)SP_MAX(c - s.key, 0);
            *longest_string = SP_MAX(*longest_string, s.key_length + 1);
        } else if (*c == ',') {
            passed = count_value(&s);
        } else if (*c == '[' || *c == '{') {
            if (s.depth == MAX_DEPTH)
                return "lists and objects are nested too deeply; allowed: at most 32 levels";
            const container_kind kind = kind_of_next(&s, *c);
            s.open[++s.depth] = kind;
            passed = count_value(&s);
        } else if ((*c == ']' || *c == '}') && s.depth > 0) {
            s.depth--;
        }
    }
    return passed;
}
