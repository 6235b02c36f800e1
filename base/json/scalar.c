#include "base/json/scalar.h"

#include "base/unicode.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void sp_put_quoted(sp_text *out, const char *string, size_t length, size_t limit)
{
    const char *next = string, *end = string + length, *valid = string;
    sp_put(out, "\"");
    while (next < end && (size_t)(next - string) < limit) {
        if (next >= valid)
            valid = next + sp_utf8_length(next, (size_t)(end - next));
        const char *start = next++;
        while (next < valid && (*next & 0xc0) == 0x80)
            next++;
        if (start == valid)
            sp_text_printf(out, "\\x%02x", (unsigned char)*start);
        else if (*start == '"' || *start == '\\')
            sp_text_printf(out, "\\%c", *start);
        else if (*start == '\n')
            sp_put(out, "\\n");
        else if (sp_is_control(start)) /* whose last byte is its number */
            sp_text_printf(out, "\\u%04x", (unsigned char)next[-1]);
        else
            sp_text_append(out, start, (size_t)(next - start));
    }
    sp_put(out, next < end ? "...\"" : "\"");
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
