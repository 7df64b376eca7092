// Attention on tensor cores, over a float16 cache.
//
// A block is (32, PARTS, TEAMS). A team of PARTS warps takes 16 heads. Each of its warps scores
// its own part of the key's width, the team adds those up, and each warp then sums its own part of
// the value's width. All teams read the same tile of keys from shared memory.
#include "attention.cuh"

// TILE_KEYS cached rows in 16-byte pieces. The odd row length keeps loads off each other's banks.
template <int KEY, int VALUE>
struct KeyTile {
  static constexpr int VALUE_START = KEY == VALUE ? KEY / 8 : 0;
  static constexpr int PIECES = KEY / 8 + VALUE_START;
  uint4 pieces[TILE_KEYS][PIECES + 1];

  // Copies every LANES-th piece of one key, and of its value.
  template <int LANES>
  INLINE void start_loading(int key, int first, const Half* k, const Half* v) {
#pragma unroll
    for (int i = 0; i < KEY / 8; i += LANES) {
      if (KEY / 8 % LANES && first + i >= KEY / 8) break;
      start_copy(&pieces[key][first] + i, k + 8 * first + 8 * i);
      if (VALUE_START) start_copy(&pieces[key][first] + VALUE_START + i, v + 8 * first + 8 * i);
    }
    commit_copies();
  }

  template <int STEPS>
  INLINE void score(const uint4 (&q)[STEPS], float4 (&scores)[4]) const {
    int lane = threadIdx.x, key = lane / 16 * 8 + lane % 8;
    int piece = 2 * threadIdx.y + lane / 8 % 2;
#pragma unroll
    for (int s = 0; s < STEPS; s++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        uint4 k = load_blocks(&pieces[16 * half + key][piece + KEY / 8 / STEPS * s]);
        mma_half(scores[2 * half], q[s], k.x, k.y);
        mma_half(scores[2 * half + 1], q[s], k.z, k.w);
      }
  }

  template <int OCTETS>
  INLINE void add_values(const float4 (&weights)[4], float4 (&sums)[OCTETS]) const {
    int lane = threadIdx.x, piece = VALUE_START + OCTETS * threadIdx.y + lane / 16;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float4 low = weights[2 * half], high = weights[2 * half + 1];
      uint4 a = {half_pair(low.x, low.y), half_pair(low.z, low.w), half_pair(high.x, high.y),
                 half_pair(high.z, high.w)};
#pragma unroll
      for (int o = 0; o < OCTETS; o += 2) {
        uint4 v = load_blocks_transposed(&pieces[16 * half + lane % 16][piece + o]);
        mma_half(sums[o], a, v.x, v.y);
        mma_half(sums[o + 1], a, v.z, v.w);
      }
    }
  }
};

// The running softmax of a lane's two heads: x is head g of the team's, and y is head g + 8.
struct Softmax {
  float2 peak = {LOWEST, LOWEST}, total = {0, 0};

  // Turns the first `count` scores into weights, and rescales the sums to match.
  template <int OCTETS>
  INLINE void update(float4 (&scores)[4], int count, float4 (&sums)[OCTETS]) {
    float2 top = peak;
#pragma unroll
    for (int o = 0; o < 4; o++) {
      float4& s = scores[o];
      int key = 8 * o + threadIdx.x % 4 * 2;
      if (key >= count) s.x = s.z = LOWEST;
      if (key + 1 >= count) s.y = s.w = LOWEST;
      top = {fmaxf(top.x, fmaxf(s.x, s.y)), fmaxf(top.y, fmaxf(s.z, s.w))};
    }
    top = {warp_max<1, 4>(top.x), warp_max<1, 4>(top.y)};
    if (__any_sync(ALL_LANES, top.x > peak.x || top.y > peak.y)) {
      float2 kept = {exp2f(peak.x - top.x), exp2f(peak.y - top.y)};
      peak = top, total.x *= kept.x, total.y *= kept.y;
#pragma unroll
      for (float4& sum : sums) sum.x *= kept.x, sum.y *= kept.x, sum.z *= kept.y, sum.w *= kept.y;
    }
#pragma unroll
    for (float4& s : scores) {
      s = {exp2f(s.x - peak.x), exp2f(s.y - peak.x), exp2f(s.z - peak.y), exp2f(s.w - peak.y)};
      total.x += s.x + s.y, total.y += s.z + s.w;
    }
  }
};

template <int PARTS>
INLINE void add_up_parts(float4 (*exchange)[4][32], float4 (&scores)[4]) {
#pragma unroll
  for (int o = 0; o < 4; o++) exchange[threadIdx.y][o][threadIdx.x] = scores[o];
  __syncthreads();
#pragma unroll
  for (int other = 1; other < PARTS; other++)
#pragma unroll
    for (int o = 0; o < 4; o++) add(scores[o], exchange[threadIdx.y ^ other][o][threadIdx.x]);
}

