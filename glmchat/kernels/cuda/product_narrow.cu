// Products of quantised weights with a few tokens, which are bound by reading the weights.
// A block takes 16 weight rows, and its warps share out the columns. Tensor cores make eight
// tokens as cheap as one, and keep each token's sum apart from its neighbours'.
#include "jobs.cuh"

constexpr int PAIRS = 8, MAX_WARPS = 8;
#ifndef N_STEPS
#define N_STEPS 4
#endif
#ifndef N_BLOCKS
#define N_BLOCKS 3
#endif
constexpr int STEPS = N_STEPS;  // loads in flight for each row and lane

INLINE uint4 load_eight(const Bf16* x) { return *(const uint4*)x; }

INLINE uint4 load_eight(const float* x) {
  float4 a = *(const float4*)x, b = *(const float4*)(x + 4);
  return {bf16_pair(a.x, a.y), bf16_pair(a.z, a.w), bf16_pair(b.x, b.y), bf16_pair(b.z, b.w)};
}

// What one lane holds of a warp's 16 rows by SPAN columns.
template <Format F>
struct Batch {
  static constexpr int COLUMNS = lane_columns(F), STEP = 4 * COLUMNS, SPAN = STEPS * STEP;
  Chunk<F, COLUMNS> chunks[STEPS][2];

  INLINE void load(const WeightRow<F> (&rows)[2], int at, int columns) {
#pragma unroll
    for (int s = 0; s < STEPS; s++)
#pragma unroll
      for (int side = 0; side < 2; side++) {
        chunks[s][side].scale_bits = 0;
        if (at + s * STEP < columns) chunks[s][side] = rows[side].template load<COLUMNS>(at, s * STEP);
      }
    __syncwarp();  // keeps all the loads ahead of the arithmetic
  }

  template <class X, int OCTETS>
  INLINE void multiply(const X* (&inputs)[OCTETS], int at, int columns, float4 (&sums)[OCTETS]) {
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      int column = min(at + s * STEP, columns - COLUMNS);  // past the end, the scales are zero
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++) {
        uint4 low = mma_operand(chunks[s][0], chunks[s][1], 2 * i);
        uint4 high = mma_operand(chunks[s][0], chunks[s][1], 2 * i + 1);
#pragma unroll
        for (int o = 0; o < OCTETS; o++) {
          uint4 x = load_eight(inputs[o] + column + 8 * i);
          mma_bf16(sums[o], low, x.x, x.y);
          mma_bf16(sums[o], high, x.z, x.w);
        }
      }
    }
  }
};

template <Format F, class Job, bool IS_GATED, class X, int TOKENS>
__global__ void __launch_bounds__(32 * MAX_WARPS, N_BLOCKS) product_narrow(const __grid_constant__ Job job) {
  constexpr int OCTETS = TOKENS / 8;
  __shared__ float4 partial[MAX_WARPS][OCTETS][32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  int pair = lane / 4, quarter = lane % 4;

  let_next_kernel_start();
  if (!Job::HAS_FIXED_WEIGHTS) await_earlier_kernels();
  auto tile = job.template tile<Tile<F, IS_GATED, X>, PAIRS, TOKENS>(blockIdx.x, blockIdx.y);
  if (!tile.tokens) return;
  WeightRow<F> rows[2] = {tile.weight_row(pair, 0), tile.weight_row(pair, 1)};
  Batch<F> batch = {};
  int columns = tile.layout.columns, start = warp * batch.SPAN, offset = quarter * batch.COLUMNS;
  batch.load(rows, start + offset, columns);
#ifdef AHEAD
  if (Job::HAS_FIXED_WEIGHTS)
    for (int b = 1; b <= AHEAD; b++) {
      int at = start + b * warps * batch.SPAN + quarter / 2 * batch.SPAN / 2;
      if (at < columns) prefetch_to_l2((quarter % 2 ? rows[1].codes : rows[0].codes) + at * code_bits(F) / 8);
    }
#endif
  if (Job::HAS_FIXED_WEIGHTS) await_earlier_kernels();

  const X* inputs[OCTETS];
#pragma unroll
  for (int o = 0; o < OCTETS; o++) inputs[o] = tile.input(tile.out_row(8 * o + lane / 4));
  float4 sums[OCTETS] = {};
#pragma unroll 1
  while (true) {
    batch.multiply(inputs, start + offset, columns, sums);
    start += warps * batch.SPAN;
    if (start >= columns) break;
    batch.load(rows, start + offset, columns);
  }

#pragma unroll
  for (int o = 0; o < OCTETS; o++) partial[warp][o][lane] = sums[o];
  __syncthreads();
  for (int o = warp; o < OCTETS; o += warps) {
    int token = 8 * o + 2 * quarter;
    if (token >= tile.tokens) return;
    float4 sum = {};
#pragma unroll 1
    for (int w = 0; w < warps; w++) {
      float4 part = partial[w][o][lane];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    float2 gains = tile.gains();
    tile.template store<Bf16>(tile.out_row(token), pair, sum.x * gains.x, sum.z * gains.y);
    if (token + 1 < tile.tokens)
      tile.template store<Bf16>(tile.out_row(token + 1), pair, sum.y * gains.x, sum.w * gains.y);
  }
}
