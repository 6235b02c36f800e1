#include "base/error.h"

#include "base/alloc.h"
#include "base/unicode.h"

#include <stdlib.h>
#include <string.h>

struct shardplan_error {
    shardplan_status status;
    bool is_static;
    size_t count, capacity;
    size_t *starts;  /* of each fault in `faults` */
    sp_text faults;  /* each ends in a NUL */
    sp_text message; /* the same, joined by newlines */
};

/* Stands in where even the error cannot be allocated. */
static const shardplan_error no_memory = {.status = SHARDPLAN_OUT_OF_MEMORY, .is_static = true};
static const char no_memory_message[] = "out of memory";

static bool append(shardplan_error *error, const char *line)
{
    if (!sp_reserve(&error->starts, &error->capacity, error->count + 1, sizeof *error->starts))
        return false;
    const size_t start = error->faults.length;
    sp_put_escaped(&error->faults, line, strlen(line), SIZE_MAX, false);
    sp_text_append(&error->faults, "", 1);
    if (error->faults.failed)
        return false;
    sp_text_printf(&error->message, "%s%s", error->count ? "\n" : "", error->faults.data + start);
    error->starts[error->count++] = start;
    return !error->message.failed;
}

void sp_add_fault(shardplan_error **error, shardplan_status status, const char *format, ...)
{
    if (!error || (*error && (*error)->is_static))
        return;
    if (!*error && (*error = SP_NEW(shardplan_error, 1)))
        (*error)->status = status;
    sp_text line = {0};
    va_list arguments;
    va_start(arguments, format);
    sp_text_vprintf(&line, format, arguments);
    va_end(arguments);
    if (!*error || line.failed || !append(*error, line.data)) {
        shardplan_error_destroy(*error);
        *error = (shardplan_error *)&no_memory;
    }
    free(line.data);
}

shardplan_status shardplan_error_add(shardplan_error **error, shardplan_status status,
                                     const char *message)
{
    return sp_fail(error, status, "%s", message ? message : "failed");
}

void sp_add_faults(shardplan_error **error, shardplan_status status, const char *lines)
{
    do {
        const size_t length = strcspn(lines, "\n");
        sp_add_fault(error, status, "%.*s", (int)length, lines);
        lines += length + (lines[length] == '\n');
    } while (*lines);
}

void sp_error_move(shardplan_error **error, shardplan_error *from)
{
    if (error && !*error) {
        *error = from;
        return;
    }
    if (from)
        sp_add_faults(error, from->status, shardplan_error_message(from));
    shardplan_error_destroy(from);
}

shardplan_status shardplan_error_status(const shardplan_error *error)
{
    return error ? error->status : SHARDPLAN_OK;
}

size_t shardplan_error_count(const shardplan_error *error)
{
    if (!error)
        return 0;
    return error->is_static ? 1 : error->count;
}

const char *shardplan_error_fault(const shardplan_error *error, size_t index)
{
    if (index >= shardplan_error_count(error))
        return NULL;
    return error->is_static ? no_memory_message : error->faults.data + error->starts[index];
}

const char *shardplan_error_message(const shardplan_error *error)
{
    if (!error)
        return "";
    return error->is_static ? no_memory_message : error->message.data;
}

void shardplan_error_destroy(shardplan_error *error)
{
    if (!error || error->is_static)
        return;
    free(error->starts);
    free(error->faults.data);
    free(error->message.data);
    free(error);
}

const char *shardplan_version(void)
{
    return PACKAGE_VERSION;
}

shardplan_status sp_hand_over(sp_text *text, const char *what, char **out, shardplan_error **error)
{
    *out = text->failed ? NULL : text->data;
    if (*out)
        return SHARDPLAN_OK;
    free(text->data);
    return sp_out_of_memory(error, what);
}
