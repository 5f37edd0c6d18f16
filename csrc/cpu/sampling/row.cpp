#include "row.h"

#include "tie_order.h"
#include "twister.h"

namespace oslo::sampling {
namespace {

constexpr double kLeastLogWeight = -68;  // `exponential` gives zero not far below
constexpr double kRounding = 1e-6;       // of torch's cumulative probabilities
constexpr double kLeastTopP = 1e-30;     // which keeps the likeliest token alone, as zero must
constexpr double kUnderOne = 1 - 1e-12;  // so that no rounding takes a target past the last rank's mass

}  // namespace

void Row::start(const View& logits, int64_t index, const Settings& settings, const Split& split) {
  logits_ = &logits;
  index_ = index;
  settings_ = &settings;
  split_ = split;
  padded_size_ = round_up(logits.cols, kSpan);
  scores_ = scratch_.get(padded_size_);
}

Row::Top Row::read() {
  Top top;
  std::fill(scores_ + logits_->cols, scores_ + padded_size_, -kInfinity);
  with_type(*logits_, [&](auto type) { top = scan(logits_->row<decltype(type)>(index_)); });
  return adjust() ? scan(scores_) : top;
}

// Takes the source for the scores, and notes their extent and the top of each span.
template <class T>
Row::Top Row::scan(const T* source) {
  const int64_t size = logits_->cols;
  float* scores = scores_;
  Vec lows = splat(kInfinity);
  Bits nans{};
  span_tops_.clear();
  for (int64_t start = 0; start < size; start += kSpan) {
    Vec tops = splat(-kInfinity);
    for_vectors(std::min(kSpan, size - start), [&](int64_t i, int n) OSLO_INLINE {
      const Vec v = fetch(source + start + i, n);
      store(scores + start + i, n, v);
      tops = larger(first(n, v, -kInfinity), tops);
      lows = first(n, v, kInfinity) < lows ? v : lows;
      nans |= (Bits)(v != v);
    });
    span_tops_.push_back(largest(tops));
  }
  const auto best_span = std::max_element(span_tops_.begin(), span_tops_.end());
  const float top = size ? *best_span : -kInfinity;
  const float* best = std::find(scores + (best_span - span_tops_.begin()) * kSpan, scores + size, top);
  extent_ = {-largest(-lows), top};
  return {top, !lanes_where(nans) && top < kInfinity, split_.start + (best - scores)};
}

// Returns whether the settings ask for anything.
bool Row::adjust() {
  const Settings& settings = *settings_;
  const int64_t start = split_.start, size = logits_->cols;
  float* scores = scores_;
  const auto is_here = [=](int64_t token) { return token >= start && token < start + size; };

  // Calls change(score, count) once for each token that occurs from position `from` on.
  const auto for_distinct = [&](int64_t from, auto change) {
    static thread_local Scratch scratch;
    int32_t* counts = scratch.get<int32_t>(size);  // zeros between calls
    const int64_t *begin = settings.tokens + from, *end = settings.tokens + settings.token_count;
    for (const int64_t* token = begin; token < end; ++token)
      if (is_here(*token)) ++counts[*token - start];
    for (const int64_t* token = begin; token < end; ++token)
      if (is_here(*token) && counts[*token - start])
        change(scores[*token - start], std::exchange(counts[*token - start], 0));
  };

  for (const auto& [token, bias] : settings.biases)
    if (is_here(token)) scores[token - start] += bias;
  if (const float penalty = settings.repetition_penalty; penalty != 1)
    for_distinct(0, [=](float& score, int) { score = score < 0 ? score * penalty : score / penalty; });
  if (settings.presence_penalty || settings.frequency_penalty)
    for_distinct(settings.answer_start, [&](float& score, int count) {
      score -= settings.presence_penalty + settings.frequency_penalty * count;
    });
  if (const uint8_t* allowed = settings.allowed)
    for (int64_t i = 0; i < size; ++i) scores[i] = allowed[start + i] ? scores[i] : -kInfinity;
  return !settings.biases.empty() || settings.token_count > 0 || settings.allowed;
}

void Row::hear(const std::vector<Top>& tops) {
  Top top = tops[0];
  bool is_finite = true;
  for (const Top& other : tops) {
    is_finite &= other.is_finite;
    if (other.score > top.score) top = other;
  }
  draw_ = {!is_finite ? kNotFinite : top.score == -kInfinity ? kNoneLeft : top.token, 0};
  const bool is_greedy = settings_->temperature == 0;
  if (draw_.token < 0 || (is_greedy && !settings_->wants_logprob)) return enter(Stage::kDone);

  const double temperature = is_greedy ? 1 : std::clamp(settings_->temperature, 1e-30, 1e30);
  weight_ = {top.score, float(1 / temperature)};
  cut_ = std::max<double>(top.score + kLeastLogWeight * temperature, kLowest);
  top_k_cut_ = -kInfinity;
  room_ = kInfinity;
  doubt_ = 0;
  enter(is_greedy ? Stage::kDraw : Stage::kTrial);
}

// Or the next stage that the settings ask for.
void Row::enter(Stage stage) {
  const Settings& settings = *settings_;
  const bool has_top_k = settings.top_k > 0 && settings.top_k < split_.vocabulary;
  const bool keeps_most = settings.top_p >= 0.5 && settings.top_p < 1 && !has_top_k && settings.min_p <= 0;
  const bool is_trial_enough = settings.generator_state && !settings.wants_logprob;
  if (stage == Stage::kTrial && !(keeps_most && is_trial_enough)) stage = Stage::kTopK;
  if (stage == Stage::kTopK && !has_top_k) stage = Stage::kTopP;
  if (stage == Stage::kTopP && settings.top_p >= 1) stage = Stage::kDraw;
  stage_ = stage;
  if (is_searching()) {
    search_.start(scores_, padded_size_, stage == Stage::kTopK ? floor_of_top_k() : cut_);
    limit_ = stage == Stage::kTopK ? settings.top_k : 0;
  } else if (stage == Stage::kDraw && settings.temperature > 0 && settings.min_p > 0) {
    const float least = weight_.top + std::log(std::min(settings.min_p, 1.)) / weight_.inverse_temperature;
    if (least > cut_) {
      cut_ = least;
      room_ = kInfinity;
    }
  }
}

Row::Standing Row::rank_winner() {
  const Weight weight = weight_;
  const float winner = winner_.score;
  Standing standing{};
  for (const float* span = scores_; span < scores_ + padded_size_; span += kSpan) {
    Vec total{}, not_below{};
    for (int64_t i = 0; i < kSpan; i += kLanes) {
      const Vec v = load(span + i, kLanes), weights = weight(v);
      total += weights;
      not_below = v >= winner ? not_below + weights : not_below;
    }
    standing = {standing.total + sum(total), standing.not_below + sum(not_below)};
  }
  return standing;
}

void Row::hear(const std::vector<Standing>& parts) {
  double total = 0, ahead = -weight_(winner_.score);  // with all its ties
  for (const Standing& part : parts) {
    total += part.total;
    ahead += part.not_below;
  }
  draw_.token = winner_.token;
  enter(ahead < (settings_->top_p - kRounding) * total ? Stage::kDone : Stage::kTopP);
}

// If k spans reach a score, so do k tokens.
float Row::floor_of_top_k() const {
  if (settings_->top_k > int64_t(span_tops_.size())) return kLowest;
  std::vector<float> tops = span_tops_;
  const auto kth = tops.end() - settings_->top_k;
  std::nth_element(tops.begin(), kth, tops.end());
  return std::max(*kth, kLowest);
}

BoundarySearch::Range Row::narrow() {
  const bool has_all_tokens = limit_ == 0 && top_k_cut_ == -kInfinity;
  return has_all_tokens ? BoundarySearch::Range{std::max(extent_.low, cut_), extent_.high} : search_.narrow();
}

void Row::hear(const std::vector<BoundarySearch::Range>& ranges) {
  BoundarySearch::Range whole;
  for (const auto& range : ranges) whole = {std::min(whole.low, range.low), std::max(whole.high, range.high)};
  search_.divide(whole);
}

BoundarySearch::Measures Row::measure() {
  if (stage_ == Stage::kTopP) return search_.measure(weight_);
  return search_.measure([](Vec) OSLO_INLINE { return splat(1); });
}

void Row::hear(const std::vector<BoundarySearch::Measures>& parts) {
  BoundarySearch::Measures measures{};
  for (const auto& part : parts)
    for (size_t bin = 0; bin < part.size(); ++bin) measures[bin] += part[bin];
  if (limit_ == 0) {
    // A row that follows torch keeps all that torch might, and gives up if the token that wins is in doubt.
    doubt_ = settings_->generator_state ? kRounding * measures[0] : 0;
    limit_ = std::min(std::max(settings_->top_p, kLeastTopP) * measures[0] + doubt_, measures[0]);
  }
  search_.choose_bin(measures, limit_);
  if (search_.is_found()) end_search();
}

void Row::end_search() {
  cut_ = std::max(search_.boundary(), cut_);
  if (stage_ == Stage::kTopK) {
    top_k_cut_ = search_.boundary();
    return enter(Stage::kTopP);
  }
  room_ = limit_ - search_.above();
  enter(Stage::kDraw);
}

Row::Kept Row::weigh() {
  const Weight weight = weight_;
  const float cut = cut_;
  const bool needs_mass = !settings_->generator_state || settings_->wants_logprob;
  Kept kept{};
  spans_.assign(span_tops_.size(), Kept{});
  for (size_t span = 0; span < spans_.size(); ++span) {
    if (span_tops_[span] < cut) continue;
    const float *begin = scores_ + span * kSpan, *end = begin + kSpan;
    Vec masses{};
    int64_t ties = 0;
    for (const float* at = begin; at < end; at += kLanes) {
      const Vec v = load(at, kLanes);
      ties += __builtin_popcount(lanes_where(v == cut));
      if (needs_mass) masses += v > cut ? weight(v) : Vec{};
    }
    spans_[span] = {sum(masses), ties};
    kept.mass += spans_[span].mass;
    kept.ties += ties;
  }
  return kept;
}

// Of equal tokens at the cut, top-p keeps as many as it has room for. They are the last ones, as after a stable sort.
void Row::hear(const std::vector<Kept>& parts) {
  ties_ = 0;
  for (const Kept& part : parts) ties_ += part.ties;
  const double each = weight_(cut_), fewest_kept = cut_ == weight_.top ? 1 : 0;
  const auto dropped_with = [&](double room) {
    return ties_ - int64_t(std::fmax(std::fmin(std::ceil(room / each), ties_), fewest_kept));
  };
  fewest_dropped_ = dropped_with(room_);
  most_dropped_ = dropped_with(room_ - 2 * doubt_);
  int64_t dropped = dropped_with(room_ - doubt_);

  std::vector<double> masses;
  total_ = 0;
  for (const Kept& part : parts) {
    const int64_t here = std::min(dropped, part.ties);
    if (int(masses.size()) == split_.rank) dropped_ties_ = here;
    dropped -= here;
    masses.push_back(part.mass + (part.ties - here) * each);
    total_ += masses.back();
  }
  target_ = settings_->uniform * total_ * kUnderOne;
  for (int rank = 0; rank < split_.rank; ++rank) target_ -= masses[rank];
  if (target_ >= masses[split_.rank]) target_ = -1;
}

Row::Bid Row::bid() {
  if (settings_->temperature == 0) return {0, weight_.top, draw_.token};
  if (!settings_->generator_state) return target_ < 0 ? Bid{} : find_target();
  const Bid best = race();
  if (stage_ == Stage::kTrial) return best;
  const bool is_in_doubt = best.score == cut_ && most_dropped_ > 0;
  return is_in_doubt && settings_->knows_tie_order && !split_.channel ? settle_ties(best) : best;
}

// Drops the very ties that transformers does, which sorts the scores after the temperature and top-k.
Row::Bid Row::settle_ties(Bid best) {
  const float temperature = settings_->temperature;
  std::vector<ScoredToken> all(logits_->cols);
  for (int32_t token = 0; token < logits_->cols; ++token)
    all[token] = {scores_[token] < top_k_cut_ ? -kInfinity : scores_[token] / temperature, token};
  if (!std::isfinite(weight_.top / temperature)) return best;
  const std::vector<int32_t> ties = ties_in_order(std::move(all), cut_ / temperature);
  if (int64_t(ties.size()) != ties_) return best;

  for (int64_t i = 0; i < fewest_dropped_; ++i) scores_[ties[i]] = -kInfinity;
  best = race();
  if (!std::count(ties.begin(), ties.begin() + most_dropped_, best.token)) most_dropped_ = 0;
  return best;
}

// The largest of probability / exponential noise is a sample, and is how `torch.multinomial` takes one.
Row::Bid Row::race() const {
  const Weight weight = weight_;
  const float cut = cut_;
  Twister twister(settings_->generator_state);
  int64_t passed = 0;  // tokens whose noise the twister has gone by
  Bid best;
  for (size_t span = 0; span < span_tops_.size(); ++span) {
    if (span_tops_[span] < cut) continue;
    const float most_weight = 1.001f * weight(span_tops_[span]);  // with room for rounding
    const int64_t first_token = split_.start + span * kSpan;
    alignas(64) uint32_t words[2 * kSpan];
    alignas(64) float least_noise[kSpan];
    twister.skip(2 * (first_token - passed));
    twister.take(words, 2 * kSpan);
    passed = first_token + kSpan;
    Vec least = splat(1);
    for (int64_t i = 0; i < kSpan; i += kLanes) {
      const Vec noise = least_noise_of(words + 2 * i);
      store(least_noise + i, kLanes, noise);
      least = noise < least ? noise : least;
    }
    if (!lanes_where(best.value * least <= most_weight)) continue;
    for (int64_t i = 0; i < kSpan; i += kLanes) {
      const Vec needed = best.value * load(least_noise + i, kLanes);  // a weight, to have any hope
      if (!lanes_where(needed <= most_weight)) continue;
      const Vec v = load(scores_ + span * kSpan + i, kLanes), weights = weight(v);
      uint32_t hopeful = lanes_where(v >= cut) & lanes_where(weights >= needed);
      for (; hopeful; hopeful &= hopeful - 1) {
        const int lane = __builtin_ctz(hopeful);
        const float value = weights[lane] / noise_of(words + 2 * (i + lane));
        if (value > best.value) best = {value, v[lane], first_token + i + lane};
      }
    }
  }
  return best;
}

// The token at which the kept mass passes the target. If rounding leaves it short, the last one that was kept.
Row::Bid Row::find_target() const {
  const double each = weight_(cut_);
  double before = 0, target = 0;
  int64_t dropped = dropped_ties_, start = 0, dropped_in_span = 0;
  for (size_t span = 0; span < spans_.size() && before <= target_; ++span) {
    const int64_t here = std::min(dropped, spans_[span].ties);
    dropped -= here;
    const double mass = spans_[span].mass + (spans_[span].ties - here) * each;
    if (mass == 0) continue;
    start = span * kSpan;
    dropped_in_span = here;
    target = target_ - before;
    before += mass;
  }

  Bid found;
  for (int64_t i = start; i < start + kSpan && target >= 0; i += kLanes) {
    const Vec v = load(scores_ + i, kLanes), weights = weight_(v);
    for (uint32_t kept = lanes_where(v >= cut_); kept && target >= 0; kept &= kept - 1) {
      const int lane = __builtin_ctz(kept);
      if (v[lane] == cut_ && dropped_in_span-- > 0) continue;
      found = {1, v[lane], split_.start + i + lane};
      target -= weights[lane];
    }
  }
  return found;
}

void Row::hear(const std::vector<Bid>& bids) {
  winner_ = bids[0];
  for (const Bid& other : bids)
    if (other.value > winner_.value) winner_ = other;
  if (stage_ == Stage::kTrial) return;
  const bool is_close = settings_->generator_state && most_dropped_ > 0 && winner_.score == cut_;
  const double log_weight = (double(winner_.score) - weight_.top) * weight_.inverse_temperature;
  draw_ = {is_close ? kTooClose : winner_.token, settings_->wants_logprob ? log_weight - std::log(total_) : 0};
  stage_ = Stage::kDone;
}

}  // namespace oslo::sampling
