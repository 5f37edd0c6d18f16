#include "row.h"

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
  stage_ = Stage::kTopK;
  padded_size_ = round_up(logits.cols, kSpan);
  scores_ = scratch_.get(padded_size_);
}

Row::Top Row::read() {
  const int64_t size = logits_->cols;
  float* scores = scores_;
  with_type(*logits_, [&](auto type) {
    const auto* logits = logits_->row<decltype(type)>(index_);
    for_vectors(size, [=](int64_t i, int n) OSLO_INLINE { store(scores + i, kLanes, fetch(logits + i, n)); });
  });
  std::fill(scores + size, scores + padded_size_, -kInfinity);
  adjust();

  float top = -kInfinity;
  int64_t top_span = 0;
  uint32_t nans = 0;
  for (int64_t start = 0; start < padded_size_; start += kSpan) {
    Vec tops = splat(-kInfinity), other_tops = tops;
    for (int64_t i = start; i < start + kSpan; i += 2 * kLanes) {
      const Vec v = load(scores + i, kLanes), other = load(scores + i + kLanes, kLanes);
      tops = larger(v, tops);
      other_tops = larger(other, other_tops);
      nans |= lanes_where(v != v) | lanes_where(other != other);
    }
    if (const float raised = largest(larger(tops, other_tops)); raised > top) {
      top = raised;
      top_span = start;
    }
  }
  return {top, !nans && top < kInfinity, split_.start + (std::find(scores + top_span, scores + size, top) - scores)};
}

void Row::adjust() {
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
  room_ = kInfinity;
  doubt_ = 0;
  enter(is_greedy ? Stage::kDraw : Stage::kTopK);
}

// Or the next stage that the settings ask for.
void Row::enter(Stage stage) {
  const Settings& settings = *settings_;
  if (stage == Stage::kTopK && (settings.top_k <= 0 || settings.top_k >= split_.vocabulary)) stage = Stage::kTopP;
  if (stage == Stage::kTopP && settings.top_p >= 1) stage = Stage::kDraw;
  stage_ = stage;
  if (is_searching()) {
    search_.start(scores_, padded_size_, cut_);
    limit_ = stage == Stage::kTopK ? settings.top_k : 0;
  } else if (stage == Stage::kDraw && settings.temperature > 0 && settings.min_p > 0) {
    const float least = weight_.top + std::log(std::min(settings.min_p, 1.)) / weight_.inverse_temperature;
    if (least > cut_) {
      cut_ = least;
      room_ = kInfinity;
    }
  }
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
    limit_ = std::max(settings_->top_p, kLeastTopP) * measures[0] + doubt_;
  }
  search_.choose_bin(measures, limit_);
  if (search_.is_found()) end_search();
}

void Row::end_search() {
  cut_ = search_.boundary();
  if (stage_ == Stage::kTopK) return enter(Stage::kTopP);
  room_ = limit_ - search_.above();
  enter(Stage::kDraw);
}

Row::Kept Row::weigh() {
  const Weight weight = weight_;
  const float cut = cut_;
  Kept kept{};
  spans_.clear();
  for (const float* span = scores_; span < scores_ + padded_size_; span += kSpan) {
    Vec masses{}, ties{}, tops = splat(-kInfinity);
    for (int64_t i = 0; i < kSpan; i += kLanes) tops = larger(load(span + i, kLanes), tops);
    for (int64_t i = 0, size = lanes_where(tops >= cut) ? kSpan : 0; i < size; i += kLanes) {
      const Vec v = load(span + i, kLanes);
      masses = v > cut ? masses + weight(v) : masses;
      ties = v == cut ? ties + 1 : ties;
    }
    spans_.push_back({sum(masses), int64_t(sum(ties))});
    kept.mass += spans_.back().mass;
    kept.ties += spans_.back().ties;
  }
  return kept;
}

// Of equal tokens at the cut, top-p keeps as many as it has room for. They are the last ones, as after a stable sort.
void Row::hear(const std::vector<Kept>& parts) {
  int64_t ties = 0;
  for (const Kept& part : parts) ties += part.ties;
  const double each = weight_(cut_);
  const bool is_top_alone = ties == 1 && cut_ == weight_.top;
  is_cut_in_doubt_ = !is_top_alone && room_ - (ties - 1) * each <= 2 * doubt_;
  const double fewest = cut_ == weight_.top ? 1 : 0, kept = std::ceil((room_ - doubt_) / each);
  int64_t dropped = ties - int64_t(std::fmax(std::fmin(kept, ties), fewest));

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
  if (settings_->generator_state) return race();
  return target_ < 0 ? Bid{} : find_target();
}

// The largest of probability / exponential noise is a sample, and is how `torch.multinomial` takes one.
Row::Bid Row::race() const {
  const Weight weight = weight_;
  const float cut = cut_;
  Twister twister(settings_->generator_state);
  int64_t passed = 0;  // tokens whose noise the twister has gone by
  Bid best;
  for (size_t span = 0; span < spans_.size(); ++span) {
    if (spans_[span].mass == 0 && spans_[span].ties == 0) continue;
    const int64_t first_token = split_.start + span * kSpan;
    alignas(64) uint32_t words[2 * kSpan];
    twister.skip(2 * (first_token - passed));
    twister.take(words, 2 * kSpan);
    passed = first_token + kSpan;
    for (int64_t i = 0; i < kSpan; i += kLanes) {
      const Vec v = load(scores_ + span * kSpan + i, kLanes), weights = weight(v);
      uint32_t hopeful = lanes_where(v >= cut) & lanes_where(weights >= best.value * least_noise_of(words + 2 * i));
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
  Bid best = bids[0];
  for (const Bid& other : bids)
    if (other.value > best.value) best = other;
  const bool is_close = settings_->generator_state && is_cut_in_doubt_ && best.score == cut_;
  const double log_weight = (double(best.score) - weight_.top) * weight_.inverse_temperature;
  draw_ = {is_close ? kTooClose : best.token, log_weight - std::log(total_)};
  stage_ = Stage::kDone;
}

}  // namespace oslo::sampling
