/* The one rule of each optimizer, and a thread's part in applying it to a row. */
#ifndef SP_KERNELS_CUDA_RULES_CUH
#define SP_KERNELS_CUDA_RULES_CUH

#include "base/half.h"
#include "base/random.h"
#include "kernels/cuda/rows.cuh"

#include <math.h>

namespace sp
{

/* A rule has so many state arrays with a number per element, and then perhaps one with a number per
 * row, which advances by the row's mean of g^2 and whose root divides the rate.
 * direction() advances an element's state, and gives what the rate multiplies. */
struct Sgd {
    static constexpr int element_states = 0;
    static constexpr bool has_row_state = false;

    static SP_DEVICE float direction(const sp_rule &, float g, float &, float &)
    {
        return g;
    }
};

struct Adagrad : Sgd {
    static constexpr int element_states = 1;

    static SP_DEVICE float direction(const sp_rule &rule, float g, float &squares, float &)
    {
        squares += g * g;
        return g / (sqrtf(squares) + rule.eps);
    }
};

struct RowwiseAdagrad : Sgd {
    static constexpr bool has_row_state = true;

    static SP_DEVICE float advance(const sp_rule &, float state, float mean_square)
    {
        return state + mean_square;
    }
};

struct Adam : Sgd {
    static constexpr int element_states = 2;

    static SP_DEVICE float direction(const sp_rule &rule, float g, float &mean, float &squares)
    {
        mean += rule.decay1 * (g - mean);
        squares += rule.decay2 * (g * g - squares);
        return mean / (sqrtf(squares) + rule.eps);
    }
};

struct RowwiseAdam : RowwiseAdagrad {
    static constexpr int element_states = 1;

    static SP_DEVICE float direction(const sp_rule &rule, float g, float &mean, float &)
    {
        return mean += rule.decay1 * (g - mean);
    }

    static SP_DEVICE float advance(const sp_rule &rule, float state, float mean_square)
    {
        return state + rule.decay2 * (mean_square - state);
    }
};

/* Calls use(rule), on the host. */
template <class Function> void with_rule(shardplan_optimizer_type type, Function use)
{
    switch (type) {
    case SHARDPLAN_NO_OPTIMIZER:
        return;
    case SHARDPLAN_SGD:
        return use(Sgd{});
    case SHARDPLAN_ADAGRAD:
        return use(Adagrad{});
    case SHARDPLAN_ROWWISE_ADAGRAD:
        return use(RowwiseAdagrad{});
    case SHARDPLAN_ADAM:
        return use(Adam{});
    case SHARDPLAN_ROWWISE_ADAM:
        return use(RowwiseAdam{});
    }
}

/* Calls use(type, rule) once for each type whose bit is set. */
template <class Function> void for_rules(uint32_t types, Function use)
{
    for (; types != 0; types &= types - 1) {
        const auto type = static_cast<shardplan_optimizer_type>(__builtin_ctz(types));
        with_rule(type, [&](auto rule) { use(type, rule); });
    }
}

/* Whether a cell's rows and state move 4 columns at a time. */
inline bool is_whole(const sp_cell &cell)
{
    return has_units_of(cell, 4) && is_aligned(cell.state[0], 16) && is_aligned(cell.state[1], 16);
}

/* Advances a row's own state from `before`, and gives the row's rate. One thread `writes`. */
template <class Rule>
SP_DEVICE float rate_of_row(const sp_cell &cell, const sp_rule &rule, uint32_t row, float before,
                            float squares, bool writes)
{
    if constexpr (Rule::has_row_state) {
        const float state = Rule::advance(rule, before, squares / rule.row_width);
        if (writes)
            cell.state[Rule::element_states][row] = state;
        return rule.rate / (sqrtf(state) + rule.eps);
    } else {
        return rule.rate;
    }
}

/* 4 columns of a row with their state. Loading is a step of its own, so that many can be on their
 * way at once. */
template <class Rule, bool Whole> struct RowPiece {
    Stored weights = {};
    Floats states[2] = {};

    SP_DEVICE void load_states(const sp_cell &cell, uint32_t row, Columns columns)
    {
#pragma unroll
        for (int s = 0; s < Rule::element_states; s++)
            states[s] = load<Whole, false>(cell.state[s] + size_t{row} * cell.width, columns);
    }

    /* The rule's g, from the summed gradient. */
    SP_DEVICE Floats g_of(const sp_cell &cell, const sp_rule &rule, const Floats &sum) const
    {
        Floats g = times(sum, rule.scale);
        if (rule.decay != 0)
            add(g, Quad<Whole>::decode(cell, weights), rule.decay);
        return g;
    }

    SP_DEVICE void update(const sp_cell &cell, const sp_rule &rule, uint32_t row, Columns columns,
                          const Floats &g, float rate)
    {
        Floats step, updated = Quad<Whole>::decode(cell, weights);
#pragma unroll
        for (int i = 0; i < 4; i++)
            step.at[i] = Rule::direction(rule, g.at[i], states[0].at[i], states[1].at[i]);
        if (rule.shrink != 0)
            add(updated, updated, -rule.shrink);
        add(updated, step, -rate);
        if (rule.rounding_key) {
            const uint64_t key = sp_row_rounding_key(&rule, row);
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                updated.at[i] = sp_round_at_random(
                    updated.at[i], cell.dtype == SHARDPLAN_FP16,
                    sp_rounding_bits(key,
                                     static_cast<uint32_t>(rule.first_column) + columns.first + i));
        }
        Quad<Whole>::store(cell, row, columns, updated);
#pragma unroll
        for (int s = 0; s < Rule::element_states; s++)
            store<Whole>(cell.state[s] + size_t{row} * cell.width, columns, states[s]);
    }
};

} // namespace sp
#endif
