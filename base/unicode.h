/* UTF-8 and UTF-16 text. */
#ifndef SP_BASE_UNICODE_H
#define SP_BASE_UNICODE_H

#include "base/text.h"

/* Stands for U+0000 within a C string, as in Java's modified UTF-8. */
#define SP_INNER_NUL "\xc0\x80"

/* The length of the text's longest start that is UTF-8. */
size_t sp_utf8_length(const char *text, size_t length);
/* Whether the bytes are UTF-8, and hold control characters only if `with_controls`. */
bool sp_is_text(const char *text, size_t length, bool with_controls);

/* Adds UTF-16 text, which starts with its byte-order mark, as UTF-8. False sets errno, to EILSEQ or
 * EINVAL at half a character. */
bool sp_append_utf16(sp_text *out, const char *bytes, size_t count);

/* Adds text that is safe on a terminal: a character that would steer it becomes \uXXXX, and a byte
 * that is not UTF-8 \xXX. `for_json` also escapes quotes and backslashes. It stops after `limit`
 * bytes of the text, and gives how many it took. */
size_t sp_put_escaped(sp_text *out, const char *text, size_t length, size_t limit, bool for_json);

/* These take a character in a text that ends in a NUL. */
static inline const char *sp_next_character(const char *character)
{
    while ((*++character & 0xc0) == 0x80)
        ;
    return character;
}

static inline bool sp_is_control(const char *character)
{
    const unsigned char *bytes = (const unsigned char *)character;
    return bytes[0] < 0x20 || bytes[0] == 0x7f || (bytes[0] == 0xc2 && bytes[1] < 0xa0);
}

/* A control character, or one that breaks the line or changes its direction. */
bool sp_steers_terminal(const char *character);

/* Whether it lies from `first` to `last`; UTF-8 sorts as its characters do. */
bool sp_is_between(const char *character, const char *first, const char *last);

#endif
