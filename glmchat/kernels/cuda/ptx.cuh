// All the inline assembly, behind small functions.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

struct Half { u16 bits; };
struct Bf16 { u16 bits; };

// Programmatic dependent launch: in a graph on sm_90 or newer, a kernel starts while the one before
// it (and no other) still runs. This waits for that one, and lets the next start. Every thread
// calls it before it exits, writes anything, or reads what the kernel before may write.
INLINE void begin_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE uint4* dynamic_shared() {
  extern __shared__ uint4 shared[];
  return shared;
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class T>
INLINE T* at_shared_address(u32 address) { return (T*)__cvta_shared_to_generic(address); }

// Has a value computed here and once. The compiler would delay it, or repeat it in a loop.
INLINE u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Weights are not loaded as read-only data, or the compiler would delay their loads past barriers
// to save registers.
template <class T>
INLINE T load_global(const T* source) {
  __builtin_assume(__isGlobal(source));
  return *source;
}

// Reads 16 bytes that will not be needed again, leaving L1 to the activations.
INLINE uint4 load_once(const void* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

INLINE void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

INLINE void add_to_global(float* target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

// Unless `is_valid`, reads nothing and writes zeros.
INLINE void copy_async(uint4* shared, const void* source, bool is_valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(source), "r"(is_valid ? 16 : 0));
}

// The same through L1, for what every block reads, such as a decode step's activations. From L2,
// those few lines take longer than all the weights.
INLINE void copy_cached_async(uint4* shared, const void* source, bool is_valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(source), "r"(is_valid ? 16 : 0));
}

// Reads `size` bytes of weights, from 0 to 16, and fills the rest of the 16 with zeros.
INLINE void copy_bytes_async(u32 shared_address, const void* source, int size) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address),
               "l"(source), "r"(size)
               : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int UNFINISHED>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// Nibble i of the selector picks byte i from (low, high); its top bit asks for that byte's sign.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The bits of `ones` where `mask` is set, and elsewhere those of `zeros`.
INLINE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(ones), "r"(zeros));
  return result;
}

// `sum` plus the dot product of the bytes of a and b.
INLINE u32 dot_bytes(u32 a, u32 b, u32 sum) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

INLINE u32 bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 half_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

INLINE u32 bf16_pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sums [16, 8] += a [16, 16] @ b [16, 8], across a warp. Lane 4g + t holds, as pairs along k:
//   a: (row g, k 2t), (row g + 8, k 2t), (row g, k 2t + 8), (row g + 8, k 2t + 8)
//   b: (k 2t, column g), (k 2t + 8, column g)
// and the sums (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
INLINE void mma_bf16(float4& sums, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

INLINE void mma_half(float4& sums, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit values. Lane 8i + r passes row r of matrix i.
INLINE uint4 load_matrices(const uint4* shared_row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(shared_row)));
  return v;
}

INLINE uint4 load_matrices_transposed(const uint4* shared_row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(shared_row)));
  return v;
}
