#include "engine/request/row_sums.h"

#include <cmath>

#include "accessor/vectors.h"
#include "base/prefetch.h"
#include "engine/request/requests.h"

namespace sparsekv {
namespace {

// Adds a push's tallies, or their defaults, to those of `sums`.
class TallyAdder {
 public:
  TallyAdder(const WriteOp& push, Gradients& sums) : sums_(sums) {
    for (const ColumnIn& column : push.columns) {
      if (column.name == kCount) counts_ = column.bytes;
      if (column.name == kShow) shows_ = column.bytes;
      if (column.name == kClick) clicks_ = column.bytes;
    }
    with_clicks_ = !shows_.empty() || !clicks_.empty() || !sums.shows.empty();
    if (with_clicks_ && sums.shows.empty()) {
      sums.shows = sums.counts;
      sums.clicks.resize(sums.counts.size());
    }
  }

  // `place` may be one past the end.
  void Add(size_t position, size_t place) const {
    const auto add = [&](Bytes given, double fallback,
                         std::vector<double>& to) __attribute__((always_inline)) {
      const double value =
          given.empty() ? fallback : LoadUnaligned<double>(&given[position * sizeof(double)]);
      double& sum = place < to.size() ? to[place] : to.emplace_back();
      // A value that is out of range stays so, to be refused.
      sum = value >= 0 && value <= kMaxTally ? std::min(sum + value, kMaxTally) : NAN;
      return value;
    };
    const double count = add(counts_, 1, sums_.counts);
    if (!with_clicks_) return;
    add(shows_, count, sums_.shows);
    add(clicks_, 0, sums_.clicks);
  }

 private:
  Gradients& sums_;
  Bytes counts_;
  Bytes shows_;
  Bytes clicks_;
  bool with_clicks_;
};

}  // namespace

void Gradients::Append(const WriteOp& push) {
  const TallyAdder tallies(push, *this);
  for (size_t i = 0; i < push.keys.size(); ++i) tallies.Add(i, keys.size() + i);
  keys.insert(keys.end(), push.keys.begin(), push.keys.end());
  const std::span<const float> given = SpanOf<float>(push.columns[0].bytes);
  rows.insert(rows.end(), given.begin(), given.end());
}

std::vector<ColumnIn> Gradients::columns() const {
  std::vector<ColumnIn> columns{{kWeights, std::as_bytes(std::span(rows))}};
  if (std::ranges::any_of(counts, [](double count) { return count != 1; }))
    columns.push_back({kCount, std::as_bytes(std::span(counts))});
  if (!shows.empty()) {
    columns.push_back({kShow, std::as_bytes(std::span(shows))});
    columns.push_back({kClick, std::as_bytes(std::span(clicks))});
  }
  return columns;
}

void RowSums::Add(const WriteOp& push) {
  const std::span<const float> rows = SpanOf<float>(push.columns[0].bytes);
  if (size() == 0) {
    places_.reserve(push.keys.size());
    sums_.rows.reserve(rows.size());
  }
  // The places come first, so that each loop knows what to prefetch.
  constexpr size_t kAhead = 8;
  const size_t count = push.keys.size();
  const Buffer<uint32_t> places(count);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) places_.prefetch(push.keys[i + kAhead]);
    const auto [place, added] = places_.try_emplace(push.keys[i], size());
    if (added) sums_.keys.push_back(push.keys[i]);
    places[i] = place->second;
  }
  const TallyAdder tallies(push, sums_);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count && places[i + kAhead] * dim_ < sums_.rows.size())
      PrefetchBytes(&sums_.rows[places[i + kAhead] * dim_],
                    sizeof(float) * std::min<size_t>(dim_, 32));
    const float* row = &rows[i * dim_];
    if (places[i] * dim_ == sums_.rows.size()) {
      sums_.rows.insert(sums_.rows.end(), row, row + dim_);
    } else {
      AddTo(sums_.rows.data() + places[i] * dim_, row, dim_);
    }
    tallies.Add(i, places[i]);
  }
}

}  // namespace sparsekv