// Part p takes every PARTS-th run of 16 values, from the p-th.
template <int VALUE, int PARTS, int STEPS>
INLINE void load_queries(const Attention& job, u64 low, u64 high, uint4 (&q)[STEPS]) {
  int first = 16 * threadIdx.y + threadIdx.x % 4 * 2;
  auto pair = [&](u64 head, int i) {
    const float* start =
        i < VALUE ? job.q + head * VALUE : job.q_tail + head * job.tail_stride - VALUE;
    float2 values = *(const float2*)(start + first + i);
    return half_pair(values.x * job.scale, values.y * job.scale);
  };
#pragma unroll
  for (int s = 0, i = 0; s < STEPS; s++, i += 16 * PARTS)
    q[s] = {pair(low, i), pair(high, i), pair(low, i + 8), pair(high, i + 8)};
}

template <int KEY, int VALUE, int PARTS, int TEAMS>
__global__ void __launch_bounds__(32 * PARTS * TEAMS)
    attention_tensor(const __grid_constant__ Attention job) {
  constexpr int OCTETS = VALUE / PARTS / 8, WARPS = PARTS * TEAMS;
  auto* tiles = (KeyTile<KEY, VALUE>*)dynamic_shared();
  auto* exchange = (float4(*)[4][32])(tiles + 2) + PARTS * threadIdx.z;
  begin_kernel();
  int lane = threadIdx.x, row = blockIdx.x;
  const u64* pages = job.rows.pages_of(row);
  int count = job.key_count(row), first = blockIdx.z * job.split_keys(count);
  int end = min(count, first + job.split_keys(count));
  if (first >= end) return;
  int group_blocks = ceil_div(job.group_heads, 16 * TEAMS), group = blockIdx.y / group_blocks;
  int end_head = (group + 1) * job.group_heads;
  int head =
      group * job.group_heads + 16 * (blockIdx.y % group_blocks * TEAMS + threadIdx.z) + lane / 4;

  // A key's address takes two dependent loads, so they run one and two tiles ahead of the copies.
  // Past the end, the last key stands in: what lies beyond it may not be finite.
  int thread = lane + 32 * (threadIdx.y + PARTS * threadIdx.z), own_key = thread / WARPS;
  auto position_in = [&](int start) { return job.position_of(row, min(start + own_key, end - 1)); };
  u32 position = position_in(first), next_position = position_in(first + TILE_KEYS);
  u64 page = pages[position / PAGE_TOKENS];
  auto start_loading = [&](int start, int stage) {
    tiles[stage].template start_loading<WARPS>(
        own_key, thread % WARPS, job.keys.in_page<Half>(page, position) + group * KEY,
        job.values.in_page<Half>(page, position) + group * VALUE);
    position = next_position, page = pages[position / PAGE_TOKENS];
    next_position = position_in(start + 2 * TILE_KEYS);
  };
  start_loading(first, 0);
  uint4 q[KEY / PARTS / 16];
  load_queries<VALUE, PARTS>(job, job.head_index(row, min(head, end_head - 1)),
                             job.head_index(row, min(head + 8, end_head - 1)), q);

  float4 sums[OCTETS] = {};
  Softmax softmax;
  for (int start = first, stage = 0; start < end; start += TILE_KEYS, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (start + TILE_KEYS < end) start_loading(start + TILE_KEYS, stage ^ 1);
    float4 scores[4] = {};
    tiles[stage].score(q, scores);
    if constexpr (PARTS > 1) add_up_parts<PARTS>(exchange, scores);
    softmax.update(scores, end - start, sums);
    tiles[stage].add_values(scores, sums);
  }

#pragma unroll
  for (int side = 0; side < 2; side++) {
    float total = warp_sum<1, 4>(side ? softmax.total.y : softmax.total.x), factor = 1 / total;
    if (head + 8 * side >= end_head) continue;
    u64 index = job.result_index(row, head + 8 * side, blockIdx.z);
    float2* out = (float2*)(job.out + index * VALUE) + 4 * OCTETS * threadIdx.y + lane % 4;
#pragma unroll
    for (int o = 0; o < OCTETS; o++)
      out[4 * o] = {factor * (side ? sums[o].z : sums[o].x),
                    factor * (side ? sums[o].w : sums[o].y)};
    if (job.splits > 1 && threadIdx.y == 0 && lane % 4 == 0)
      job.log_sums[index] = (side ? softmax.peak.y : softmax.peak.x) + log2f(total);
  }
}
