#include "planner/plan/optimizer.h"

const sp_optimizer_kind sp_optimizer_kinds[] = {
    [SHARDPLAN_SGD] = {.name = "sgd"},
    [SHARDPLAN_ADAGRAD] = {"adagrad", SP_TAKES_EPS | SP_TAKES_ACCUMULATOR,
                           .state = {{.name = "sum"}}, .leaner = SHARDPLAN_ROWWISE_ADAGRAD},
    [SHARDPLAN_ROWWISE_ADAGRAD] = {"rowwise_adagrad", SP_TAKES_EPS | SP_TAKES_ACCUMULATOR,
                                   .state = {{"sum", .per_row = true}}, .needs_whole_rows = true,
                                   .for_layers = SHARDPLAN_ADAGRAD},
    [SHARDPLAN_ADAM] = {"adam", SP_TAKES_EPS | SP_TAKES_BETAS,
                        .state = {{.name = "exp_avg"}, {.name = "exp_avg_sq"}},
                        .needs_step_count = true, .leaner = SHARDPLAN_ROWWISE_ADAGRAD},
    [SHARDPLAN_ROWWISE_ADAM] = {"rowwise_adam", SP_TAKES_EPS | SP_TAKES_BETAS,
                                .state = {{.name = "exp_avg"}, {"exp_avg_sq", .per_row = true}},
                                .needs_whole_rows = true, .needs_step_count = true,
                                .for_layers = SHARDPLAN_ADAM, .leaner = SHARDPLAN_ROWWISE_ADAGRAD},
};
const int sp_optimizer_kind_count = SP_COUNT(sp_optimizer_kinds);
