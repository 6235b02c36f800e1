#include "checkpoint/origin.h"

#include "base/alloc.h"
#include "checkpoint/names.h"

#include <inttypes.h>

/* A block this long is still in the cache when it is summed. */
enum { DIRECT_BYTES = 4 * SP_PIECE_BYTES, SCALED_RUN = 1024 };

sp_origin sp_origin_of(sp_text *scratch, const sp_tensor_entry *tensor, bool verifies)
{
    sp_origin origin = {
        tensor, .checksum = verifies ? sp_text_about(scratch, SP_CHECKSUM_OF, tensor) : NULL};
    if (tensor->type == SHARDPLAN_TENSOR_U8)
        origin.made_from = sp_text_about(scratch, SP_MADE_FROM_OF, tensor);
    return origin;
}

static int64_t scale_index(const sp_origin *origin, int64_t element, int64_t columns)
{
    const int64_t row = origin->scales_rows ? element / columns : 0;
    return origin->scales_columns ? row * columns + element % columns : row;
}

static shardplan_status read_scales(const sp_tensor_entry *scale, int64_t first, int64_t count,
                                    double *out, shardplan_error **error)
{
    const shardplan_status status =
        shardplan_tensors_read(scale->file, (size_t)(scale - scale->file->tensors), first, count,
                               SHARDPLAN_TENSOR_F64, out, error);
    if (status != SHARDPLAN_OK)
        return status;
    const size_t bad = sp_first_not_finite(out, SHARDPLAN_TENSOR_F64, (size_t)count);
    return bad == (size_t)count
               ? SHARDPLAN_OK
               : sp_fail(error, SHARDPLAN_INVALID,
                         "%s: tensor \"%s\" holds %g at element %" PRId64
                         "; allowed: a finite scale",
                         scale->file->path, scale->name, out[bad], first + (int64_t)bad);
}

static shardplan_status convert_scaled(const sp_origin *origin, sp_range elements, const char *in,
                                       shardplan_tensor_type as, char *out, shardplan_error **error)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const int64_t columns = tensor->elements / tensor->shape[0];
    double values[SCALED_RUN], scales[SCALED_RUN];
    shardplan_status status = SHARDPLAN_OK;
    for (int64_t done = 0, run; status == SHARDPLAN_OK && done < elements.size; done += run) {
        const int64_t first = elements.offset + done, least = scale_index(origin, first, columns);
        run = SP_MIN(elements.size - done, SCALED_RUN);
        if (origin->scales_columns) /* so that the run's scales lie together */
            run = SP_MIN(run, columns - first % columns);
        status =
            read_scales(origin->scale, least,
                        scale_index(origin, first + run - 1, columns) + 1 - least, scales, error);
        if (status != SHARDPLAN_OK)
            break;
        sp_convert(in + done, tensor->type, values, SHARDPLAN_TENSOR_F64, (size_t)run);
        for (int64_t i = 0; i < run; i++)
            values[i] *= scales[scale_index(origin, first + i, columns) - least];
        status = sp_convert_elements(tensor, first, (size_t)run, values, SHARDPLAN_TENSOR_F64,
                                     out + (size_t)done * sp_tensor_type_of(as)->bytes, as, error);
    }
    return status;
}

static shardplan_status convert_block(const sp_origin *origin, const sp_blocks *at, const char *in,
                                      shardplan_tensor_type as, char *rows, shardplan_error **error)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const int64_t bytes = (int64_t)sp_tensor_type_of(tensor->type)->bytes;
    const sp_range elements = {at->offset / bytes, at->bytes / bytes};
    char *out = rows + (size_t)((at->offset - at->start) / bytes) * sp_tensor_type_of(as)->bytes;
    return origin->scale ? convert_scaled(origin, elements, in, as, out, error)
                         : sp_convert_elements(tensor, elements.offset, (size_t)elements.size, in,
                                               tensor->type, out, as, error);
}

static shardplan_status read_converted(const sp_origin *origin, sp_range rows,
                                       shardplan_tensor_type as, void *out, uint64_t *sum,
                                       shardplan_error **error)
{
    _Alignas(double) char block[SP_PIECE_BYTES];
    const bool converts = out && origin->tensor->type != as, is_direct = out && !converts;
    for (sp_blocks at = sp_blocks_of(origin->tensor, rows, is_direct ? DIRECT_BYTES : sizeof block);
         sp_next_block(&at);) {
        char *data = is_direct ? (char *)out + (at.offset - at.start) : block;
        shardplan_status status =
            sp_read_tensor_bytes(origin->tensor, at.offset, (size_t)at.bytes, data, error);
        if (status == SHARDPLAN_OK && converts)
            status = convert_block(origin, &at, data, as, out, error);
        if (status != SHARDPLAN_OK)
            return status;
        if (sum)
            *sum += sp_block_sum(&at, data);
    }
    return SHARDPLAN_OK;
}

