// The time loop of a recurrent layer, in one launch. A tile is WARPS units of some sequences: a warp takes one unit with
// all its gates, and its lanes share each sum. The blocks divide the tiles and meet after each product. A block keeps
// as much of its first tile's weights in shared memory as fits. The state before a step is read from the outputs.
#include "activations.cuh"
#include "team.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
// The sequences that share each load of a weight, and the elements of their states that are staged at a time.
constexpr int MOST_ROWS = 8, STAGED = 512;
// Nanoseconds. On an H100 a step takes 2.5 us for one sequence, and about 0.7 us more for each further one of a tile.
constexpr u64 LEAST_PATIENCE = 200000, PATIENCE_PER_ROW = 700;

enum Kind { SIMPLE, LSTM, PROJECTED_LSTM, GRU_RESET_AFTER, GRU_RESET_BEFORE };
enum Function {
    Sigmoid, Tanh, Relu, Affine, LeakyRelu, ThresholdedRelu, ScaledTanh, HardSigmoid, Elu, Softsign, Softplus
};

constexpr bool IS_LSTM = KIND == LSTM || KIND == PROJECTED_LSTM;
constexpr bool HAS_SECOND_PRODUCT = KIND == PROJECTED_LSTM || KIND == GRU_RESET_BEFORE;
constexpr int GATES = KIND == SIMPLE ? 1 : IS_LSTM ? 4 : 3;
constexpr int FIRST_GATES = KIND == GRU_RESET_BEFORE ? 2 : GATES;

struct Activation { REAL alpha, beta, clip; };

struct Params {
    REAL* result;
    const REAL *gate_inputs, *weights, *state, *memory, *state_bias, *peepholes, *projection;
    const i64* lengths;
    REAL* halfway;  // what the second product multiplies, and then a GRU's update gate: [2, batch, hidden]
    TeamCounters* counters;
    i64 steps;
    i32 batch, hidden, width;
    i32 row_parts, part_rows;
    i32 held;  // weights of each row that lie in shared memory
    i32 reverse, coupled, replaces_nan;
    i32 gates[4];
    Activation activations[3];
    REAL memory_low, memory_high;
};

template <int INDEX> INLINE REAL activate(const Params& p, REAL x) {
    constexpr Function functions[3] = {FUNCTIONS};
    constexpr Function function = functions[INDEX];
    const REAL alpha = p.activations[INDEX].alpha, beta = p.activations[INDEX].beta;
    x = clamp(x, -p.activations[INDEX].clip, p.activations[INDEX].clip);
    switch (function) {
        case Sigmoid: return sigmoid(x);
        case Tanh: return tanh(x);
        case Relu: return maximum(x, REAL(0));
        case Affine: return alpha * x + beta;
        case LeakyRelu: return leaky_relu(x, alpha);
        case ThresholdedRelu: return x > alpha ? x : 0;
        case ScaledTanh: return alpha * tanh(beta * x);
        case HardSigmoid: return clamp(alpha * x + beta, REAL(0), REAL(1));
        case Elu: return x < 0 ? alpha * expm1(x) : x;
        case Softsign: return x / (1 + fabs(x));
        default: return maximum(x, REAL(0)) + log1p(exp(-fabs(x)));
    }
}

// One sequence at one time.
struct Moment {
    const Params& p;
    const i64 time;
    const i32 row;
    const i64 length;

    INLINE Moment(const Params& p, i64 time, i32 row)
        : p(p), time(time), row(row), length(p.lengths ? max(i64(0), min(p.lengths[row], p.steps)) : p.steps) {}

    INLINE bool is_running() const { return time < length; }
    INLINE bool is_first() const { return time == (p.reverse ? length - 1 : 0); }
    INLINE bool is_last() const { return time == (p.reverse ? 0 : length - 1); }
    INLINE REAL* output(i64 at) const { return p.result + (at * p.batch + row) * p.width; }
    INLINE REAL* last_state() const { return output(p.steps); }
    INLINE REAL* memory() const { return p.result + (p.steps + 1) * p.batch * p.width + i64(row) * p.hidden; }
    INLINE REAL* halfway(int part) const { return p.halfway + (i64(part) * p.batch + row) * p.hidden; }
    INLINE const REAL* initial_state() const { return p.state + i64(row) * p.width; }
    INLINE const REAL* initial_memory() const { return p.memory + i64(row) * p.hidden; }
    INLINE const REAL* state() const { return is_first() ? initial_state() : output(p.reverse ? time + 1 : time - 1); }
};

// What a unit's cell reads beside its sums. It is fetched before the product, whose time hides the wait.
struct Operands {
    REAL inputs[GATES];
    REAL before;  // an LSTM's memory, or a GRU's state
    REAL update;
};

