/* Fitting a profile to timings. On evenly loaded ranks a stage's time is linear in the profile, so
 * this is least squares, on errors relative to the timings, for each of a few warm factors. */
#include "base/alloc.h"
#include "base/sized.h"
#include "planner/cost/dense.h"

#include <shardplan/explain.h>

#include <math.h>
#include <string.h>

enum { SWEEPS = 5000, REFITS = 2 };
/* Holds what the timings leave open near the built-in profile. */
#define PULL 1e-2
#define LEAST_FACTOR 0.01
/* A stage's error is measured against its own time and this part of its step's. */
#define STEP_PART 0.1

/* One stage of one plan. */
typedef struct {
    double parts[SP_UNIT_COUNT]; /* its time under the built-in profile, by unit */
    double seconds;
} equation;

static int find_stage(const char *name)
{
    /* The model counts these with their neighbours. */
    static const struct {
        const char *name;
        sp_cost_stage stage;
    } merged[] = {
        {"check", SP_COST_ROUTE}, {"renorm", SP_COST_POOL}, {"weight_gradients", SP_COST_UPDATE}};
    for (int stage = 0; name && stage < SP_STAGES; stage++) {
        if (strcmp(name, sp_cost_stage_name(stage)) == 0)
            return stage;
        if ((size_t)stage < SP_COUNT(merged) && strcmp(name, merged[stage].name) == 0)
            return (int)merged[stage].stage;
    }
    return -1;
}

static bool split_by_unit(const shardplan_plan *plan, const sp_hardware *built_in, equation *stages)
{
    bool done = true;
    for (int unit = 0; done && unit < SP_UNIT_COUNT; unit++) {
        sp_hardware alone = *built_in;
        memset(alone.seconds, 0, sizeof alone.seconds);
        alone.seconds[unit] = built_in->seconds[unit];
        sp_model model;
        sp_tally tally;
        done = sp_tally_step(plan, &alone, &model, &tally);
        if (done) {
            const sp_balance balance = sp_tally_balance(&tally);
            const sp_cost common = sp_tally_common(&tally);
            for (int stage = 0; stage < SP_STAGES; stage++)
                stages[stage].parts[unit] =
                    common.seconds[stage] + (stage < SP_SHARD_STAGES ? balance.peak[stage] : 0);
        }
        free(tally.ranks);
    }
    return done;
}

/* The products of the equations' terms. The last row and column are for the measured time. */
typedef double normal_matrix[SP_UNIT_COUNT + 1][SP_UNIT_COUNT + 1];

/* What a stage's error is relative to. Its timing alone would give the quick side of noise more
 * weight than the slow, so the last fit, if there is one, has an equal say. */
static double typical_seconds(const equation *e, const double *factors)
{
    double fitted = 0;
    for (int i = 0; factors && i < SP_UNIT_COUNT; i++)
        fitted += factors[i] * e->parts[i];
    return factors ? (fitted + e->seconds) / 2 : e->seconds;
}

static void add_equations(const equation *stages, const double *factors, normal_matrix normal)
{
    double step = 0;
    for (int stage = 0; stage < SP_STAGES; stage++)
        step += stages[stage].seconds > 0 ? typical_seconds(&stages[stage], factors) : 0;
    for (const equation *e = stages; e < stages + SP_STAGES; e++) {
        const double scale = typical_seconds(e, factors) + STEP_PART * step;
        for (int i = 0; e->seconds > 0 && i <= SP_UNIT_COUNT; i++) {
            for (int j = 0; j <= SP_UNIT_COUNT; j++)
                normal[i][j] += (i < SP_UNIT_COUNT ? e->parts[i] : e->seconds) *
                                (j < SP_UNIT_COUNT ? e->parts[j] : e->seconds) / (scale * scale);
        }
    }
}

/* Finds each unit's factor on its built-in time by coordinate descent, which keeps it positive.
 * Returns the sum of squared errors. */
static double solve(normal_matrix normal, double *factors)
{
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
        for (int i = 0; i < SP_UNIT_COUNT; i++) {
            /* Weaker as a factor grows, so that it weighs ratios. */
            const double pull = PULL / SP_MAX(factors[i] * factors[i], 1);
            double rest = normal[i][SP_UNIT_COUNT] + pull;
            for (int j = 0; j < SP_UNIT_COUNT; j++)
                rest -= j == i ? 0 : normal[i][j] * factors[j];
            factors[i] = SP_MAX(rest / (normal[i][i] + pull), LEAST_FACTOR);
        }
    }
    double misfit = normal[SP_UNIT_COUNT][SP_UNIT_COUNT];
    for (int i = 0; i < SP_UNIT_COUNT; i++) {
        misfit -= 2 * factors[i] * normal[i][SP_UNIT_COUNT];
        for (int j = 0; j < SP_UNIT_COUNT; j++)
            misfit += factors[i] * normal[i][j] * factors[j];
    }
    return misfit;
}