static shardplan_status read_quantized(const sp_origin *origin, sp_range rows, char *out,
                                       uint64_t *sum, shardplan_error **error)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const sp_row_format *format = &sp_row_formats[origin->dtype];
    const int64_t width = tensor->shape[1], end = rows.offset + rows.size;
    const int64_t most = sp_divide_up(SP_PIECE_BYTES / sizeof(float), width);
    float *floats = SP_NEW(float, most *width);
    shardplan_status status = floats ? SHARDPLAN_OK : sp_out_of_memory(error, "quantizing rows");
    for (int64_t row = rows.offset; status == SHARDPLAN_OK && row < end; row++) {
        const int64_t place = (row - rows.offset) % most;
        if (place == 0 && (status = read_converted(origin, (sp_range){row, SP_MIN(most, end - row)},
                                                   SHARDPLAN_TENSOR_F32, floats, sum, error)))
            break;
        const float *values = floats + place * width;
        const int64_t bad = (int64_t)sp_quantize_row(origin->dtype, values, (size_t)width, out);
        out += sp_row_bytes(origin->dtype, width);
        if (bad < width)
            status = sp_fail(error, SHARDPLAN_INVALID,
                             "%s: tensor \"%s\" holds %s at %s, which %s cannot hold; allowed: %s",
                             tensor->file->path, tensor->name,
                             sp_describe_element(values, SHARDPLAN_TENSOR_F32, (size_t)bad).text,
                             sp_describe_shape(2, (int64_t[]){row, bad}).text, format->name,
                             format->range);
    }
    free(floats);
    return status;
}

shardplan_status sp_read_rows(const sp_origin *origin, sp_range rows, shardplan_tensor_type as,
                              void *out, uint64_t *sum, shardplan_error **error)
{
    return out && sp_quantizes(origin) ? read_quantized(origin, rows, out, sum, error)
                                       : read_converted(origin, rows, as, out, sum, error);
}

shardplan_status sp_compare_checksum(const sp_origin *origin, uint64_t sum, uint64_t readings,
                                     shardplan_error **error)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const char *text = origin->checksum;
    const uint64_t saved = text ? strtoull(text, NULL, 16) : 0;
    if (!text || (strcmp(text, sp_format_checksum(saved).text) == 0 && saved * readings == sum))
        return SHARDPLAN_OK;
    return sp_fail(error, SHARDPLAN_IO_ERROR,
                   "%s: tensor \"%s\" does not match its checksum, so it was damaged or edited "
                   "since it was saved; use another copy%s",
                   tensor->file->path, tensor->name,
                   sp_holds_changes(tensor->file)
                       ? ""
                       : ", or skip the test with --no-verify (from C, no_verify)");
}

shardplan_status sp_verify_alone(const sp_origin *origin, shardplan_error **error)
{
    if (!origin->checksum)
        return SHARDPLAN_OK;
    uint64_t sum = 0;
    const shardplan_status status = sp_read_rows(origin, (sp_range){0, sp_rows_of(origin->tensor)},
                                                 origin->tensor->type, NULL, &sum, error);
    return status == SHARDPLAN_OK ? sp_compare_checksum(origin, sum, 1, error) : status;
}

shardplan_status sp_read_steps(const sp_origin *origin, int64_t most, int64_t *steps,
                               shardplan_error **error)
{
    const sp_tensor_entry *tensor = origin->tensor;
    const shardplan_tensors *file = tensor->file;
    shardplan_status status = sp_verify_alone(origin, error);
    if (status == SHARDPLAN_OK)
        status = shardplan_tensors_read(file, (size_t)(tensor - file->tensors), 0, 1,
                                        SHARDPLAN_TENSOR_I64, steps, error);
    if (status == SHARDPLAN_OK && (*steps < 0 || *steps > most))
        status = sp_fail(error, SHARDPLAN_INVALID,
                         "%s: tensor \"%s\" is %" PRId64 "; allowed: 0 to 2^%d - 1", file->path,
                         tensor->name, *steps, __builtin_popcountll((uint64_t)most));
    return status;
}