template <bool SECOND> INLINE Operands fetch(const Params& p, const Moment& now, i32 unit) {
    Operands operands = {};
    if (!now.is_running() || (SECOND && IS_LSTM)) return operands;
    const REAL* inputs = p.gate_inputs + (now.time * p.batch + now.row) * GATES * p.hidden + unit;
    UNROLL for (int gate = 0; gate < GATES; gate++) operands.inputs[gate] = inputs[i64(p.gates[gate]) * p.hidden];
    if (IS_LSTM) operands.before = __ldcg((now.is_first() ? now.initial_memory() : now.memory()) + unit);
    else if (KIND != SIMPLE) operands.before = __ldcg(now.state() + unit);
    if (SECOND) operands.update = __ldcg(now.halfway(1) + unit);
    return operands;
}

template <bool SECOND> INLINE void apply_cell(const Params& p, const Moment& now, i32 unit, const Operands& operands,
                                              const REAL* sums) {
    constexpr bool ENDS_STEP = SECOND || !HAS_SECOND_PRODUCT;
    if (!now.is_running()) {
        if (ENDS_STEP) now.output(now.time)[unit] = 0;
        if (ENDS_STEP && now.time == 0) now.last_state()[unit] = now.initial_state()[unit];
        if (IS_LSTM && !SECOND && now.time == 0) now.memory()[unit] = now.initial_memory()[unit];
        return;
    }
    const REAL* inputs = operands.inputs;
    const REAL before = operands.before;
    const auto gru_state = [&](REAL sum, REAL update) {
        const REAL proposed = activate<1>(p, sum);
        return proposed + update * (before - proposed);
    };
    REAL fresh;
    if constexpr (KIND == SIMPLE) {
        fresh = activate<0>(p, inputs[0] + sums[0]);
    } else if constexpr (IS_LSTM && SECOND) {
        fresh = sums[0];
    } else if constexpr (IS_LSTM) {
        const auto open = [&](int gate, REAL memory) {
            const REAL peep = p.peepholes ? p.peepholes[i64(gate) * p.hidden + unit] * memory : 0;
            return activate<0>(p, inputs[gate] + sums[gate] + peep);
        };
        const REAL admit = open(0, before), retain = p.coupled ? 1 - admit : open(1, before);
        const REAL mixed = retain * before + admit * activate<1>(p, inputs[3] + sums[3]);
        const REAL memory = p.replaces_nan && mixed != mixed ? p.memory_low : clamp(mixed, p.memory_low, p.memory_high);
        now.memory()[unit] = memory;
        fresh = open(2, memory) * activate<2>(p, memory);
    } else if constexpr (KIND == GRU_RESET_AFTER) {
        const auto biased = [&](int gate) { return sums[gate] + p.state_bias[i64(p.gates[gate]) * p.hidden + unit]; };
        const REAL reset = activate<0>(p, inputs[0] + biased(0));
        fresh = gru_state(inputs[2] + reset * biased(2), activate<0>(p, inputs[1] + biased(1)));
    } else if constexpr (SECOND) {
        fresh = gru_state(inputs[2] + sums[0], operands.update);
    } else {
        now.halfway(1)[unit] = activate<0>(p, inputs[1] + sums[1]);
        fresh = activate<0>(p, inputs[0] + sums[0]) * before;
    }
    (ENDS_STEP ? now.output(now.time) : now.halfway(0))[unit] = fresh;
    if (ENDS_STEP && now.is_last()) now.last_state()[unit] = fresh;
}

// Adds up each row's sums over the warp. Lane `i` is left with those of row `i * ROWS / 32` in the first place.
template <int ROWS, int COUNT> INLINE void sum_over_warp(REAL (&sums)[ROWS][COUNT]) {
    UNROLL for (int distance = 16; distance; distance /= 2) {
        const int half = ROWS * distance / 32;
        const bool is_upper = half && threadIdx.x & distance;
        UNROLL for (int row = 0; row < (half ? half : 1); row++) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                const REAL low = sums[row][i], high = sums[row + half][i];
                sums[row][i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, distance);
            }
        }
    }
}

template <bool SECOND> INLINE const REAL* weights_of(const Params& p, int gate, i32 unit) {
    if (SECOND && IS_LSTM) return p.projection + i64(unit) * p.hidden;
    return p.weights + (i64(p.gates[SECOND ? 2 : gate]) * p.hidden + unit) * p.width;
}

