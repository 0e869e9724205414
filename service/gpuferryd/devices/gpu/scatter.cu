// Copies a run of bytes from one layout to another. See core/layout.py for the tables.
//
// Each warp takes a tile of the run and walks both layouts through it, so the two sides may be
// cut into pieces differently, at any alignment. `make generate` compiles this to scatter.ptx.

typedef long long i64;

struct Side {
  const i64* table;  // starts[rows + 1], addresses[rows], lengths[rows], firsts[rows], offsets[]
  i64 rows;          // 0: contiguous memory, and `table` is the address of its first byte
  i64 begin;         // where the run starts in this layout
  i64 width;         // bytes in each offset: 2 (unsigned), 4 or 8
  i64 scale;         // bytes that one unit of an offset stands for
};

struct Place {
  char* address;
  i64 left;  // bytes to the end of the piece
};

__device__ __forceinline__ i64 find_row(const Side& side, i64 at) {
  i64 low = 0, high = side.rows;
  at += side.begin;
  while (high - low > 1) {
    i64 middle = (low + high) / 2;
    if (side.table[middle] <= at) low = middle; else high = middle;
  }
  return low;
}

// No row is empty and no step crosses a piece, so `row` is at most one behind.
__device__ __forceinline__ Place locate(const Side& side, i64& row, i64 at) {
  if (side.rows == 0) return {(char*)side.table + at, 1LL << 62};
  at += side.begin;
  if (at >= side.table[row + 1]) ++row;
  const i64* columns = side.table + side.rows + 1;
  i64 within = at - side.table[row], length = columns[side.rows + row];
  i64 piece = within / length, skip = within - piece * length;
  const i64* offsets = columns + 3 * side.rows;
  piece += columns[2 * side.rows + row];
  i64 offset = side.width == 2   ? ((const unsigned short*)offsets)[piece]
               : side.width == 4 ? (i64)((const int*)offsets)[piece]
                                 : offsets[piece];
  return {(char*)(columns[row] + offset * side.scale + skip), length - skip};
}

// Both pointers must be equally far from a multiple of sizeof(Word).
template <typename Word>
__device__ __forceinline__ void move(char* to, const char* from, int size, int lane) {
  const int width = sizeof(Word);
  int head = min(size, (int)(-(i64)to & (width - 1)));
  int words = (size - head) / width, tail = head + words * width;
  if (lane < head) to[lane] = from[lane];
  Word* out = (Word*)(to + head);
  const Word* in = (const Word*)(from + head);
  int i = lane;
  // Four loads in flight per thread hide the memory's latency.
  for (; i + 96 < words; i += 128) {
    Word a = in[i], b = in[i + 32], c = in[i + 64], d = in[i + 96];
    out[i] = a; out[i + 32] = b; out[i + 64] = c; out[i + 96] = d;
  }
  for (; i < words; i += 32) out[i] = in[i];
  if (tail + lane < size) to[tail + lane] = from[tail + lane];
}

extern "C" __global__ void __launch_bounds__(256, 4) scatter(
    const i64* from_table, i64 from_rows, i64 from_begin, i64 from_width, i64 from_scale,
    const i64* to_table, i64 to_rows, i64 to_begin, i64 to_width, i64 to_scale,
    i64 size, i64 tile) {
  const Side source = {from_table, from_rows, from_begin, from_width, from_scale};
  const Side destination = {to_table, to_rows, to_begin, to_width, to_scale};
  int lane = threadIdx.x % 32;
  i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  i64 warps = (i64)gridDim.x * blockDim.x / 32;
  for (i64 start = warp * tile; start < size; start += warps * tile) {
    i64 end = min(start + tile, size);
    i64 from_row = find_row(source, start), to_row = find_row(destination, start);
    for (i64 at = start; at < end;) {
      Place from = locate(source, from_row, at), to = locate(destination, to_row, at);
      int step = (int)min(end - at, min(from.left, to.left));
      int skew = (int)((i64)from.address ^ (i64)to.address);
      if (skew % 16 == 0) move<uint4>(to.address, from.address, step, lane);
      else if (skew % 4 == 0) move<unsigned>(to.address, from.address, step, lane);
      else if (skew % 2 == 0) move<unsigned short>(to.address, from.address, step, lane);
      else move<unsigned char>(to.address, from.address, step, lane);
      at += step;
    }
  }
}
