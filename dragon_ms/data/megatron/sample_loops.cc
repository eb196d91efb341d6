// The two passes that turn stored tokens into a batch. packed.py and samples.py hold their NumPy twins.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <vector>

#define DRAGON_DATA_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int32_t kPadding = -1;

// The arrays of an .idx file follow a 34-byte header, so they are not aligned.
template <typename T>
T load_unaligned(const char* array, int64_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

// An array of uint32 or of int64.
struct Indices {
  const char* values;
  int64_t item_bytes, size;

  int64_t operator[](int64_t i) const {
    return item_bytes == 4 ? load_unaligned<uint32_t>(values, i) : load_unaligned<int64_t>(values, i);
  }
};

// A corpus and its sample index, as `_describe` in packed.py lays them out.
struct PackedCorpus {
  const char *tokens, *lengths, *byte_offsets;
  int64_t type_code, tokens_read;
  Indices order, starts, shuffle;
};

// A run of stored tokens, and its place in the batch.
struct Piece {
  const char* stored;
  int64_t count, type_code;
  int32_t* ids;
};

// Widens a piece's tokens, and says whether each is padding or lies in the vocabulary.
template <typename T>
bool copy_ids(const Piece& piece, int64_t pad, int64_t vocab_size) {
  using Wide = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  const T* __restrict stored = reinterpret_cast<const T*>(piece.stored);
  int32_t* __restrict ids = piece.ids;
  const Wide pad_id = pad == static_cast<Wide>(pad) ? pad : kPadding;
  Wide smallest = 0, largest = 0;
  for (int64_t i = 0, count = piece.count; i < count; ++i) {
    const Wide id = stored[i] == pad_id ? kPadding : static_cast<Wide>(stored[i]);
    smallest = std::min(smallest, id);
    largest = std::max(largest, id);
    ids[i] = static_cast<int32_t>(id);
  }
  return smallest >= kPadding && largest < vocab_size;
}

struct ElementType {
  int64_t bytes;
  decltype(&copy_ids<int32_t>) copy;
};

template <typename T>
constexpr ElementType kType{sizeof(T), copy_ids<T>};
constexpr ElementType kTypeOfCode[] = {
    {}, kType<uint8_t>, kType<int8_t>, kType<int16_t>, kType<int32_t>, kType<int64_t>, {}, {}, kType<uint16_t>};

// Lists the pieces of a sample, and pads what they leave of its row.
void find_pieces(const PackedCorpus& corpus, int64_t number, int32_t* row, int64_t width, std::vector<Piece>& pieces) {
  const int64_t sample = corpus.shuffle[number], bytes = kTypeOfCode[corpus.type_code].bytes;
  int64_t done = 0, skip = corpus.starts[2 * sample + 1];
  for (int64_t place = corpus.starts[2 * sample]; done < corpus.tokens_read && place < corpus.order.size; ++place) {
    const int64_t sequence = corpus.order[place];
    const int64_t count = std::min(load_unaligned<int32_t>(corpus.lengths, sequence) - skip, corpus.tokens_read - done);
    const char* stored = corpus.tokens + load_unaligned<int64_t>(corpus.byte_offsets, sequence) + skip * bytes;
    __builtin_prefetch(stored);
    pieces.push_back({stored, count, corpus.type_code, row + done});
    done += count;
    skip = 0;
  }
  std::fill(row + done, row + width, kPadding);
}

// A document ends before the hardware's prefetcher has found its stride.
void prefetch(const Piece& piece) {
  const int64_t bytes = std::min<int64_t>(piece.count * kTypeOfCode[piece.type_code].bytes, 2048);
  for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(piece.stored + line);
}

}  // namespace

// Fills each row with its sample of its corpus. It gives up, and returns 0, at a wrong number or token id.
DRAGON_DATA_EXPORT int dragon_data_read_rows(const PackedCorpus* corpora, const int64_t* corpus_of_row,
                                             const int64_t* numbers, int64_t row_count, int64_t width, int64_t pad,
                                             int64_t vocab_size, int32_t* rows) {
  std::vector<Piece> pieces;  // all are found before any is copied, so that their cache misses overlap
  for (int64_t row = 0; row < row_count; ++row) {
    const PackedCorpus& corpus = corpora[corpus_of_row[row]];
    if (numbers[row] < 0 || numbers[row] >= corpus.shuffle.size) return 0;
    find_pieces(corpus, numbers[row], rows + row * width, width, pieces);
  }
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i + 1 < pieces.size()) prefetch(pieces[i + 1]);
    if (!kTypeOfCode[pieces[i].type_code].copy(pieces[i], pad, vocab_size)) return 0;
  }
  return 1;
}

// `columns` is [5, rows, time]: input_ids, labels, loss_mask (float32), position_ids and resets.
DRAGON_DATA_EXPORT void dragon_data_columns(const int32_t* tokens, int64_t rows, int64_t time, int64_t eod_id,
                                            int64_t masks_eod, int64_t resets_positions, int64_t resets_memory,
                                            int32_t* columns) {
  static_assert(sizeof(float) == sizeof(int32_t));
  const int32_t eod = static_cast<int32_t>(eod_id), no_id = kPadding - 1, unscored = masks_eod ? eod : no_id;
  for (int64_t row = 0; row < rows; ++row, tokens += time + 1) {
    const auto column = [&](int number) { return columns + (number * rows + row) * time; };
    int32_t *input_ids = column(0), *labels = column(1), *positions = column(3), *resets = column(4);
    float* loss_mask = reinterpret_cast<float*>(column(2));
    for (int64_t t = 0; t < time; ++t) input_ids[t] = std::max(tokens[t], 0);
    for (int64_t t = 0; t < time; ++t) labels[t] = std::max(tokens[t + 1], 0);
    for (int64_t t = 0; t < time; ++t) loss_mask[t] = (tokens[t] != unscored) & (tokens[t + 1] != kPadding);
    std::iota(positions, positions + time, 0);
    std::fill(resets, resets + time, 0);
    resets[0] = 1;
    if (!resets_positions && !resets_memory) continue;
    for (int64_t start = 0, end; start < time; start = end) {
      end = std::find(tokens + start, tokens + time - 1, eod) - tokens + 1;
      if (resets_positions) std::iota(positions + start, positions + end, 0);
      if (resets_memory) resets[start] = 1;
    }
  }
}