// One product of one step, and the cell after it. `held` is this warp's, as [gate, p.held].
template <bool SECOND, int ROWS> INLINE void multiply(const Params& p, const Team& team, i64 time, const REAL* held,
                                                      REAL (*staged)[STAGED]) {
    constexpr int COUNT = SECOND ? 1 : FIRST_GATES;
    const i32 units = SECOND ? p.width : p.hidden, depth = SECOND ? p.hidden : p.width;
    const i32 lane = threadIdx.x % 32, tiles = (units + WARPS - 1) / WARPS * p.row_parts;
    for (i32 tile = team.seat; tile < tiles; tile += team.members) {
        const i32 wanted_unit = tile / p.row_parts * WARPS + threadIdx.x / 32, unit = min(wanted_unit, units - 1);
        const i32 start = tile % p.row_parts * p.part_rows, end = min(start + p.part_rows, p.batch);
        const i32 held_depth = !SECOND && tile == team.seat ? p.held : 0;
        for (i32 first = start; first < end; first += ROWS) {
            const i32 own_row = first + lane * ROWS / 32;
            const bool finishes = lane % (32 / ROWS) == 0 && own_row < end && unit == wanted_unit;
            const Moment now(p, time, min(own_row, end - 1));
            const Operands operands = finishes ? fetch<SECOND>(p, now, unit) : Operands{};
            REAL sums[ROWS][COUNT] = {};
            for (i32 base = 0; base < depth; base += STAGED) {
                const i32 len = min(depth - base, STAGED);
                REAL fetched[ROWS][STAGED / THREADS];
                UNROLL for (int row = 0; row < ROWS; row++) {
                    const Moment other(p, time, min(first + row, end - 1));
                    const REAL* source = (SECOND ? other.halfway(0) : other.state()) + base + threadIdx.x;
                    UNROLL for (int i = 0; i < STAGED / THREADS; i++) {
                        const bool exists = other.is_running() && i * THREADS + threadIdx.x < len;
                        fetched[row][i] = exists ? __ldcg(source + i * THREADS) : 0;
                    }
                }
                __syncthreads();
                UNROLL for (int row = 0; row < ROWS; row++)
                    UNROLL for (int i = 0; i < STAGED / THREADS; i++)
                        staged[row][i * THREADS + threadIdx.x] = fetched[row][i];
                __syncthreads();
                const auto add = [&](i32 at, auto weight_of) {
                    UNROLL for (int gate = 0; gate < COUNT; gate++) {
                        const REAL weight = weight_of(gate);
                        UNROLL for (int row = 0; row < ROWS; row++)
                            sums[row][gate] = fma(weight, staged[row][at], sums[row][gate]);
                    }
                };
                i32 at = lane;
                _Pragma("unroll 4") for (; at < min(len, held_depth - base); at += 32)
                    add(at, [&](int gate) { return held[gate * p.held + base + at]; });
                _Pragma("unroll 4") for (; at < len; at += 32)
                    add(at, [&](int gate) { return weights_of<SECOND>(p, gate, unit)[base + at]; });
            }
            sum_over_warp(sums);
            if (finishes) apply_cell<SECOND>(p, now, unit, operands, sums[0]);
        }
    }
}

template <int ROWS> INLINE void run(const Params& p, Team& team, const REAL* held, REAL (*staged)[STAGED]) {
    for (i64 step = 0; step < p.steps; step++) {
        const i64 time = p.reverse ? p.steps - 1 - step : step;
        if (step) team.synchronize();
        multiply<false, ROWS>(p, team, time, held, staged);
        if constexpr (HAS_SECOND_PRODUCT) {
            team.synchronize();
            multiply<true, ROWS>(p, team, time, held, staged);
        }
    }
}

KERNEL(THREADS, 2) {
    extern __shared__ REAL all_held[];
    __shared__ REAL staged[MOST_ROWS][STAGED];
    const Turn turn{cue};
    turn.begin();
    // Waiting for about as long as a like loop takes to leave the card beats running with a few blocks.
    Team team(p.counters, LEAST_PATIENCE + p.steps * (p.part_rows + MOST_ROWS) * PATIENCE_PER_ROW);
    if (!team.is_member()) return;
    const i32 warp = threadIdx.x / 32, unit = min(i32(team.seat) / p.row_parts * WARPS + warp, p.hidden - 1);
    REAL* held = all_held + warp * FIRST_GATES * p.held;
    // Each lane later reads only what it has stored itself.
    _Pragma("unroll 4") for (i32 at = threadIdx.x % 32; at < p.held; at += 32)
        UNROLL for (int gate = 0; gate < FIRST_GATES; gate++)
            held[gate * p.held + at] = weights_of<false>(p, gate, unit)[at];
    if (p.part_rows == 1) run<1>(p, team, held, staged);
    else run<MOST_ROWS>(p, team, held, staged);
}
