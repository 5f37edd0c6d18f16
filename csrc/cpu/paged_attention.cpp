// Attention for a flat batch over a paged cache. A chunk of a few tokens reads the pages as the decoding step does.
// A longer one packs them for the tiles of a product, as attention.cpp packs its keys.
#include <atomic>

#include "decode/cached_attention.h"
#include "strips.h"

namespace oslo {
namespace {

using decode::Reach, decode::Rows, decode::Worker;

constexpr int64_t kFewTokens = 4;  // for up to this many queries, packing the keys costs more than it saves
constexpr int64_t kKeysOfHeadsAtOnce = 1 << 18;  // it bounds the memory for results that wait to be merged

// Some consecutive tokens of one request.
struct Queries {
  int64_t first, count;  // in the batch
  Reach reach;           // what any of them sees

  Reach reach_of(int64_t token, int window) const {
    const Span span = seen_from(reach.end - count + token, window);
    return {span.begin, span.end, 0, reach.table};
  }
};

std::vector<Queries> checked_chunks(const FlatBatch& batch) {
  const int64_t *offsets = batch.offsets.row<int64_t>(0), *positions = batch.positions.row<int64_t>(0);
  const int64_t *end = offsets + batch.offsets.cols, capacity = batch.tables.cols * kPageTokens;
  const bool rise = std::adjacent_find(offsets, end, std::greater_equal<>()) == end;
  FlatBatch::expect(rise && offsets[0] == 0 && end[-1] == batch.tokens(), "these offsets");
  std::vector<Queries> chunks;
  for (int64_t chunk = 0; chunk < batch.chunk_count(); ++chunk) {
    const int64_t first = offsets[chunk], count = offsets[chunk + 1] - first, start = positions[first];
    FlatBatch::expect(0 <= start && start < capacity, "these positions");
    const Reach reach{seen_from(start, batch.window).begin, start + count, 0, batch.tables.row<int64_t>(chunk)};
    FlatBatch::expect(reach.is_within(batch.tables.cols, batch.page_count()), "these tables");
    chunks.push_back({first, count, reach});
  }
  return chunks;
}

template <class T>
void store_token(const View& source, int64_t token, const View& storage, const Reach& reach, int64_t position) {
  for (int64_t head = 0; source && head < storage.size[1]; ++head)
    std::copy_n(source.at<T>(0, token, head), source.cols, reach.at<T>(storage, 0, head, position));
}

template <class T>
void store_chunks(const FlatBatch& batch, const std::vector<Queries>& chunks) {
  const int runs = threads_for(batch.tokens(), batch.k.rows * batch.k.cols);
  in_parallel(runs, [&](int run) {
    const int64_t begin = batch.tokens() * run / runs, end = batch.tokens() * (run + 1) / runs;
    for (const Queries& chunk : chunks) {
      for (int64_t token = std::max(begin, chunk.first); token < std::min(end, chunk.first + chunk.count); ++token) {
        const int64_t position = chunk.reach.end - chunk.count + token - chunk.first;
        store_token<T>(batch.k, token, batch.keys, chunk.reach, position);
        store_token<T>(batch.v, token, batch.values, chunk.reach, position);
      }
    }
  });
}

// `tokens` and `reaches` have an entry for each of `count` rows.
template <class T>
void attend_rows(const FlatBatch& batch, const int64_t* tokens, const Reach* reaches, int64_t count, int64_t keys) {
  const int64_t heads = batch.heads(), key_width = batch.keys.cols, value_width = batch.values.cols;
  const decode::CachedAttention attention{batch.keys, batch.values, View{},    batch.sinks, 0,
                                          heads,      batch.scale,  batch.cap, reaches};
  const int64_t elements = keys * heads * (key_width + value_width);
  Worker::run(threads_for(elements, elements) > 1, [&](Worker& worker) {
    const auto [begin, end] = worker.part_of(count);
    const int64_t pitch = round_up(heads * key_width, decode::kFloatsInLine);
    const Rows queries{worker.shared(count * pitch), count, heads * key_width, pitch};
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t head = 0; head < heads; ++head)
        convert(batch.q.at<T>(0, tokens[row], head), key_width, queries[row] + head * key_width);
    }
    worker.wait();
    const decode::ChunkResults results = decode::attend_chunks(worker, attention, queries);
    float* merged = worker.own<float>(heads * value_width);
    for (int64_t row = begin; row < end; ++row) {
      decode::merge_row(attention, results, row, merged);
      for (int64_t head = 0; head < heads; ++head)
        convert(merged + head * value_width, value_width, batch.out.at<T>(0, tokens[row], head));
    }
  });
}

