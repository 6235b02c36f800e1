#include "base/unicode.h"

enum { HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, PAST_SURROGATES = 0xe000 };

/* The first character that needs so many continuation bytes. */
static const int32_t least[] = {0, 0x80, 0x800, 0x10000};

static bool is_surrogate(int32_t character)
{
    return character >= HIGH_SURROGATE && character < PAST_SURROGATES;
}

int32_t sp_next_character(const char **text, const char *end)
{
    const unsigned char lead = (unsigned char)*(*text)++;
    if (lead < 0x80)
        return lead;
    const int more = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
    if (more == 0 || lead >= 0xf8 || end - *text < more)
        return -1;
    int32_t character = lead & 0x3f >> more;
    for (int i = 0; i < more; i++) {
        if (((*text)[i] & 0xc0) != 0x80)
            return -1;
        character = character << 6 | ((*text)[i] & 0x3f);
    }
    if (character < least[more] || character > 0x10ffff || is_surrogate(character))
        return -1;
    *text += more;
    return character;
}

bool sp_is_text(const char *text, size_t length, bool with_controls)
{
    for (const char *end = text + length; text < end;) {
        const int32_t character = sp_next_character(&text, end);
        if (character < 0 || (!with_controls && sp_is_control(character)))
            return false;
    }
    return true;
}

static size_t encode_utf8(int32_t character, char *out)
{
    static const int32_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    const int more = (character >= least[1]) + (character >= least[2]) + (character >= least[3]);
    out[0] = (char)(leads[more] | character >> 6 * more);
    for (int i = 1; i <= more; i++)
        out[i] = (char)(0x80 | (character >> 6 * (more - i) & 0x3f));
    return (size_t)more + 1;
}

static int32_t utf16_unit(const char *bytes, bool big_endian)
{
    return (unsigned char)bytes[!big_endian] << 8 | (unsigned char)bytes[big_endian];
}

bool sp_append_utf16(sp_text *out, const char *bytes, size_t count, bool big_endian)
{
    char block[4096];
    size_t used = 0;
    for (size_t i = 0; i + 2 <= count; i += 2) {
        int32_t character = utf16_unit(bytes + i, big_endian);
        if (is_surrogate(character)) {
            i += 2;
            const int32_t low = i + 2 <= count ? utf16_unit(bytes + i, big_endian) : 0;
            if (character >= LOW_SURROGATE || low < LOW_SURROGATE || low >= PAST_SURROGATES)
                return false;
            character = least[3] + ((character - HIGH_SURROGATE) << 10) + low - LOW_SURROGATE;
        }
        used += encode_utf8(character, block + used);
        if (used + 4 > sizeof block) {
            sp_text_append(out, block, used);
            used = 0;
        }
    }
    sp_text_append(out, block, used);
    return count % 2 == 0;
}
