#include "base/text.h"

#include "base/alloc.h"
#include "base/arithmetic.h"

#include <shardplan/error.h>

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool make_room(sp_text *text, size_t count)
{
    if (!text->failed)
        text->failed = !sp_reserve(&text->data, &text->capacity, text->length + count + 1, 1);
    return !text->failed;
}

void sp_text_append(sp_text *text, const char *bytes, size_t count)
{
    if (!make_room(text, count))
        return;
    memcpy(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = '\0';
}

void sp_put(sp_text *out, const char *text)
{
    sp_text_append(out, text, strlen(text));
}

void sp_text_vprintf(sp_text *text, const char *format, va_list arguments)
{
    va_list again;
    va_copy(again, arguments);
    const int count = vsnprintf(NULL, 0, format, arguments);
    text->failed |= count < 0;
    if (make_room(text, (size_t)count)) {
        (void)vsnprintf(text->data + text->length, (size_t)count + 1, format, again);
        text->length += (size_t)count;
    }
    va_end(again);
}

void sp_text_printf(sp_text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    sp_text_vprintf(text, format, arguments);
    va_end(arguments);
}

sp_bytes_text sp_format_bytes(int64_t bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    sp_bytes_text result;
    double scaled = (double)bytes / 1024;
    size_t unit = 0;
    for (; (scaled >= 1024 || scaled <= -1024) && unit + 1 < SP_COUNT(units); unit++)
        scaled /= 1024;
    if (bytes > -1024 && bytes < 1024)
        (void)snprintf(result.text, sizeof result.text, "%" PRId64 " B", bytes);
    else
        (void)snprintf(result.text, sizeof result.text, "%.2f %s", scaled, units[unit]);
    return result;
}

sp_bytes_text sp_format_size(double bytes)
{
    return sp_format_bytes(sp_whole_bytes(bytes));
}

void shardplan_text_destroy(char *text)
{
    free(text);
}

sp_shape_text sp_describe_shape(size_t axes, const int64_t *shape)
{
    enum { LONGEST_AXIS = 32 };
    sp_shape_text out = {"["};
    size_t axis = 0, length = 1;
    for (; axis < axes && length + LONGEST_AXIS < sizeof out.text; axis++) {
        char *end = out.text + length;
        const char *comma = axis ? ", " : "";
        length += (size_t)(shape[axis] < 0
                               ? snprintf(end, LONGEST_AXIS, "%sany", comma)
                               : snprintf(end, LONGEST_AXIS, "%s%" PRId64, comma, shape[axis]));
    }
    (void)snprintf(out.text + length, sizeof out.text - length, "%s]", axis < axes ? ", ..." : "");
    return out;
}