template <class T>
void attend_short_chunks(const FlatBatch& batch, const std::vector<Queries>& chunks) {
  std::vector<int64_t> tokens;
  std::vector<Reach> reaches;
  for (const Queries& chunk : chunks) {
    for (int64_t token = 0; chunk.count <= kFewTokens && token < chunk.count; ++token) {
      tokens.push_back(chunk.first + token);
      reaches.push_back(chunk.reach_of(token, batch.window));
    }
  }
  for (size_t first = 0, last = 0; first < tokens.size(); first = last) {
    int64_t keys = 0;
    for (; last < tokens.size() && keys * batch.heads() < kKeysOfHeadsAtOnce; ++last)
      keys += reaches[last].end - reaches[last].begin;
    attend_rows<T>(batch, &tokens[first], &reaches[first], last - first, keys);
  }
}

// What `pack_right` makes of one head's tokens, with those as the lines or, if `by_feature`, with its features.
template <class T>
Right pack_pages(const View& storage, const Reach& reach, int64_t head, bool by_feature, Scratch& scratch) {
  constexpr int64_t kGathered = 64;  // tokens: whole panels, and whole squares along the depth
  static thread_local Scratch gathered_scratch;
  const int64_t length = reach.end - reach.begin, width = storage.cols;
  const int64_t panel_pitch = round_up(words_in<T>(by_feature ? length : width), kLanes) * kTileCols;
  Word* packed = scratch.get<Word>(ceil_div(by_feature ? width : length, kTileCols) * panel_pitch);
  T* gathered = gathered_scratch.get<T>(kGathered * width);
  for (int64_t first = 0; first < length; first += kGathered) {
    const int64_t count = std::min(kGathered, length - first);
    for (int64_t token = 0; token < count; ++token)
      std::copy_n(reach.at<T>(storage, 0, head, reach.begin + first + token), width, gathered + token * width);
    const Operand<T> source{gathered, by_feature ? width : count, by_feature ? count : width, width, by_feature};
    const int64_t offset = by_feature ? words_in<T>(first) * kTileCols : first / kTileCols * panel_pitch;
    pack<true>(source, packed + offset, kTileCols, panel_pitch);
  }
  return {packed, panel_pitch};
}

// A chunk's rows of (tokens, heads, width), as (1, heads, its tokens, width).
template <class T>
View heads_of(View view, const Queries& chunk) {
  view.data = view.at<T>(0, chunk.first, 0);
  view.size[1] = chunk.count;
  return strips::by_head(view);
}

template <class T>
void attend_long_chunks(const FlatBatch& batch, const std::vector<Queries>& all_chunks) {
  std::vector<Queries> chunks;
  int64_t elements = 0, all_strips = 0;
  for (const Queries& chunk : all_chunks) {
    if (chunk.count <= kFewTokens) continue;
    chunks.push_back(chunk);
    elements += 2 * chunk.count * (chunk.reach.end - chunk.reach.begin) * batch.heads() * batch.q.cols;
    all_strips += ceil_div(chunk.count, strips::kStrip) * batch.heads();
  }
  // Where heads do not share out evenly, each is cut into parts that take every n-th strip, and so cost about the same.
  const int runs = threads_for(all_strips, elements);
  const int64_t heads = batch.heads(), parts = heads % runs ? runs : 1, items = chunks.size() * heads * parts;
  std::atomic<int64_t> next = 0;
  in_parallel(runs, [&](int) {
    static thread_local Scratch scratch[2];
    int64_t packed = -1;
    Right keys{}, values{};
    for (int64_t item; (item = next++) < items;) {
      const int64_t index = item / parts / heads, head = item / parts % heads;
      const Queries& chunk = chunks[index];
      const Band band{true, batch.window, chunk.count, chunk.reach.end - chunk.reach.begin};
      const strips::Problem problem{heads_of<T>(batch.q, chunk), batch.keys, batch.values, View{},     batch.sinks,
                                    batch.scale,                 batch.cap,  band,         {0, View{}}};
      const int64_t source = problem.key_head(head);
      for (int64_t first = item % parts * strips::kStrip; first < chunk.count; first += parts * strips::kStrip) {
        if (const int64_t wanted = index * heads + source; wanted != packed) {
          keys = pack_pages<T>(batch.keys, chunk.reach, source, false, scratch[0]);
          values = pack_pages<T>(batch.values, chunk.reach, source, true, scratch[1]);
          packed = wanted;
        }
        strips::attend<T>({problem, 0, head, first}, keys, values, heads_of<T>(batch.out, chunk));
      }
    }
  });
}

}  // namespace

void paged_attention(View q, View k, View v, View offsets, View chunks, View positions, View tables, View sinks,
                     View keys, View values, View out, View, float scale, float cap, int window) {
  const FlatBatch batch{q, k, v, offsets, chunks, positions, tables, sinks, keys, values, out, scale, cap, window};
  batch.check_shapes();
  const std::vector<Queries> checked = checked_chunks(batch);
  with_type(q, [&](auto type) {
    using T = decltype(type);
    store_chunks<T>(batch, checked);
    attend_short_chunks<T>(batch, checked);
    attend_long_chunks<T>(batch, checked);
  });
}

}  // namespace oslo
