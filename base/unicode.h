/* UTF-8 and UTF-16 text. */
#ifndef SP_BASE_UNICODE_H
#define SP_BASE_UNICODE_H

#include "base/text.h"

/* The length of the text's longest start that is UTF-8. */
size_t sp_utf8_length(const char *text, size_t length);
/* Whether the bytes are UTF-8, and hold control characters only if `with_controls`. */
bool sp_is_text(const char *text, size_t length, bool with_controls);

/* Adds UTF-16 text, which starts with its byte-order mark, as UTF-8. False sets errno, to EILSEQ or
 * EINVAL at half a character. */
bool sp_append_utf16(sp_text *out, const char *bytes, size_t count);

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

/* Whether it lies from `first` to `last`; UTF-8 sorts as its characters do. */
bool sp_is_between(const char *character, const char *first, const char *last);

#endif
