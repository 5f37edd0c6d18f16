// One row's way from logits to a token, on one rank.
//
// It goes in rounds. In each, one method works on this rank's tokens and returns a few numbers, and its `hear` takes
// those of all the ranks, in order. So all ranks come to the same decisions, and no logits travel.
#pragma once

#include "boundary.h"
#include "sampling.h"

namespace oslo::sampling {

class Row {
 public:
  enum class Stage { kTrial, kTopK, kTopP, kDraw, kDone };

  struct Top {
    float score;
    bool is_finite;
    int64_t token;
  };
  struct Kept {
    double mass;   // above the cut
    int64_t ties;  // tokens at the cut
  };
  struct Bid {
    float value = -1, score = 0;  // the highest value wins
    int64_t token = kNotFinite;
  };
  struct Standing {
    double total, not_below;  // the mass of all tokens, and of those that score at least as the trial's winner does
  };

  void start(const View& logits, int64_t index, const Settings& settings, const Split& split);
  Stage stage() const { return stage_; }
  bool is_searching() const { return stage_ == Stage::kTopK || stage_ == Stage::kTopP; }
  Draw draw() const { return draw_; }

  // Reads the logits, with their biases and penalties.
  Top read();
  void hear(const std::vector<Top>& tops);

  // A token that wins the race among all also wins it among those that top-p keeps, and mostly it is one of them.
  // That is quicker to find out than the boundary.
  Bid bid();
  void hear(const std::vector<Bid>& bids);
  Standing rank_winner();
  void hear(const std::vector<Standing>& parts);

  // These two take turns for as long as the row is searching.
  BoundarySearch::Range narrow();
  void hear(const std::vector<BoundarySearch::Range>& ranges);
  BoundarySearch::Measures measure();
  void hear(const std::vector<BoundarySearch::Measures>& parts);

  // After this comes the last round of bids.
  Kept weigh();
  void hear(const std::vector<Kept>& parts);

 private:
  static constexpr int64_t kSpan = 512;

  template <class T>
  Top scan(const T* source);
  bool adjust();
  float floor_of_top_k() const;
  void enter(Stage stage);
  void end_search();
  Bid race() const;
  Bid settle_ties(Bid best);
  Bid find_target() const;

  const View* logits_;
  int64_t index_;
  const Settings* settings_;
  Split split_;
  Stage stage_;
  Draw draw_;
  Bid winner_;

  Scratch scratch_;
  float* scores_;  // padded with -inf to whole spans
  int64_t padded_size_;
  std::vector<float> span_tops_;
  BoundarySearch::Range extent_;  // of this rank's scores
  Weight weight_;

  BoundarySearch search_;
  double limit_;  // of the search. Zero until top-p's first round has the total
  float top_k_cut_;
  float cut_;     // the lowest score that is kept
  double room_;   // the mass that top-p leaves for the tokens at the cut
  double doubt_;  // how far torch's rounding may move that

  std::vector<Kept> spans_;
  double total_;          // the kept mass of all ranks
  double target_;         // of a uniform draw, within this rank's mass. Negative if it falls on another rank
  int64_t dropped_ties_;  // the first so many of this rank's
  // Of the ties of all ranks: how many there are, and the fewest and the most that torch may drop.
  int64_t ties_, fewest_dropped_, most_dropped_;
};

}  // namespace oslo::sampling
