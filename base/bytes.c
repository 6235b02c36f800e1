/* Byte counts with units. They are read in integers, to be exact and the same in every locale. */
#include "base/error.h"

#include <shardplan/plan.h>

#include <string.h>

__extension__ typedef unsigned __int128 wide;

/* digits / scale */
typedef struct {
    wide digits, scale;
} decimal;

static bool read_decimal(const char **text, decimal *number)
{
    const char *start = *text, *c = start;
    bool in_fraction = false;
    *number = (decimal){.scale = 1};
    for (; (*c >= '0' && *c <= '9') || (*c == '.' && c > start && !in_fraction); c++) {
        if (*c == '.') {
            in_fraction = true;
            continue;
        }
        number->digits = number->digits * 10 + (wide)(*c - '0');
        number->scale *= in_fraction ? 10 : 1;
        if (number->digits > UINT64_MAX || number->scale > UINT64_MAX)
            return false;
    }
    *text = c;
    return c > start && c[-1] != '.';
}

/* 0 for an unknown unit. */
static wide read_unit(const char **text)
{
    static const char prefixes[] = "kKmMgGtTpPeE";
    const char *c = *text, *prefix = *c ? strchr(prefixes, *c) : NULL;
    wide unit = 1;
    if (prefix) {
        const bool binary = c[1] == 'i' || c[1] == 'I';
        for (const char *p = prefixes; p <= prefix; p += 2)
            unit *= binary ? 1024 : 1000;
        c += binary ? 2 : 1;
    }
    if (*c == 'B' || *c == 'b')
        c++;
    else if (prefix)
        return 0; /* "80G" may mean either GB or GiB */
    *text = c;
    return unit;
}

static wide read_bytes(const char *text)
{
    decimal number;
    text += strspn(text, " ");
    if (!read_decimal(&text, &number))
        return 0;
    text += strspn(text, " ");
    const wide unit = read_unit(&text);
    if (text[strspn(text, " ")] != '\0' || (unit == 1 && number.digits % number.scale != 0))
        return 0;
    return number.digits * unit / number.scale;
}

shardplan_status shardplan_parse_bytes(const char *text, int64_t *bytes, shardplan_error **error)
{
    const wide count = read_bytes(text);
    if (count < 1 || count > INT64_MAX)
        return sp_fail(error, SHARDPLAN_INVALID,
                       "\"%s\" is not a byte count; allowed: 1 to 2^63 - 1 bytes, such as 4096, "
                       "\"80GiB\" or \"1.5 GB\"",
                       text);
    *bytes = (int64_t)count;
    return SHARDPLAN_OK;
}
