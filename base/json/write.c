#include "base/json/write.h"

#include "base/unicode.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void sp_put_quoted(sp_text *out, const char *string, size_t length, size_t limit)
{
    sp_put(out, "\"");
    sp_put(out, sp_put_escaped(out, string, length, limit, true) < length ? "...\"" : "\"");
}

static void put_real(sp_text *out, double value)
{
    if (value == floor(value) && fabs(value) <= 0x1p64) {
        sp_text_printf(out, "%.0f", value + 0.0); /* the sum turns -0 into 0 */
        return;
    }
    char digits[40];
    for (int precision = DBL_DIG; precision <= DBL_DECIMAL_DIG; precision++) {
        (void)snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    /* Whatever else stands among the digits is the decimal point of the caller's locale. */
    const size_t whole = strspn(digits, "0123456789e+-");
    sp_text_append(out, digits, whole);
    if (digits[whole] != '\0')
        sp_text_printf(out, ".%s", strpbrk(digits + whole, "0123456789"));
}

void sp_put_scalar(sp_text *out, const json_t *value, size_t limit)
{
    if (json_is_string(value))
        sp_put_quoted(out, json_string_value(value), json_string_length(value), limit);
    else if (json_is_integer(value))
        sp_text_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (json_is_real(value))
        put_real(out, json_real_value(value));
    else if (json_is_boolean(value))
        sp_put(out, json_is_true(value) ? "true" : "false");
    else
        sp_put(out, "null");
}

sp_figure sp_format_decimal(double value, int decimals)
{
    double scale = 1;
    for (int i = 0; i < decimals; i++)
        scale *= 10;
    const double units = round(SP_MIN(fabs(value), 1e30) * scale), part = fmod(units, scale);
    sp_figure figure;
    (void)snprintf(figure.text, sizeof figure.text, "%s%.0f.%0*.0f",
                   value < 0 && units > 0 ? "-" : "", (units - part) / scale, decimals, part);
    return figure;
}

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
