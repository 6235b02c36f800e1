/* When jansson (to 2.14) cannot grow its buffer for a token, it drops a byte and carries on. If
 * that was a closing quote, it then overruns the buffer: under `ulimit -v`, a 4 MiB string is a
 * segmentation fault (github.com/akheron/jansson/issues/362). So it first reads a member of our
 * own, whose string is longer than any other token, and which is closed only if the buffer grew. */
#include "base/json/parse.h"

#include <errno.h>
#include <string.h>

#define PAD_KEY "\x7f"
static const char pad_start[] = "\"" PAD_KEY "\":\"", pad_end[] = "\",";

enum { BEFORE, PAD_START, PAD, PAD_END, AFTER, PIECE_COUNT };

typedef struct {
    struct {
        const char *bytes; /* NULL: spaces */
        size_t length;
    } pieces[PIECE_COUNT];
    int piece;
    size_t offset;
} stream;

static size_t feed(void *buffer, size_t capacity, void *data)
{
    stream *in = data;
    while (in->piece < AFTER && in->offset == in->pieces[in->piece].length) {
        in->piece++;
        in->offset = 0;
    }
    if (in->piece == PAD_END && errno == ENOMEM)
        return 0;
    const size_t count = SP_MIN(capacity, in->pieces[in->piece].length - in->offset);
    if (in->pieces[in->piece].bytes)
        memcpy(buffer, in->pieces[in->piece].bytes + in->offset, count);
    else
        memset(buffer, ' ', count);
    in->offset += count;
    return count;
}

static size_t skip_spaces(const char *text, size_t length, size_t at)
{
    while (at < length && text[at] != '\0' && strchr(" \t\r\n", text[at]))
        at++;
    return at;
}

json_t *sp_load_json(const char *text, size_t length, size_t longest_token, size_t flags,
                     json_error_t *fault)
{
    const size_t brace = skip_spaces(text, length, 0), key = skip_spaces(text, length, brace + 1);
    errno = 0;
    if (key >= length || text[brace] != '{' || text[key] != '"')
        return json_loadb(text, length, flags, fault); /* neither a plan nor a header starts so */
    /* The buffer grows at powers of two, so never for the last byte of a token of odd length. */
    const size_t pad = longest_token | 1;
    stream in = {.pieces = {[BEFORE] = {text, key},
                            [PAD_START] = {pad_start, strlen(pad_start)},
                            [PAD] = {NULL, pad},
                            [PAD_END] = {pad_end, strlen(pad_end)},
                            [AFTER] = {text + key, length - key}}};
    json_t *object = json_load_callback(feed, &in, flags, fault);
    (void)json_object_del(object, PAD_KEY);
    if (in.piece == AFTER)
        fault->position -= (int)(strlen(pad_start) + pad + strlen(pad_end));
    return object;
}
