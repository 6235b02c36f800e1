/* A small model of every kind of table, on one rank: training it, and looking it up in a runtime
 * and in a served model. */
#ifndef SP_TESTS_SERVE_RIG_H
#define SP_TESTS_SERVE_RIG_H

#include "tests/support/folder.h"
#include "tests/support/testing.h"

#include <shardplan/checkpoint.h>
#include <shardplan/serve.h>

/* Each table has one feature, and they are in the order of their names. */
enum { FEATURES = 8, BAGS = 12, MOST_IDS = 4 * BAGS, WIDTH = 7, ROWS = 60 };

typedef struct {
    int64_t ids[FEATURES][MOST_IDS], offsets[FEATURES][BAGS + 1];
    float weights[FEATURES][MOST_IDS];
} bags;

typedef struct {
    float values[FEATURES][MOST_IDS][WIDTH];
} results;

typedef struct {
    shardplan_input features[FEATURES];
    shardplan_matrix matrices[FEATURES];
    shardplan_inputs inputs;
    shardplan_matrices outputs;
} request;

/* NULL gives the trainer's plan; a dtype, that of a copy for lookups. */
shardplan_plan *make_plan(const char *dtype);
shardplan_runtime *make_runtime(const char *dtype, uint64_t seed);

bags draw_bags(uint64_t seed);
void make_request(request *out, const bags *in, results *values);

void train(shardplan_runtime *runtime, uint64_t seed);
results look_up(shardplan_runtime *runtime, uint64_t seed);
results serve(const shardplan_model *model, uint64_t seed);
bool are_close(const results *a, const results *b);

void save(shardplan_runtime *runtime, const char *path);
void save_changes(shardplan_runtime *runtime, const char *path);
void load(shardplan_runtime *runtime, const char *path);
shardplan_model *open_model(const char *path);
void apply(shardplan_model *model, const char *path);

/* Free it. */
char *read_file(const char *path, size_t *bytes);
void write_file(const char *path, const char *data, size_t bytes);
void assert_same_files(const char *first, const char *second);

#endif
