// Copies a run of bytes from one layout to another. `scatter.py` fills in the parameters.
//
// Each warp takes a tile of the run and walks both layouts through it, so the two sides may be
// cut into pieces differently, at any alignment. `make generate` compiles this to scatter.ptx.

typedef long long i64;

// So many indices of each side fit in the launch itself, and need no upload.
#define FEW 64

// A side has one of three forms:
// - contiguous, if `rows` is 0: `table` is the address of its first byte.
// - indexed, if `length` is not 0: each row has `count` pieces of `length` bytes, and piece j lies
//   `scale` * index j bytes into its row. `table` lists the rows' addresses, or is the only one.
// - otherwise `table` has starts[rows + 1], addresses[rows], lengths[rows], firsts[rows] and
//   offsets[]. Piece j of row r lies at addresses[r] + scale * offsets[firsts[r] + j].
struct Side {
  const i64* table;
  i64 rows;
  i64 begin;           // where the run starts in this layout
  i64 width;           // bytes in each offset: 2 (unsigned), 4 or 8
  i64 scale;           // bytes that one unit of an offset or an index stands for
  i64 length, count;
  const int* indices;  // 0: they are in `CopyOfFew::few`
};

struct Flag {
  unsigned* finished;  // counts the blocks that have finished, and is 0 between launches
  volatile i64* word;  // in host memory, set to `value` once every byte is visible
  i64 value;
};

struct Copy {
  Side sides[2];  // the source and the destination
  i64 size, tile;
  const i64* refused;  // if this word holds `serial`, `check` has found a bad index: copy nothing
  i64 serial;
  Flag flag;
};

// Larger parameters take longer to launch, so only a copy that needs this room has it.
struct CopyOfFew {
  Copy copy;
  i64 few[2][FEW];
};

struct Place {
  char* address;
  i64 left;  // bytes to the end of the piece
};

__device__ __forceinline__ i64 integer(const i64* array, i64 width, i64 at) {
  return width == 2   ? ((const unsigned short*)array)[at]
         : width == 4 ? (i64)((const int*)array)[at]
                      : array[at];
}

__device__ __forceinline__ i64 find_row(const Side& side, i64 at) {
  i64 low = 0, high = side.length ? 0 : side.rows;
  at += side.begin;
  while (high - low > 1) {
    i64 middle = (low + high) / 2;
    if (side.table[middle] <= at) low = middle; else high = middle;
  }
  return low;
}

// No row is empty and no step crosses a piece, so `row` is at most one behind.
template <bool HAS_FEW>
__device__ __forceinline__ Place locate(const Side& side, const i64* few, i64& row, i64 at) {
  if (side.rows == 0) return {(char*)side.table + at, 1LL << 62};
  at += side.begin;
  if (side.length) {
    i64 piece = at / side.length, skip = at - piece * side.length;
    i64 first = (i64)side.table;
    if (side.rows > 1) {
      row = piece / side.count;
      piece -= row * side.count;
      first = side.table[row];
    }
    i64 index = HAS_FEW ? few[piece] : side.indices[piece];
    return {(char*)(first + index * side.scale + skip), side.length - skip};
  }
  if (at >= side.table[row + 1]) ++row;
  const i64* columns = side.table + side.rows + 1;
  i64 within = at - side.table[row], length = columns[side.rows + row];
  i64 piece = within / length, skip = within - piece * length;
  const i64* offsets = columns + 3 * side.rows;
  piece += columns[2 * side.rows + row];
  i64 offset = integer(offsets, side.width, piece);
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
  // A small copy's tile is just these two loads, and its time is mostly their latency.
  if (i + 32 < words) {
    Word a = in[i], b = in[i + 32];
    out[i] = a; out[i + 32] = b;
    i += 64;
  }
  if (i < words) out[i] = in[i];
  if (tail + lane < size) to[tail + lane] = from[tail + lane];
}

// Copies in the widest words that the two pointers allow.
__device__ __forceinline__ void move_bytes(char* to, const char* from, int size, int lane) {
  int skew = (int)((i64)from ^ (i64)to);
  if (skew % 16 == 0) move<uint4>(to, from, size, lane);
  else if (skew % 4 == 0) move<unsigned>(to, from, size, lane);
  else if (skew % 2 == 0) move<unsigned short>(to, from, size, lane);
  else move<unsigned char>(to, from, size, lane);
}

// The last block to get here sets the flag. Fences are cumulative, so after the barrier one
// thread's fence puts the writes of its whole block before the flag.
__device__ __forceinline__ void set_flag(const Flag& flag) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicInc(flag.finished, gridDim.x - 1) != gridDim.x - 1) return;  // The last leaves 0.
  }
  __threadfence_system();
  *flag.word = flag.value;
}

