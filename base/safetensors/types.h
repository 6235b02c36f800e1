/* The element types of tensor files, and conversions between them. */
#ifndef SP_BASE_SAFETENSORS_TYPES_H
#define SP_BASE_SAFETENSORS_TYPES_H

#include "base/common.h"

#include <shardplan/tensors.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensor files are read as they lie");

typedef struct {
    const char *name;
    size_t bytes;
    bool is_float;
    uint64_t exponent; /* the bits that are all set where a float is not finite */
} sp_tensor_type;

/* NULL for SHARDPLAN_TENSOR_OTHER and unknown values. */
const sp_tensor_type *sp_tensor_type_of(shardplan_tensor_type type);
shardplan_tensor_type sp_tensor_type_named(const char *name);

bool sp_can_convert(shardplan_tensor_type from, shardplan_tensor_type to);
/* Converts aligned elements to another type, rounding once. Gives the first one that is finite but
 * too large for that type, or `count`. */
size_t sp_convert(const void *in, shardplan_tensor_type from, void *out, shardplan_tensor_type to,
                  size_t count);

/* The first float that is infinite or NaN, or `count`. */
size_t sp_first_not_finite(const void *floats, shardplan_tensor_type type, size_t count);

/* For messages. */
typedef struct {
    char text[32];
} sp_element_text;
sp_element_text sp_describe_element(const void *elements, shardplan_tensor_type type, size_t index);
/* Of a type that sp_convert() may find too small. */
const char *sp_describe_range(shardplan_tensor_type type);

#endif
