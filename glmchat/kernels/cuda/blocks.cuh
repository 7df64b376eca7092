// Rows of GGUF's block formats. The float32 kernels read them from global memory. The tensor-core
// kernels first copy them to shared memory, since wide loads from global memory must be aligned.
#pragma once
#include "block_codebook.cuh"
#include "block_nibble.cuh"
#include "block_uniform.cuh"

template <Format F>
constexpr int BLOCK_COLUMNS = BlockChunk<F>::COLUMNS;
template <Format F>
constexpr int BLOCK_BYTES = BlockChunk<F>::BYTES;

template <Format F>
constexpr int block_bytes(u32 columns) { return columns / BLOCK_COLUMNS<F> * BLOCK_BYTES<F>; }

constexpr bool has_codebook(Format f) { return f >= IQ1_S && f <= IQ3_S; }

template <Format F>
struct WeightChunk<F, 32, true> {
  float values[32];

  INLINE float2 floats(int j) const { return {values[2 * j], values[2 * j + 1]}; }
};

template <Format F>
struct WeightRow<F, true> {
  const u8* blocks;

  WeightRow() = default;

  INLINE WeightRow(const MatrixParts& parts, const MatrixLayout& layout, int row)
      : blocks(parts.codes + u64(row) * block_bytes<F>(layout.columns)) {}

  template <int COLUMNS>
  INLINE WeightChunk<F, COLUMNS> load(u32 column) const {
    using Block = GlobalBlock<alignment_of(BLOCK_BYTES<F>)>;
    BlockChunk<F, Block> chunk({blocks + block_bytes<F>(column)}, column % BLOCK_COLUMNS<F> / 32);
    WeightChunk<F, COLUMNS> out;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint4 codes = chunk.codes(i);
      u32 pairs[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int k = 0; k < 8; k++)
        out.values[8 * i + k] = chunk.scales[i / 2].weight(u16(pairs[k / 2] >> k % 2 * 16));
    }
    return out;
  }
};

// As in weights.cuh.
template <Format F, class B>
INLINE uint4 mma_operand(const BlockChunk<F, B>& first, const BlockChunk<F, B>& second, int i) {
  uint4 a = first.codes(i / 2), b = second.codes(i / 2);
  BlockScale s = first.scales[i / 4], t = second.scales[i / 4];
  if (i % 2) return {s.rounded(a.z), t.rounded(b.z), s.rounded(a.w), t.rounded(b.w)};
  return {s.rounded(a.x), t.rounded(b.x), s.rounded(a.y), t.rounded(b.y)};
}

// The whole thread block must wait for these copies, and then synchronise.
template <Format F>
INLINE void start_copying_codebook() {
  if constexpr (has_codebook(F))
#pragma unroll 1
    for (int i = threadIdx.x; i < sizeof(CODEBOOK) / 16; i += blockDim.x)
      copy_cached_async(shared_codebook() + i, CODEBOOK + 4 * i);
}

// SPAN columns of a row in shared memory. The four lanes 4g to 4g + 3 copy them and read them.
// Copies are of aligned 16-byte pieces, so the blocks keep their misalignment.
template <Format F, int SPAN>
struct StagedRow {
  static constexpr int ALIGNMENT = alignment_of(BLOCK_BYTES<F>), BYTES = block_bytes<F>(SPAN);
  static constexpr int PIECES = ceil_div(BYTES + 16 - ALIGNMENT, 16);
  // With room for SharedBlock to read on. An odd number of pieces spreads rows over the banks.
  static constexpr int SIZE = 16 * ((ALIGNMENT < 4 ? ceil_div(BYTES + 16, 16) : PIECES) | 1);
  using Chunk = BlockChunk<F, SharedBlock<ALIGNMENT>>;

  const u8* source;  // the next span's start, plus 16 bytes for each lane before this one
  u32 start;         // the shared address of the first block

  StagedRow() = default;

  INLINE StagedRow(WeightRow<F> row, int first_column, u32 address)
      : source(row.blocks + block_bytes<F>(first_column) + threadIdx.x % 4 * 16),
        start(kept(address)) {}

  // Copies a span, and moves on by `stride` columns. Nothing past the row's end is read. Zeros
  // take its place, and they decode to zeros.
  INLINE void start_copying(int columns_left, int stride) {
    int skipped = ALIGNMENT == 16 ? 0 : u32(u64(source)) % 16, own = threadIdx.x % 4 * 16;
    int left = block_bytes<F>(columns_left) - own + skipped;
    u32 target = (ALIGNMENT == 16 ? start : start & ~15) + own;
    const u8* aligned = source - skipped;
    if (ALIGNMENT < 16 && left < 16 * PIECES && left % 16) {  // the row ends inside a piece
#pragma unroll 1
      for (int at = 0; own + at < 16 * PIECES; at += 64)
        copy_bytes_async(target + at, aligned + at, min(max(left - at, 0), 16));
    } else {
#pragma unroll
      for (int at = 0; at < 16 * PIECES; at += 64)
        if (at + 64 <= 16 * PIECES || own + at < 16 * PIECES)
          copy_bytes_async(target + at, aligned + at, left > at ? 16 : 0);
    }
    start = target - own + skipped;
    source += block_bytes<F>(stride);
  }

  // This lane's chunk of the 128 columns from 128 * step.
  INLINE Chunk chunk(u32 step) const {
    constexpr int CHUNKS = BLOCK_COLUMNS<F> / 32;
    u32 own = threadIdx.x % 4, block = CHUNKS == 8 ? step / 2 : 4 / CHUNKS * step + own / CHUNKS;
    return {{start + block * BLOCK_BYTES<F>}, CHUNKS == 8 ? step % 2 * 4 + own : own % CHUNKS};
  }
};
