/* The time of the dense layers' schedule on rank 0, which has the largest piece of each tensor. */
#include "planner/cost/dense.h"

#include "planner/spmd/lower.h"
#include "planner/spmd/moves.h"

typedef struct {
    const shardplan_plan *plan;
    const double *unit;
    sp_schedule schedule;
} timer;

static double elements(const timer *run, int value)
{
    return value ? (double)sp_largest_piece(&run->schedule, value) : 0;
}

/* Of the group of ranks along these axes, those on rank 0's host. */
static int group_on_host(const shardplan_plan *plan, unsigned axes)
{
    const int model = plan->dense.mesh_model, local = plan->local_size;
    if (axes == 1U << SP_MODEL_AXIS)
        return SP_MIN(model, local);
    return axes == 1U << SP_DATA_AXIS ? (int)sp_divide_up(local, model) : local;
}

static double collective_seconds(const timer *run, unsigned axes, const sp_traffic *traffic)
{
    const int ranks = sp_group_size(&run->schedule.mesh, axes);
    const int near = group_on_host(run->plan, axes);
    const double link =
        (near - 1) * run->unit[SP_HOST_BYTE] + (ranks - near) * run->unit[SP_NETWORK_BYTE];
    return (double)traffic->collectives * sp_latency_seconds(run->unit, ranks, near) +
           (double)traffic->sent_bytes * link / SP_MAX(ranks - 1, 1);
}

static double gemm_flops(const timer *run, const sp_instruction *at)
{
    const sp_piece out = sp_piece_of(sp_tensor_of(&run->schedule, at->out), &run->schedule.mesh);
    return 2 * elements(run, at->in[0]) * (double)out.sizes[out.dims - 1];
}

static double update_seconds(const timer *run, const sp_instruction *at)
{
    const shardplan_optimizer_type type = run->plan->optimizer.type;
    const shardplan_optimizer_type stand_in = sp_optimizer_kinds[type].for_layers;
    const double state = (double)sp_state_bytes_of(stand_in ? stand_in : type).per_element;
    return elements(run, at->in[0]) * ((sizeof(float) + state) * run->unit[SP_UPDATED_BYTE] +
                                       sizeof(float) * run->unit[SP_COPIED_BYTE]);
}

static double instruction_seconds(const timer *run, const sp_instruction *at)
{
    const double *unit = run->unit;
    if (at->action == SP_UPDATE)
        return unit[SP_LAUNCH] + update_seconds(run, at);
    if (at->action == SP_GEMM || at->action == SP_MAP || at->action == SP_FOLD) {
        double floats = elements(run, at->out);
        for (int k = 0; k < SP_MAX_OPERANDS; k++)
            floats += elements(run, at->in[k]);
        return unit[SP_LAUNCH] + floats * sizeof(float) * unit[SP_COPIED_BYTE] +
               (at->action == SP_GEMM ? gemm_flops(run, at) * unit[SP_GEMM_FLOP] : 0);
    }
    sp_traffic traffic = {0};
    sp_count_traffic(&run->schedule, at, &run->schedule.mesh, &traffic);
    const double copying =
        unit[SP_LAUNCH] + 2 * (double)traffic.copied_bytes * unit[SP_COPIED_BYTE];
    return (traffic.copied_bytes > 0 ? copying : 0) + collective_seconds(run, at->axes, &traffic);
}

static bool time_layers(const sp_hardware *hardware, sp_model *out)
{
    const shardplan_plan *plan = out->plan;
    if (plan->dense.layer_count == 0)
        return true;
    timer run = {.plan = plan, .unit = hardware->seconds};
    const sp_batch_form form = sp_planned_batch(plan, true);
    const bool lowered = sp_lower_layers(&run.schedule, &plan->dense, &form);
    if (lowered)
        sp_simplify(&run.schedule, SP_FORWARD_SLOTS);
    for (size_t i = 0; lowered && i < run.schedule.count; i++) {
        const sp_instruction *at = &run.schedule.instructions[i];
        out->dense_seconds[at->backward] += instruction_seconds(&run, at);
    }
    sp_schedule_destroy(&run.schedule);
    return lowered;
}

bool sp_tally_step(const shardplan_plan *plan, const sp_hardware *hardware, sp_model *model,
                   sp_tally *tally)
{
    *model = sp_model_of(plan, hardware);
    *tally = (sp_tally){0};
    return time_layers(hardware, model) && sp_tally_plan(model, tally);
}
