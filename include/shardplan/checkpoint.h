/* Checkpoints: one safetensors file with the weights, optimizer state and step counts of a
 * runtime's tables and dense layers. Its bytes do not depend on the sharding, so it loads under any
 * plan, world size and device. All calls are collective, and first wait for the runtime's work. */
#ifndef SHARDPLAN_CHECKPOINT_H
#define SHARDPLAN_CHECKPOINT_H

#include <shardplan/writer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The same on every rank. NULL gives the defaults. */
typedef struct {
    size_t size;
    /* Save: the caller's own UTF-8 texts, which shardplan_tensors_metadata() reads back. Keys that
     * start with "shardplan." are reserved. */
    const char *const *metadata_keys, *const *metadata_values;
    size_t metadata_count;
    bool weights_only; /* save no optimizer state; or load none, and start it afresh */
    /* NULL, or the address of a pointer that starts as NULL. A call that succeeds adds there, as
     * faults of status SHARDPLAN_OK and alike on every rank, what its user should be told. */
    shardplan_error **warnings;
    char *partial_path; /* save: as in shardplan_contents */
    /* Load: what the files lack starts from the seed, be it a table, a layer or a table's last
     * rows, and the state of another optimizer starts afresh. Each gives a warning. */
    bool warm_start;
    bool no_verify;          /* load: skip the checksums */
    bool keep_other_tensors; /* save: as over a file that this runtime has loaded */
    /* Save: only the rows that steps have changed, made or dropped since the last load or save, and
     * the dense layers. The file loads after that one, and after no other. Shards that the caller
     * writes are not seen: see shardplan_runtime_set_step_count(). */
    bool changes_only;
} shardplan_checkpoint_options;

/* The file appears whole or not at all, and a failure leaves an older one as it was. `path` must
 * lie on a file system that all ranks share.
 *
 * Over a file that this runtime has loaded, each table keeps its key, and the file keeps its
 * metadata and its other tensors. Weights or state that are not finite replace no file; to a new
 * path they are saved with a warning. */
shardplan_status shardplan_checkpoint_save(shardplan_runtime *runtime, const char *path,
                                           const shardplan_checkpoint_options *options,
                                           shardplan_error **error);
/* Fails where that save is known to fail, such as for a lack of space, and writes nothing. */
shardplan_status shardplan_checkpoint_check_save(shardplan_runtime *runtime, const char *path,
                                                 const shardplan_checkpoint_options *options,
                                                 shardplan_error **error);

/* Also takes a file of weights alone, of any float type, and then starts the optimizers afresh.
 * Every rank checks the whole header before a weight changes. Only SHARDPLAN_IO_ERROR may leave
 * the weights partly loaded: a failed read, a wrong checksum, or a value too large for its table.
 */
shardplan_status shardplan_checkpoint_load(shardplan_runtime *runtime, const char *path,
                                           const shardplan_checkpoint_options *options,
                                           shardplan_error **error);
/* The same from several files. Each table or layer comes, with its state, from the last that has
 * it, and then takes the files of changes that follow. Where they come first, changes go to the
 * tables as those were last loaded or saved. */
shardplan_status shardplan_checkpoint_load_weights(shardplan_runtime *runtime,
                                                   const shardplan_weights *weights,
                                                   const shardplan_checkpoint_options *options,
                                                   shardplan_error **error);

/* Fails unless all ranks have opened the same version of a file. Loading tests this by itself. */
shardplan_status shardplan_comm_compare_file(shardplan_comm *comm, const shardplan_tensors *file,
                                             shardplan_error **error);

#ifdef __cplusplus
}
#endif
#endif
