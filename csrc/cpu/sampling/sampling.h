// Chooses each row's next token. oslo/kernels/sampling.py says what the settings mean.
#pragma once

#include <vector>

#include "../../common/view.h"
#include "../channel.h"

namespace oslo::sampling {

// In a token's place.
constexpr int64_t kNotFinite = -1, kNoneLeft = -2, kTooClose = -3;

struct Settings {
  double temperature, top_p, min_p;
  int64_t top_k;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int64_t, float>> biases;
  const int64_t* tokens;  // those so far
  int64_t token_count, answer_start;
  const uint8_t* allowed;          // for each token of the whole vocabulary, or null
  const uint8_t* generator_state;  // torch's, at the start of this row's noise. If null, `uniform` decides
  double uniform;
  bool wants_logprob;
  bool knows_tie_order;  // torch sorts as tie_order.h has it
};

struct Draw {
  int64_t token;
  double logprob;
};

// The part of the vocabulary that this rank has the logits of. Without a channel it is the whole.
struct Split {
  int64_t start, vocabulary;
  int rank;
  Channel* channel;
};

std::vector<Draw> sample(const View& logits, const std::vector<Settings>& settings, const Split& split);

// Moves each generator past the noise of its rows. `owners` has the generator of each row, or -1, and the row of
// `starts` gets that generator's state as it comes to the row.
void reserve_noise(const std::vector<View>& generator_states, const std::vector<int>& owners, View starts,
                   int64_t vocabulary);

}  // namespace oslo::sampling
