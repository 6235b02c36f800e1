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
