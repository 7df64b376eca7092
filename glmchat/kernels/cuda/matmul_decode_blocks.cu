// matmul_decode for GGUF's block formats. At two or three bits a weight, decoding takes longer than
// reading, so the loop is written for few instructions and few reads of shared memory.
#include "matmul.cuh"

constexpr int PAIRS = 8, MAX_WARPS = 8, MIN_BLOCKS = 3;  // the last two allow 80 registers

// Adds up this warp's share of the columns, SPAN at a time, through shared memory: 16 rows at
// `weights`, and then the activations. Returns to lane t the row of `out` for token t.
template <Format F, class T>
INLINE int accumulate(const T& tile, u32 weights, float4& sums) {
  constexpr int STEP = 128, SPAN = block_bytes<F>(256) < 128 ? 512 : 256;
  constexpr int TOKEN_BYTES = 2 * SPAN + 64;  // the padding puts two tokens in different banks
  using Row = StagedRow<F, SPAN>;
  int lane = threadIdx.x % 32, pair = lane / 4, start = threadIdx.x / 32 * SPAN;
  int columns_left = tile.layout.columns - start, stride = blockDim.x / 32 * SPAN;
  u32 activations = weights + 16 * Row::SIZE;
  Row rows[2] = {{tile.weight_row(pair, 0), start, weights + pair * Row::SIZE},
                 {tile.weight_row(pair, 1), start, weights + (8 + pair) * Row::SIZE}};
  start_copying_codebook<F>();
  if (has_codebook(F)) commit_copies();  // so that they can be waited for without the weights
  for (Row& row : rows) row.start_copying(columns_left, stride);
  int own_out_row = tile.out_row(lane);
  const Bf16* input = tile.input(own_out_row) + start;
  // A step's 4 x 4 pieces of activations are transposed, so that a row's lanes read neighbours.
  u32 own_target = kept(activations + 16 * ((lane & 16) + lane % 4 * 4 + lane / 4 % 4));
  u32 own_source = kept(activations + pair * TOKEN_BYTES + lane % 4 * 16);
  uint4 x[4] = {};  // lanes of absent tokens read nothing

  begin_kernel();
  if (has_codebook(F)) {
    wait_for_copies<0>();
    __syncthreads();
  }
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (int token = 0; token < tile.tokens; token++) {
      const Bf16* source = (const Bf16*)__shfl_sync(ALL_LANES, u64(input), token) + 8 * lane;
#pragma unroll
      for (int at = 0; at < SPAN; at += 256)
        copy_cached_async(at_shared_address<uint4>(own_target + token * TOKEN_BYTES + 2 * at),
                          source + at, at + 8 * lane < columns_left);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int s = 0; s < SPAN / STEP; s++) {
      if (s == 2 && s * STEP >= columns_left) break;
      if (pair < tile.tokens)
#pragma unroll
        for (int i = 0; i < 4; i++) x[i] = at_shared_address<uint4>(own_source)[16 * s + 4 * i];
      auto first = rows[0].chunk(s), second = rows[1].chunk(s);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        uint4 low = mma_operand(first, second, 2 * i), high = mma_operand(first, second, 2 * i + 1);
        mma_bf16(sums, low, x[i].x, x[i].y);
        mma_bf16(sums, high, x[i].z, x[i].w);
      }
    }
    __syncwarp();
    columns_left -= stride, input += stride;
    if (columns_left <= 0) return own_out_row;
    for (Row& row : rows) row.start_copying(columns_left, stride);
  }
}

// Each warp has `warp_pieces` of shared memory, first for its operands and then for its sums.
template <Format F, class Problem, bool IS_GATED, int TOKENS>
__global__ void __launch_bounds__(32 * MAX_WARPS, MIN_BLOCKS)
    matmul_decode_blocks(const __grid_constant__ Problem problem, int warp_pieces) {
  static_assert(TOKENS == 8);
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  auto tile =
      problem.template tile<MatmulTile<F, IS_GATED, Bf16>, PAIRS, TOKENS>(blockIdx.x, blockIdx.y);
  if (!tile.tokens) return begin_kernel();
  float4* shared = (float4*)dynamic_shared();
  float4 sums = {};
  int own_out_row = accumulate<F>(tile, shared_address(shared + warp * warp_pieces), sums);

  if (warp) shared[warp * warp_pieces + lane] = sums;
  __syncthreads();
  if (warp) return;
#pragma unroll 2
  for (int w = 1; w < blockDim.x / 32; w++) add(sums, shared[w * warp_pieces + lane]);
  float2 output_scales = tile.output_scales();
#pragma unroll
  for (int i = 0; i < 2; i++) {
    int token = lane % 4 * 2 + i, out_row = __shfl_sync(ALL_LANES, own_out_row, token);
    if (token < tile.tokens) tile.store(out_row, lane / 4, of_column(sums, i), output_scales);
  }
}