static shardplan_status read_timings(const void *theirs, size_t count, size_t element_size,
                                     shardplan_timing *timings, shardplan_error **error)
{
    for (size_t i = 0; i < count; i++) {
        shardplan_timing *timing = &timings[i];
        const shardplan_status status =
            sp_read_element(timing, sizeof *timing, (const char *)theirs + i * element_size,
                            element_size, "a timing", error);
        if (status != SHARDPLAN_OK)
            return status;
        if (!timing->plan || timing->plan->device != timings[0].plan->device ||
            find_stage(timing->stage) < 0 || !isfinite(timing->seconds) || timing->seconds < 0)
            return sp_fail(
                error, SHARDPLAN_INVALID,
                "timings[%zu] has stage \"%s\" and %g seconds; it needs a plan on the first "
                "one's device, a stage of the step, and a time of 0 or more",
                i, timing->stage ? timing->stage : "", timing->seconds);
    }
    return SHARDPLAN_OK;
}

/* Sums the timings of plan timings[first] by stage. False if an earlier timing has that plan. */
static bool sum_timings(const shardplan_timing *timings, size_t count, size_t first,
                        equation *stages)
{
    for (size_t i = 0; i < count; i++) {
        const int stage =
            timings[i].plan == timings[first].plan ? find_stage(timings[i].stage) : -1;
        if (stage < 0)
            continue;
        if (i < first)
            return false;
        stages[stage].seconds += timings[i].seconds;
    }
    return true;
}

/* Fits the times of `hardware`, and keeps the rest. False if memory runs out. */
static bool fit_times(const shardplan_timing *timings, size_t count, sp_hardware *hardware,
                      double *misfit)
{
    /* A plan's equations lie at the index of its first timing; the others stay empty. */
    equation *equations = SP_NEW(equation, count * SP_STAGES);
    bool done = equations != NULL;
    for (size_t first = 0; done && first < count; first++) {
        equation *stages = equations + first * SP_STAGES;
        if (sum_timings(timings, count, first, stages))
            done = split_by_unit(timings[first].plan, hardware, stages);
    }
    double factors[SP_UNIT_COUNT];
    for (int i = 0; i < SP_UNIT_COUNT; i++)
        factors[i] = 1;
    for (int round = 0; done && round <= REFITS; round++) {
        normal_matrix normal = {0};
        for (size_t first = 0; first < count; first++)
            add_equations(equations + first * SP_STAGES, round > 0 ? factors : NULL, normal);
        *misfit = solve(normal, factors);
    }
    for (int i = 0; i < SP_UNIT_COUNT; i++)
        hardware->seconds[i] *= factors[i];
    free(equations);
    return done;
}

static shardplan_status fit(const shardplan_timing *timings, size_t count, char **text,
                            shardplan_error **error)
{
    static const double warm_factors[] = {0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 1};
    const sp_hardware built_in = sp_default_hardware(timings[0].plan->device);
    sp_hardware hardware = built_in;
    double least = INFINITY;
    for (size_t i = 0; i < SP_COUNT(warm_factors); i++) {
        sp_hardware trial = built_in;
        trial.warm_factor = warm_factors[i];
        double misfit;
        if (!fit_times(timings, count, &trial, &misfit))
            return sp_out_of_memory(error, "the profile");
        misfit += PULL * fabs(trial.warm_factor - built_in.warm_factor);
        if (misfit < least) {
            least = misfit;
            hardware = trial;
        }
    }
    sp_text out = {0};
    sp_write_hardware(&out, &hardware,
                      "Fitted to measured times; what they do not show is built in.");
    return sp_hand_over(&out, "a text", text, error);
}

shardplan_status shardplan_fit_hardware(const shardplan_timing *timings, size_t count,
                                        size_t element_size, char **text, shardplan_error **error)
{
    *text = NULL;
    if (!timings || count == 0)
        return sp_fail(error, SHARDPLAN_INVALID, "there are no timings to fit a profile to");
    shardplan_timing *copies = SP_NEW(shardplan_timing, count);
    shardplan_status status = copies ? read_timings(timings, count, element_size, copies, error)
                                     : sp_out_of_memory(error, "the profile");
    if (status == SHARDPLAN_OK)
        status = fit(copies, count, text, error);
    free(copies);
    return status;
}
