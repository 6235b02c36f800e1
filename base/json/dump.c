#include "base/json/dump.h"

#include "base/json/scalar.h"

#include <math.h>
#include <string.h>

static int append(const char *bytes, size_t count, void *text)
{
    sp_text_append(text, bytes, count);
    return 0;
}

void sp_put_json(sp_text *out, json_t *object, size_t flags)
{
    out->failed |= json_dump_callback(object, append, out, flags) != 0;
    json_decref(object);
}

static void put_value(sp_text *out, json_t *value, bool is_root)
{
    const char *key, *separator = is_root ? "{\n  " : "{";
    json_t *member;
    if (json_is_object(value)) {
        json_object_foreach(value, key, member)
        {
            sp_put(out, separator);
            sp_put_quoted(out, key, strlen(key), SIZE_MAX);
            sp_put(out, ": ");
            put_value(out, member, false);
            separator = is_root ? ",\n  " : ", ";
        }
        sp_put(out, is_root ? "\n}\n" : "}");
    } else if (json_is_array(value)) {
        sp_put(out, "[");
        for (size_t i = 0; i < json_array_size(value); i++) {
            sp_put(out, i ? ",\n    " : "\n    ");
            put_value(out, json_array_get(value, i), false);
        }
        sp_put(out, "\n  ]");
    } else if (json_is_real(value) && fabs(json_real_value(value)) < 0x1p63) {
        sp_put(out, sp_format_decimal(json_real_value(value), 6).text);
    } else {
        sp_put_scalar(out, value, SIZE_MAX);
    }
}

void sp_put_json_lines(sp_text *out, json_t *object)
{
    out->failed |= !object;
    put_value(out, object, true);
    json_decref(object);
}
