// Attention in float32, for exact mode and for head sizes that tensor cores do not fit.
#include "attention.cuh"

// A warp for each head.
template <int KEY, int VALUE, class KV>
__global__ void attention_float(const __grid_constant__ Attention job) {
  constexpr int KEY_STEPS = ceil_div(KEY, 32), VALUE_STEPS = ceil_div(VALUE, 32);
  begin_kernel();
  int lane = threadIdx.x, row = blockIdx.x, head = blockIdx.y * blockDim.y + threadIdx.y;
  int count = job.key_count(row), first = blockIdx.z * job.split_keys(count);
  int end = min(count, first + job.split_keys(count));
  if (head >= job.heads || first >= end) return;
  const u64* pages = job.rows.pages_of(row);
  int group = head / job.group_heads;

  float q[KEY_STEPS], sums[VALUE_STEPS] = {}, peak = LOWEST, total = 0;
#pragma unroll
  for (int s = 0, i = lane; s < KEY_STEPS; s++, i += 32) {
    if (i < VALUE)
      q[s] = job.q[job.head_index(row, head) * VALUE + i];
    else if (i < KEY)
      q[s] = job.q_tail[job.head_index(row, head) * job.tail_stride + i - VALUE];
  }
  for (int key = first; key < end; key++) {
    int position = job.position_of(row, key);
    const KV* k = job.keys.at<KV>(pages, position) + group * KEY;
    const KV* v = job.values.at<KV>(pages, position) + group * VALUE;
    float score = 0;
#pragma unroll
    for (int s = 0; s < KEY_STEPS; s++)
      if (32 * s + lane < KEY) score = fmaf(q[s], to_float(k[32 * s + lane]), score);
    score = warp_sum(score) * job.scale;
    float new_peak = fmaxf(peak, score);
    float kept = exp2f(peak - new_peak), weight = exp2f(score - new_peak);
    peak = new_peak, total = total * kept + weight;
#pragma unroll
    for (int s = 0; s < VALUE_STEPS; s++)
      if (32 * s + lane < VALUE) sums[s] = sums[s] * kept + weight * to_float(v[32 * s + lane]);
  }

  u64 index = job.result_index(row, head, blockIdx.z);
#pragma unroll
  for (int s = 0; s < VALUE_STEPS; s++)
    if (32 * s + lane < VALUE) job.out[index * VALUE + 32 * s + lane] = sums[s] / total;
  if (job.splits > 1 && lane == 0) job.log_sums[index] = peak + log2f(total);
}

// The grid is (rows, heads, pieces of a head). There are at most 32 splits, one for each lane.
template <int DIM>
__global__ void merge_splits(const __grid_constant__ Attention job, float* out) {
  begin_kernel();
  int lane = threadIdx.x % 32, row = blockIdx.x, head = blockIdx.y;
  int count = job.key_count(row), used = ceil_div(count, job.split_keys(count));
  int i = blockIdx.z * blockDim.x + threadIdx.x;
  u64 index = job.result_index(row, head, 0);
  float log_sum = lane < used ? job.log_sums[index + lane] : LOWEST;
  const float* results = job.out + index * DIM + min(i, DIM - 1);
  float values[32];
#pragma unroll
  for (int s = 0; s < 32; s++) values[s] = s < used ? results[s * DIM] : 0;

  float weight = exp2f(log_sum - warp_max(log_sum)), sum = 0;
  weight /= warp_sum(weight);
#pragma unroll
  for (int s = 0; s < 32; s++) sum = fmaf(__shfl_sync(ALL_LANES, weight, s), values[s], sum);
  if (i < DIM) out[job.head_index(row, head) * DIM + i] = sum;
}