template <bool HAS_FEW>
__device__ __forceinline__ void run(const Copy& copy, const i64* reads, const i64* writes) {
  if (copy.refused && *copy.refused == copy.serial) return;
  int lane = threadIdx.x % 32;
  i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  i64 warps = (i64)gridDim.x * blockDim.x / 32;
  for (i64 start = warp * copy.tile; start < copy.size; start += warps * copy.tile) {
    i64 end = min(start + copy.tile, copy.size);
    i64 from_row = find_row(copy.sides[0], start), to_row = find_row(copy.sides[1], start);
    for (i64 at = start; at < end;) {
      Place from = locate<HAS_FEW>(copy.sides[0], reads, from_row, at);
      Place to = locate<HAS_FEW>(copy.sides[1], writes, to_row, at);
      int step = (int)min(end - at, min(from.left, to.left));
      move_bytes(to.address, from.address, step, lane);
      at += step;
    }
  }
  if (copy.flag.word) set_flag(copy.flag);
}

extern "C" __global__ void __launch_bounds__(256, 4) scatter(const Copy copy) {
  run<false>(copy, 0, 0);
}

extern "C" __global__ void __launch_bounds__(256, 4) scatter_few(const CopyOfFew whole) {
  run<true>(whole.copy, whole.few[0], whole.few[1]);
}

struct Piece {
  char* to;
  const char* from;
  i64 size;
  Flag flag;
};

// One small piece, of which each warp takes 1 KiB. It is quicker to launch than `scatter`, and than
// the driver's own copy followed by a write to the flag.
extern "C" __global__ void __launch_bounds__(256) piece(const Piece it) {
  i64 at = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32 * 1024;
  int size = (int)min(it.size - at, (i64)1024);
  if (size > 0) move_bytes(it.to + at, it.from + at, size, threadIdx.x % 32);
  if (it.flag.word) set_flag(it.flag);
}

struct LongPiece {
  uint4* to;
  const uint4* from;
  i64 words;
  i64 ahead;  // how many words ahead of its own each block prefetches
};

// So many words fill one line of the L2 cache.
#define LINE_WORDS 8

__device__ __forceinline__ void prefetch_to_l2(const uint4* address) {
#ifdef __CUDA_ARCH__  // The instruction is NVIDIA's.
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
#endif
}

// One long piece, aligned to 16 bytes. With one word for each thread, memory is read and written
// most nearly in order. Blocks of 512 threads are 1% slower on an H200, as is the driver's own copy.
// A block's first warp also prefetches the source of a later block, whose loads then hit the cache.
extern "C" __global__ void __launch_bounds__(256) long_piece(const LongPiece it) {
  i64 first = (i64)blockIdx.x * blockDim.x, at = first + threadIdx.x;
  if (at >= it.words) return;
  uint4 word = it.from[at];
  i64 line = threadIdx.x * LINE_WORDS, later = first + it.ahead + line;
  if (line < blockDim.x && later < it.words) prefetch_to_l2(it.from + later);
  it.to[at] = word;
}

struct Word {
  volatile i64* word;
  i64 value;
};

// Sets a flag behind a copy in a graph. That kernel has by then completed and flushed its writes,
// so this one needs no fence.
extern "C" __global__ void __launch_bounds__(256) store_word(const Word it) {
  if (threadIdx.x == 0) *it.word = it.value;
}

struct Indices {
  const i64* array;  // in pinned host memory
  i64 width, limit;
};

struct Check {
  Indices reads, writes;
  i64 count;
  int* checked;
  unsigned* stamps;
  i64 serial;
  i64 *refused, *verdict;
};

// Checks `count` indices of each side, one pair in each thread, and copies them to `checked` on the
// way: first the source's, then the destination's.
//
// An index must be from 0 up to its limit, and the destination's must not repeat. To find repeats,
// each stamps its position with this launch's serial number, and looks at the stamp that was there.
// If one is bad, `refused` gets the serial number, which stops `scatter`, and so does `verdict`,
// which the host reads.
extern "C" __global__ void __launch_bounds__(256) check(const Check it) {
  i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= it.count) return;
  i64 read = integer(it.reads.array, it.reads.width, at);
  i64 write = integer(it.writes.array, it.writes.width, at);
  it.checked[at] = (int)read;
  it.checked[it.count + at] = (int)write;
  bool inside = read >= 0 && read < it.reads.limit && write >= 0 && write < it.writes.limit;
  unsigned stamp = (unsigned)it.serial;
  if (!inside || atomicExch(it.stamps + write, stamp) == stamp) {
    *it.refused = it.serial;
    *it.verdict = it.serial;
  }
}

// A copy between two strided views, whose pieces may be as small as one byte. Threads work out
// their own addresses from the strides, and move one word at a time. `grid_launch.py` fills this in.

#define MOST_AXES 30
// A thread that does not turn has so many loads in flight.
#define BATCH 4

