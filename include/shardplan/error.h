/* Statuses and errors, and the conventions of every shardplan header.
 *
 * - A struct with a `size` field grows at its end: set size to sizeof and zero the rest. Zero means
 *   the default; where zero is also a real value, set the has_ flag beside it to mean zero.
 * - An array of structs comes with its element size, so `size` is not needed in its elements.
 * - The library never prints, exits or keeps global state. A handle serves one thread at a time; a
 *   const handle serves any number. */
#ifndef SHARDPLAN_ERROR_H
#define SHARDPLAN_ERROR_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    SHARDPLAN_OK = 0,
    SHARDPLAN_INVALID = 1,         /* bad input, or a call out of turn; nothing was changed */
    SHARDPLAN_OUT_OF_MEMORY = 2,   /* an allocation failed or would pass memory_per_rank */
    SHARDPLAN_IO_ERROR = 3,        /* a file could not be read or written */
    SHARDPLAN_DEVICE_ERROR = 4,    /* no usable device, or it failed: only destroy works now */
    SHARDPLAN_TRANSPORT_ERROR = 5, /* a peer failed or fell silent: only destroy works now */
    SHARDPLAN_DOES_NOT_FIT = 6,    /* the plan cannot fit memory_per_rank */
    SHARDPLAN_NO_PLAN_FOUND = 7    /* the search gave up; a plan that fits may exist */
} shardplan_status;

/* A list of faults. Every call that can fail takes a `shardplan_error **` last: NULL, or the
 * address of a pointer that starts as NULL. A failing call adds its faults there, so several calls
 * may share one. Release it with shardplan_error_destroy(). */
typedef struct shardplan_error shardplan_error;

/* The status of the first fault; SHARDPLAN_OK for NULL. */
shardplan_status shardplan_error_status(const shardplan_error *error);
size_t shardplan_error_count(const shardplan_error *error);
/* One fault as one line, or NULL past the last. Texts live until the error changes. */
const char *shardplan_error_fault(const shardplan_error *error, size_t index);
/* All faults, one per line, with no newline at the end; "" for NULL. */
const char *shardplan_error_message(const shardplan_error *error);
void shardplan_error_destroy(shardplan_error *error);
/* Adds a fault of the caller's own, and gives `status`. As in every fault, characters that would
 * steer a terminal are escaped. */
shardplan_status shardplan_error_add(shardplan_error **error, shardplan_status status,
                                     const char *message);

/* The library's version, such as "0.1.0". */
const char *shardplan_version(void);

/* Releases a text that the library handed to the caller. */
void shardplan_text_destroy(char *text);

#ifdef __cplusplus
}
#endif
#endif
