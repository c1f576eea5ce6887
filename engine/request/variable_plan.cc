#include "engine/request/variable_plan.h"

#include <algorithm>
#include <bit>

#include "accessor/vectors.h"
#include "engine/request/requests.h"
#include "sparsekv/large_scale_kv.h"
#include "table/memory_pool.h"

namespace sparsekv {
namespace {

constexpr size_t kFloatsPerLine = kCacheLineBytes / sizeof(float);

size_t WholeLines(size_t floats) {
  return DivideRoundingUp(floats, kFloatsPerLine) * kFloatsPerLine;
}

// Aligned to a cache line, so that no vector load straddles two.
std::shared_ptr<float[]> AllocateRows(size_t floats) {
  const auto memory = std::make_shared_for_overwrite<float[]>(floats + kFloatsPerLine);
  const size_t gap = -reinterpret_cast<uintptr_t>(memory.get()) % kCacheLineBytes / sizeof(float);
  return {memory, memory.get() + gap};
}

}  // namespace

WriteOp PlannedPush::op(std::optional<double> lr) const {
  WriteOp push{
      .variable = plan->variable(), .keys = plan->keys(), .lr = lr, .notes = &plan->notes()};
  push.columns.reserve(4);
  push.columns.push_back({kWeights, std::as_bytes(rows)});
  for (const auto& [name, tally] :
       {std::pair(kCount, &counts), {kShow, &shows}, {kClick, &clicks}}) {
    if (!tally->empty()) push.columns.push_back({name, std::as_bytes(std::span(*tally))});
  }
  return push;
}

StatusOr<std::vector<std::shared_ptr<VariablePlan>>> VariablePlan::Pull(
    Store& store, std::span<const std::vector<Lookup>> lookups, bool will_push) {
  const bool store_is_here = dynamic_cast<LargeScaleKV*>(&store) != nullptr;
  std::vector<std::shared_ptr<VariablePlan>> plans(lookups.size());
  RETURN_IF_ERROR(CheckWithFreshSchemas([&](Store::Lookup freshness) -> Status {
    RequestSize size;
    size_t floats = 0;
    for (size_t i = 0; i < plans.size(); ++i) {
      const std::string_view name = lookups[i].at(0).variable;
      ASSIGN_OR_RETURN(const auto schema, store.FindSchema(name, freshness));
      VariablePlan& plan = *(plans[i] = std::make_shared<VariablePlan>());
      RETURN_IF_ERROR(InVariable(plan.Start(lookups[i], schema->spec.dim, store_is_here), name));
      RETURN_IF_ERROR(InVariable(size.Add(plan.keys_.size(), plan.dim_ * sizeof(float)), name));
      plan.notes_.will_push = will_push;
      if (plan.notes_.distinct) floats += WholeLines(plan.keys_.size() * plan.dim_);
    }
    // One allocation for all variables. glibc would return many smaller ones to the system after
    // each step, and then fault them in again.
    const std::shared_ptr<float[]> memory = AllocateRows(floats);
    float* unused = memory.get();
    std::vector<ReadOp> reads;
    reads.reserve(plans.size());
    for (size_t i = 0; i < plans.size(); ++i) {
      VariablePlan& plan = *plans[i];
      std::span<float> rows = lookups[i][0].output;
      if (plan.notes_.distinct) {
        rows = {unused, plan.keys_.size() * plan.dim_};
        plan.rows_ = {memory, std::exchange(unused, unused + WholeLines(rows.size()))};
      }
      reads.push_back({.variable = plan.variable_,
                       .keys = plan.keys_,
                       .columns = {{kWeights, std::as_writable_bytes(rows)}},
                       .missing = lookups[i][0].missing,
                       .notes = &plan.notes_});
    }
    return store.Read(reads);
  }));

  for (size_t i = 0; i < plans.size(); ++i) {
    const VariablePlan& plan = *plans[i];
    for (size_t j = 0; plan.notes_.distinct && j < plan.uses_.size(); ++j) {
      const Lookup& lookup = lookups[i][j];
      PoolDistinct(plan.BagsOf(plan.uses_[j]), plan.RowsOf(plan.uses_[j]), plan.rows_.get(),
                   lookup.output.data(), std::max(lookup.stride, plan.dim_));
    }
  }
  return plans;
}

Status VariablePlan::Start(std::span<const Lookup> lookups, size_t dim, bool store_is_here) {
  variable_ = lookups[0].variable;
  dim_ = dim;
  size_t total = 0;
  for (const Lookup& lookup : lookups) {
    const Use& use = uses_.emplace_back(Use{std::exchange(total, total + lookup.keys.size()),
                                            lookup.keys.size(),
                                            {lookup.bounds.begin(), lookup.bounds.end()},
                                            {lookup.weights.begin(), lookup.weights.end()},
                                            lookup.mean});
    if (!use.bounds.empty()) {
      RETURN_IF_ERROR(CheckBags(BagsOf(use), use.keys));
    } else if (use.mean || !use.weights.empty()) {
      return InvalidArgument("a mean and weights need bounds");
    }
    if (lookup.missing != lookups[0].missing)
      return InvalidArgument("its lookups differ in what a missing key reads as");
    RETURN_IF_ERROR(CheckFits(use, lookup.output.size(), lookup.stride));
  }
  RETURN_IF_ERROR(RequestSize().Add(total, 0));

  // A store in this process reads plain rows straight into the output, which is faster than
  // merging first and copying them twice.
  const Lookup& first = lookups[0];
  if (store_is_here && lookups.size() == 1 && first.bounds.empty() && first.stride <= dim) {
    key_memory_ = Buffer<Key>(total);
    std::ranges::copy(first.keys, key_memory_.data());
    keys_ = key_memory_.span();
  } else {
    MergeRepeats(lookups, total);
  }
  return OkStatus();
}

// Whether a key is new cannot be predicted, so the loop has no branch on that. A slot of the hash
// table holds an index into `seen`, or 0 if it is empty. seen[0] is always the key that is sought,
// so a search ends at an empty slot just as it does at a match.
void VariablePlan::MergeRepeats(std::span<const Lookup> lookups, size_t total) {
  // A small table is kept sparse, since collisions do cost mispredicted branches.
  std::vector<uint32_t> slots(
      std::bit_ceil(std::max(2 * total, std::min<size_t>(8 * total, 65536))));
  const size_t mask = slots.size() - 1;
  key_memory_ = Buffer<Key>(total + 1);
  row_of_ = Buffer<uint32_t>(total);
  Key* const seen = key_memory_.data();
  uint32_t* row_of = row_of_.data();
  uint32_t count = 0;
  for (const Lookup& lookup : lookups) {
    for (const Key key : lookup.keys) {
      seen[0] = seen[count + 1] = key;
      size_t slot = HashKey(key) & mask;
      while (seen[slots[slot]] != key) [[unlikely]]
        slot = (slot + 1) & mask;
      const uint32_t is_new = slots[slot] == 0 ? 1 : 0;
      count += is_new;
      *row_of++ = (slots[slot] += count * is_new) - 1;
    }
  }
  keys_ = {seen + 1, count};
  notes_.distinct = true;
}

Status VariablePlan::CheckFits(const Use& use, size_t floats, size_t stride) const {
  const size_t rows = use.outputs();
  if (stride != 0 && (stride < dim_ || stride > UINT32_MAX))
    return InvalidArgument("a stride of {} does not fit rows of width {}", stride, dim_);
  const size_t needed = rows == 0 ? 0 : (rows - 1) * std::max(stride, dim_) + dim_;
  if (floats == needed) return OkStatus();
  return InvalidArgument("got {} values, and {} rows of width {} need {}", floats, rows, dim_,
                         needed);
}

Status VariablePlan::CheckGradients(std::span<const Gradient> gradients) const {
  if (gradients.size() != uses_.size())
    return InvalidArgument("got {} gradients for {} lookups", gradients.size(), uses_.size());
  for (size_t i = 0; i < uses_.size(); ++i) {
    const Gradient& gradient = gradients[i];
    RETURN_IF_ERROR(CheckFits(uses_[i], gradient.values.size(), gradient.stride));
    if (i != 0 && gradient.lr != gradients[0].lr)
      return InvalidArgument("its gradients have different rates, and it takes one step");
    for (const std::span<const double> tally : {gradient.shows, gradient.clicks}) {
      if (!tally.empty() && tally.size() != uses_[i].keys)
        return InvalidArgument("got {} shows or clicks for {} keys", tally.size(), uses_[i].keys);
    }
  }
  return OkStatus();
}

std::vector<double> VariablePlan::SumTally(std::span<const Gradient> gradients,
                                           std::span<const double> Gradient::* tally,
                                           double fallback) const {
  if (!notes_.distinct) return {(gradients[0].*tally).begin(), (gradients[0].*tally).end()};
  if (std::ranges::all_of(gradients, &std::span<const double>::empty, tally)) return {};
  std::vector<double> sums(keys_.size());
  for (size_t i = 0; i < uses_.size(); ++i) {
    const std::span<const double> given = gradients[i].*tally;
    const std::span<const uint32_t> rows = RowsOf(uses_[i]);
    for (size_t j = 0; j < rows.size(); ++j)
      AddTally(sums[rows[j]], given.empty() ? fallback : given[j]);
  }
  return sums;
}

StatusOr<PlannedPush> VariablePlan::Sum(std::span<const Gradient> gradients, Sent sent) {
  RETURN_IF_ERROR(InVariable(CheckGradients(gradients), variable_));
  PlannedPush push{.plan = shared_from_this(),
                   .rows = gradients[0].values,
                   .shows = SumTally(gradients, &Gradient::shows, 1),
                   .clicks = SumTally(gradients, &Gradient::clicks, 0)};
  const size_t floats = keys_.size() * dim_;
  if (!notes_.distinct && sent == Sent::kAtOnce && push.rows.size() == floats) return push;

  const bool reuse = notes_.distinct && !rows_taken_.exchange(true);
  push.owner = reuse ? std::move(rows_) : AllocateRows(floats);
  float* const sums = push.owner.get();
  push.rows = {sums, floats};
  if (!notes_.distinct) {
    const size_t stride = std::max(gradients[0].stride, dim_);
    for (size_t i = 0; i < keys_.size(); ++i)
      std::copy_n(&gradients[0].values[i * stride], dim_, sums + i * dim_);
    return push;
  }

  // Adding to -0 keeps every bit of the first gradient, even if that is a zero.
  Fill({sums, floats}, -0.0F);
  for (size_t i = 0; i < uses_.size(); ++i) {
    SumGradients(BagsOf(uses_[i]), RowsOf(uses_[i]), gradients[i].values.data(),
                 std::max(gradients[i].stride, dim_), sums);
  }
  // Admission counts each appearance of a key, and a configure may turn it on before the push.
  if (row_of_.size() != keys_.size()) {
    std::vector<int32_t> counts(keys_.size());
    for (const uint32_t row : row_of_.span()) ++counts[row];
    push.counts.assign(counts.begin(), counts.end());
  }
  return push;
}

}  // namespace sparsekv
