#include "checkpoint/description.h"

#include "base/json/write.h"
#include "checkpoint/names.h"

#include <inttypes.h>

/* A description starts so. The bytes of a quantized row tell neither. */
#define ROW_FORMAT "{\"dtype\":\"%s\",\"embedding_dim\":%" PRId64 ","

static void put_name(sp_text *out, const char *before, const char *name)
{
    sp_put(out, before);
    sp_put_quoted(out, name, strlen(name), SIZE_MAX);
}

static void put_number(sp_text *out, const char *before, double number)
{
    json_t *value = isinf(number) ? json_string("inf") : json_real(number);
    sp_put(out, before);
    if (value)
        sp_put_scalar(out, value, SIZE_MAX);
    out->failed |= !value;
    json_decref(value);
}

void sp_put_description(sp_text *out, const shardplan_plan *plan, const sp_table *table)
{
    sp_text_printf(out, ROW_FORMAT "\"num_embeddings\":%" PRId64,
                   shardplan_dtype_name(table->dtype), table->columns, table->rows);
    put_name(out, ",\"name\":", table->name);
    for (size_t f = 0; f < table->feature_count; f++)
        put_name(out, f ? "," : ",\"feature_names\":[",
                 plan->plain_names[table->first_feature + f]);
    put_name(out, "],\"pooling\":", shardplan_pooling_name(table->pooling));
    put_name(out, ",\"ids\":", shardplan_id_kind_name(table->ids));
    if (table->has_padding)
        sp_text_printf(out, ",\"padding_idx\":%" PRId64, table->padding_id);
    if (table->max_norm > 0) {
        put_number(out, ",\"max_norm\":", table->max_norm);
        put_number(out, ",\"norm_type\":", table->norm_type);
    }
    sp_put(out, "}");
}

shardplan_status sp_described_plan(const sp_weight_source *files, shardplan_plan **out,
                                   shardplan_error **error)
{
    sp_text text = {0}, scratch = {0};
    size_t tables = 0;
    sp_put(&text, "{\"version\":1,\"topology\":{\"world_size\":1},\"tables\":[");
    for (size_t f = 0; f < files->count; f++) {
        for (size_t i = 0; i < files->files[f]->count; i++) {
            const sp_tensor_entry *tensor = &files->files[f]->tensors[i];
            const char *description = sp_text_about(&scratch, SP_TABLE_OF, tensor);
            /* A directive spares the search. */
            if (description && !tensor->is_stale)
                sp_text_printf(&text, "%s{\"sharding\":\"data_parallel\",%s", tables++ ? "," : "",
                               description + (*description == '{'));
        }
    }
    sp_put(&text, "]}");
    const char *source = sp_join(&scratch, files->path, " (its tables' descriptions)");
    shardplan_builder *builder = NULL;
    shardplan_status status;
    if (text.failed || scratch.failed)
        status = sp_out_of_memory(error, "a file's tables");
    else if (tables == 0)
        status =
            sp_fail(error, SHARDPLAN_INVALID,
                    "%s does not describe the features and pooling of any table; if an earlier "
                    "release or another program wrote it, give its plan (`plan`, in Python and in "
                    "shardplan_model_options)",
                    files->path);
    else
        status = shardplan_builder_from_json(text.data, text.length, source, &builder, error);
    if (status == SHARDPLAN_OK)
        status = shardplan_construct_plan(builder, out, error);
    shardplan_builder_destroy(builder);
    free(text.data);
    free(scratch.data);
    return status;
}

shardplan_status sp_check_row_format(sp_text *scratch, const sp_tensor_entry *tensor,
                                     const sp_parameter *parameter, shardplan_error **error)
{
    const sp_tensor_type *type = sp_tensor_type_of(tensor->type);
    if (type && type->is_float)
        return SHARDPLAN_OK;
    const char *dtype = shardplan_dtype_name(parameter->dtype);
    const char *description = sp_text_about(scratch, SP_TABLE_OF, tensor);
    const bool is_quantized = sp_is_quantized(parameter->dtype);
    if (tensor->type != SHARDPLAN_TENSOR_U8 || (!description && !is_quantized))
        return sp_fail(
            error, SHARDPLAN_INVALID,
            "%s: tensor \"%s\" is %s; allowed: F64, F32, F16, BF16, F8_E4M3 or F8_E5M2%s",
            tensor->file->path, tensor->name, tensor->type_name,
            parameter->layer < 0 ? ", or U8 for a table of dtype int8 or int4" : "");
    scratch->length = 0;
    sp_text_printf(scratch, ROW_FORMAT, dtype, parameter->columns);
    if (!description || scratch->failed ||
        (is_quantized && strncmp(description, scratch->data, scratch->length) == 0))
        return SHARDPLAN_OK;
    const char *rest = strstr(description, ",\"num_embeddings");
    return sp_fail(
        error, SHARDPLAN_INVALID,
        "%s: tensor \"%s\" holds quantized rows, %.*s}, but table \"%s\" has dtype %s "
        "and embedding_dim %" PRId64 "; use the file's, or the floats that it was made from",
        tensor->file->path, tensor->name, (int)(rest ? SP_MIN(rest - description, 64) : 0),
        description, parameter->owner, dtype, parameter->columns);
}
