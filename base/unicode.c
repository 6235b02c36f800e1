#include "base/unicode.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>

/* Gives how many bytes it converted, and sets errno if not all. `out` may be NULL. */
static size_t convert(const char *to, const char *from, const char *bytes, size_t count,
                      sp_text *out)
{
    iconv_t converter = iconv_open(to, from);
    if ((intptr_t)converter == -1)
        return 0;
    char *next = (char *)bytes, block[4096];
    for (bool more = true; more;) {
        char *end = block;
        size_t room = sizeof block;
        more = iconv(converter, &next, &count, &end, &room) == (size_t)-1 && errno == E2BIG;
        if (out)
            sp_text_append(out, block, (size_t)(end - block));
    }
    iconv_close(converter);
    return (size_t)(next - bytes);
}

size_t sp_utf8_length(const char *text, size_t length)
{
    size_t ascii = 0;
    while (ascii < length && !(text[ascii] & 0x80))
        ascii++;
    return ascii == length ? length
                           : ascii + convert("UTF-16", "UTF-8", text + ascii, length - ascii, NULL);
}

bool sp_is_text(const char *text, size_t length, bool with_controls)
{
    bool ok = sp_utf8_length(text, length) == length;
    for (size_t i = 0; ok && !with_controls && i < length; i++)
        ok = !sp_is_control(text + i);
    return ok;
}

bool sp_append_utf16(sp_text *out, const char *bytes, size_t count)
{
    return convert("UTF-8", "UTF-16", bytes, count, out) == count;
}

bool sp_is_between(const char *character, const char *first, const char *last)
{
    return strncmp(character, first, strlen(first)) >= 0 &&
           strncmp(character, last, strlen(last)) <= 0;
}

/* Of a character of up to three bytes. */
static unsigned code_point(const char *character)
{
    const unsigned char *bytes = (const unsigned char *)character;
    if (bytes[0] < 0x80)
        return bytes[0];
    const unsigned start = (bytes[0] & 0x1fU) << 6 | (bytes[1] & 0x3fU);
    return bytes[0] < 0xe0 ? start : start << 6 | (bytes[2] & 0x3fU);
}

bool sp_steers_terminal(const char *character)
{
    if ((unsigned char)*character >= 0xf0)
        return false;
    const unsigned code = code_point(character);
    return sp_is_control(character) || code == 0x61c || code == 0x200e || code == 0x200f ||
           (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

size_t sp_put_escaped(sp_text *out, const char *text, size_t length, size_t limit, bool for_json)
{
    const char *next = text, *end = text + length, *valid = text, *unwritten = text;
    while (next < end && (size_t)(next - text) < limit) {
        const bool is_nul = end - next >= 2 && memcmp(next, SP_INNER_NUL, 2) == 0;
        if (next >= valid)
            valid = next + (is_nul ? 2 : sp_utf8_length(next, (size_t)(end - next)));
        const char *start = next++;
        while (next < valid && (*next & 0xc0) == 0x80)
            next++;
        const bool is_mark = for_json && (*start == '"' || *start == '\\' || *start == '\n');
        if (start < valid && !is_mark && !is_nul && !sp_steers_terminal(start))
            continue;
        sp_text_append(out, unwritten, (size_t)(start - unwritten));
        unwritten = next;
        if (is_mark)
            sp_text_printf(out, "\\%c", *start == '\n' ? 'n' : *start);
        else if (start < valid)
            sp_text_printf(out, "\\u%04x", code_point(start));
        else
            sp_text_printf(out, "\\x%02x", (unsigned char)*start);
    }
    sp_text_append(out, unwritten, (size_t)(next - unwritten));
    return (size_t)(next - text);
}
