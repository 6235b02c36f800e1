/* What tensors and metadata are called in a checkpoint. A key is a tensor's name in a file, and may
 * differ from its name in the plan. */
#ifndef SP_CHECKPOINT_NAMES_H
#define SP_CHECKPOINT_NAMES_H

#include "base/safetensors/file.h"
#include "planner/plan/parameters.h"

#define SP_STATE_INFIX ".optimizer."
#define SP_STEP_NAME "step"
#define SP_IDS_NAME "ids"
#define SP_LAST_STEP_NAME "last_step"
#define SP_DROPPED_NAME "dropped"
#define SP_SCALE_SUFFIX "_scale"

#define SP_RESERVED_PREFIX "shardplan."
#define SP_VERSION_KEY SP_RESERVED_PREFIX "format_version"
#define SP_FORMAT_VERSION "1"
/* No number, so that a release that knows no changes does not take them for whole tables. */
#define SP_CHANGES_VERSION "changes-1"
#define SP_SEAL_KEY SP_RESERVED_PREFIX "seal"
/* Followed by the stem of a state's keys: the optimizer's type. */
#define SP_OPTIMIZER_OF SP_RESERVED_PREFIX "optimizer."
/* These are followed by a key. */
#define SP_CHECKSUM_OF SP_RESERVED_PREFIX "checksum."
#define SP_TABLE_OF SP_RESERVED_PREFIX "table."
/* Of quantized rows: the version of their floats, and how far last steps lie below its. */
#define SP_MADE_FROM_OF SP_RESERVED_PREFIX "made_from."
/* Of changed rows: their table's rows, and the version and alias of their base. */
#define SP_FOLLOWS_OF SP_RESERVED_PREFIX "follows."
/* Its table's kind of ids, unless that is rows. */
#define SP_IDS_OF SP_RESERVED_PREFIX "ids."
/* The name that it was saved for, where that is not its key; empty for another program's tensor. */
#define SP_NAME_OF SP_RESERVED_PREFIX "name."
/* Its table's weight_key, where another tensor of the file has that key. */
#define SP_WEIGHT_KEY_OF SP_RESERVED_PREFIX "weight_key."

/* These give a text that lasts until the next use of `scratch`. Test scratch->failed at the end. */
const char *sp_join(sp_text *scratch, const char *start, const char *end);
/* `key` is that of the parameter's weights. */
const char *sp_state_key(sp_text *scratch, const sp_parameter *parameter, const char *key,
                         const char *state);
/* Of a dynamic table's ids or last steps. */
const char *sp_key_beside(sp_text *scratch, const sp_parameter *parameter, const char *key,
                          const char *name);
const char *sp_optimizer_key(sp_text *scratch, const sp_parameter *parameter, const char *key);

/* The state of every optimizer, and last the step count, numbered from 0; NULL past that. */
const char *sp_any_state(int index);

/* The file's metadata under `prefix` and the tensor's key, or NULL. */
const char *sp_text_about(sp_text *scratch, const char *prefix, const sp_tensor_entry *tensor);

bool sp_is_reserved(const char *metadata_key);
bool sp_has_checksums(const shardplan_tensors *file);
/* The name that shardplan saved the tensor for, or NULL if another program wrote it. */
const char *sp_saved_name(sp_text *scratch, const sp_tensor_entry *tensor, bool file_has_checksums);

/* Only these have a scale. */
static inline bool sp_is_8_bit_float(shardplan_tensor_type type)
{
    return type == SHARDPLAN_TENSOR_F8_E4M3 || type == SHARDPLAN_TENSOR_F8_E5M2;
}

bool sp_holds_changes(const shardplan_tensors *file);
shardplan_status sp_check_format_version(const shardplan_tensors *file, shardplan_error **error);

#endif