struct Axis {
  unsigned size;
  unsigned short shift;
  unsigned short listed;     // bit 0 for the source, and bit 1 for the destination
  unsigned long long magic;  // n / size is n * magic >> shift, for any n below 2^31
  i64 read, write;           // each side's stride, or if it is listed its first entry in `tables`
};

struct CopyOfGrid {
  Flag flag;
  const i64* tables;
  const char* from;
  char* to;
  i64 word;   // 1, 2, 4, 8 or 16 bytes, to which every address is aligned
  i64 count;  // the product of the sizes of `axes`
  i64 rank, tiles;
  // For a transpose, the source's fastest axis is given here and not in `axes`. Otherwise 0.
  i64 turn_size, turn_read, turn_write;
  i64 lanes_log2;        // 2 to this power threads lie side by side in the destination
  Axis axes[MOST_AXES];  // the destination's fastest first
};

struct Ends {
  const char* from;
  char* to;
};

__device__ __forceinline__ Ends ends_of(const CopyOfGrid& it, unsigned number) {
  Ends ends = {it.from, it.to};
#pragma unroll 1
  for (int at = 0; at < (int)it.rank; ++at) {
    const Axis& axis = it.axes[at];
    unsigned rest = (unsigned)(number * axis.magic >> axis.shift), entry = number - rest * axis.size;
    ends.from += axis.listed & 1 ? it.tables[axis.read + entry] : entry * axis.read;
    ends.to += axis.listed & 2 ? it.tables[axis.write + entry] : entry * axis.write;
    number = rest;
  }
  return ends;
}

// Neighbouring threads take neighbouring words of the destination.
template <typename Word>
__device__ __forceinline__ void straight_tile(const CopyOfGrid& it, unsigned tile) {
  unsigned first = tile * BATCH * blockDim.x + threadIdx.x, count = (unsigned)it.count;
  Word words[BATCH];
  char* places[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i) {
    if (first + i * blockDim.x >= count) break;
    Ends ends = ends_of(it, first + i * blockDim.x);
    words[i] = *(const Word*)ends.from;
    places[i] = ends.to;
  }
#pragma unroll
  for (int i = 0; i < BATCH; ++i)
    if (first + i * blockDim.x < count) *(Word*)places[i] = words[i];
}

// Each thread reads a run of RUN words that are neighbours in the source, and the threads of a warp
// write neighbours in the destination. So both sides move in whole sectors, and the transpose
// happens in registers, with no shared memory and no barrier.
template <typename Word, int RUN>
__device__ __forceinline__ void turned_tile(const CopyOfGrid& it, unsigned tile) {
  unsigned log2 = (unsigned)it.lanes_log2, count = (unsigned)it.count;
  unsigned across = ((count - 1) >> log2) + 1, down = tile / across;
  unsigned number = ((tile - down * across) << log2) + (threadIdx.x & ((1u << log2) - 1));
  i64 first = (i64)(down * (blockDim.x >> log2) + (threadIdx.x >> log2)) * RUN;
  if (number >= count || first >= it.turn_size) return;
  int left = (int)(it.turn_size - first);
  Ends ends = ends_of(it, number);
  const char* from = ends.from + first * it.turn_read;
  char* to = ends.to + first * it.turn_write;
  if (left >= RUN && it.turn_read == sizeof(Word) && (i64)from % 16 == 0) {
    union {
      uint4 wide[RUN * sizeof(Word) / 16];
      Word words[RUN];
    } run;
#pragma unroll
    for (int i = 0; i < (int)(RUN * sizeof(Word) / 16); ++i) run.wide[i] = ((const uint4*)from)[i];
#pragma unroll
    for (int i = 0; i < RUN; ++i) *(Word*)(to + i * it.turn_write) = run.words[i];
    return;
  }
  Word words[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (i < left) words[i] = *(const Word*)(from + i * it.turn_read);
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (i < left) *(Word*)(to + i * it.turn_write) = words[i];
}

template <typename Word, int RUN>
__device__ __forceinline__ void copy_tiles(const CopyOfGrid& it) {
  for (unsigned tile = blockIdx.x; tile < (unsigned)it.tiles; tile += gridDim.x) {
    if (it.turn_size) turned_tile<Word, RUN>(it, tile);
    else straight_tile<Word>(it, tile);
  }
}

extern "C" __global__ void __launch_bounds__(256, 4) copy_grid(const CopyOfGrid it) {
  if (it.word == 1) copy_tiles<unsigned char, 16>(it);
  else if (it.word == 2) copy_tiles<unsigned short, 16>(it);
  else if (it.word == 4) copy_tiles<unsigned, 8>(it);
  else if (it.word == 8) copy_tiles<i64, 4>(it);
  else copy_tiles<uint4, 4>(it);
  if (it.flag.word) set_flag(it.flag);
}
