// Binds the plans of training steps.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "engine/request/variable_plan.h"
#include "python/bindings.h"

namespace sparsekv::python {
namespace {

// Its rows may lie apart, as the columns of a wider matrix do. The package sees to it that each
// row is contiguous.
template <typename Float>
using Matrix = nb::ndarray<Float, nb::ndim<2>, nb::device::cpu>;
using Integers = Array<const int64_t>;
using Tally = std::optional<Array<const double>>;
// Keys, output, bounds, weights and mean.
using LookupFields = std::tuple<Integers, Matrix<float>, std::optional<Integers>,
                                std::optional<Array<const float>>, bool>;
// A variable's name, whether its missing keys read as zeros, and its lookups.
using VariableFields = std::tuple<std::string, bool, std::vector<LookupFields>>;
// Values, shows and clicks.
using GradientFields = std::tuple<Matrix<const float>, Tally, Tally>;

template <typename Float>
size_t StrideOf(const Matrix<Float>& matrix) {
  if (matrix.shape(0) <= 1) return matrix.shape(1);
  if (matrix.stride(0) < static_cast<int64_t>(matrix.shape(1)) ||
      (matrix.shape(1) > 1 && matrix.stride(1) != 1))
    throw nb::value_error("a matrix's rows must be contiguous, and must not overlap");
  return matrix.stride(0);
}

template <typename Float>
std::span<Float> ViewRows(const Matrix<Float>& matrix) {
  if (matrix.size() == 0) return {};
  return {matrix.data(), (matrix.shape(0) - 1) * StrideOf(matrix) + matrix.shape(1)};
}

template <typename T>
std::span<T> ViewIfGiven(const std::optional<Array<T>>& array) {
  return array ? View(*array) : std::span<T>();
}

std::vector<std::shared_ptr<VariablePlan>> Pull(const StoreHandle& self,
                                                const std::vector<VariableFields>& variables,
                                                bool will_push) {
  std::vector<std::vector<StepPlan::Lookup>> lookups;
  for (const auto& [name, zeros, its_lookups] : variables) {
    lookups.emplace_back();
    for (const auto& [keys, output, bounds, weights, mean] : its_lookups) {
      lookups.back().push_back({name, ViewKeys(keys), ViewRows(output), ViewIfGiven(bounds),
                                ViewIfGiven(weights), mean,
                                zeros ? Missing::kZeros : Missing::kInit, StrideOf(output)});
    }
  }
  return self.With([&](Store& store) { return VariablePlan::Pull(store, lookups, will_push); });
}

// In a jagged batch, feature i has the bags from i * bags on, and all features share the keys, the
// offsets and the weights. The outputs are columns of one matrix, which has a row for each bag.

// A feature's index, the first column of its output, and whether it takes the mean.
using JaggedLookup = std::tuple<size_t, size_t, bool>;
// A variable's name, whether its missing keys read as zeros, its dim, and its lookups.
using JaggedVariable = std::tuple<std::string_view, bool, size_t, std::vector<JaggedLookup>>;

template <typename Float>
std::span<Float> ColumnRange(const Matrix<Float>& matrix, size_t first, size_t count) {
  if (first > matrix.shape(1) || count > matrix.shape(1) - first)
    throw nb::value_error("the matrix lacks those columns");
  const std::span<Float> all = ViewRows(matrix);
  return all.empty() ? all : all.subspan(first, all.size() - matrix.shape(1) + count);
}

// Returns nothing if the offsets do not fit the keys and the features.
std::optional<std::vector<std::shared_ptr<VariablePlan>>> PullJagged(
    const StoreHandle& self, const Integers& keys, const Integers& offsets,
    const std::optional<Array<const float>>& weights, const std::vector<JaggedVariable>& variables,
    const Matrix<float>& outputs, bool will_push) {
  const size_t bags = outputs.shape(0);
  if (weights && weights->size() != keys.size()) return std::nullopt;
  std::vector<std::vector<StepPlan::Lookup>> lookups;
  std::vector<Buffer<int64_t>> all_bounds;
  for (const auto& [name, zeros, dim, its_lookups] : variables) {
    lookups.emplace_back();
    for (const auto& [feature, column, mean] : its_lookups) {
      if ((feature + 1) * bags >= offsets.size()) return std::nullopt;
      const std::span<const int64_t> window = View(offsets).subspan(feature * bags, bags + 1);
      const auto first = static_cast<size_t>(window.front());
      const auto end = static_cast<size_t>(window.back());
      if (first > end || end > keys.size()) return std::nullopt;
      const std::span<int64_t> bounds = all_bounds.emplace_back(window.size()).span();
      std::ranges::transform(window, bounds.begin(), [=](size_t offset) { return offset - first; });
      lookups.back().push_back(
          {name, ViewKeys(keys).subspan(first, end - first), ColumnRange(outputs, column, dim),
           bounds, weights ? View(*weights).subspan(first, end - first) : std::span<const float>(),
           mean, zeros ? Missing::kZeros : Missing::kInit, StrideOf(outputs)});
    }
  }
  return self.With([&](Store& store) { return VariablePlan::Pull(store, lookups, will_push); });
}

using GradientsByPlan = std::vector<std::pair<VariablePlan*, std::vector<StepPlan::Gradient>>>;

std::vector<PlannedPush> SumAll(const GradientsByPlan& gradients, VariablePlan::Sent sent) {
  std::vector<PlannedPush> pushes;
  Call([&]() -> Status {
    for (const auto& [plan, its_gradients] : gradients) {
      ASSIGN_OR_RETURN(pushes.emplace_back(), plan->Sum(its_gradients, sent));
    }
    return OkStatus();
  });
  return pushes;
}

std::vector<PlannedPush> SumJagged(
    const std::vector<std::pair<VariablePlan*, std::vector<JaggedLookup>>>& variables,
    const Matrix<const float>& matrix) {
  GradientsByPlan gradients;
  for (const auto& [plan, lookups] : variables) {
    auto& its_gradients = gradients.emplace_back(plan, 0).second;
    for (const auto& [feature, column, mean] : lookups) {
      its_gradients.push_back(
          {.values = ColumnRange(matrix, column, plan->dim()), .stride = StrideOf(matrix)});
    }
  }
  return SumAll(gradients, VariablePlan::Sent::kLater);
}

std::vector<PlannedPush> Sum(
    const std::vector<std::pair<VariablePlan*, std::vector<GradientFields>>>& variables,
    bool at_once) {
  GradientsByPlan gradients;
  for (const auto& [plan, given] : variables) {
    auto& its_gradients = gradients.emplace_back(plan, 0).second;
    for (const auto& [values, shows, clicks] : given) {
      its_gradients.push_back({ViewRows(values), std::nullopt, ViewIfGiven(shows),
                               ViewIfGiven(clicks), StrideOf(values)});
    }
  }
  return SumAll(gradients, at_once ? VariablePlan::Sent::kAtOnce : VariablePlan::Sent::kLater);
}

template <typename T, typename Item>
nb::object CopyToArray(std::span<const Item> items) {
  return ToArray<T>(std::vector<Item>(items.begin(), items.end()));
}

// Returns copies of the keys and of the columns, which are flat.
nb::tuple Arrays(const PlannedPush& push) {
  nb::dict columns;
  for (const ColumnIn& column : push.op(std::nullopt).columns) {
    columns[std::string(column.name).c_str()] =
        column.name == kWeights ? CopyToArray<float>(SpanOf<float>(column.bytes))
                                : CopyToArray<double>(SpanOf<double>(column.bytes));
  }
  return nb::make_tuple(CopyToArray<int64_t>(push.plan->keys()), columns);
}

// Turns bags' offsets into bounds that start at 0. `layout` is a Layout of _plans.py. Returns the
// range of keys that the bags cover, or nothing if the offsets do not fit the keys.
std::optional<std::pair<int64_t, int64_t>> FillBounds(const Integers& offsets, int64_t keys,
                                                      std::string_view layout,
                                                      const Array<int64_t>& out) {
  const std::span<int64_t> bounds = View(out);
  if (bounds.size() != offsets.size() + (layout == "starts" ? 1 : 0) || bounds.empty())
    return std::nullopt;
  bounds.back() = offsets.size() == 0 ? 0 : keys;
  std::ranges::copy(View(offsets), bounds.begin());
  const int64_t first = layout == "window" ? std::max<int64_t>(bounds[0], 0) : 0;
  const int64_t end = bounds.back();
  if (bounds[0] != first || end > keys || !std::ranges::is_sorted(bounds)) return std::nullopt;
  for (int64_t& bound : bounds) bound -= first;
  return std::pair(first, end);
}

}  // namespace

void BindPlans(nb::module_& module, nb::class_<StoreHandle>& store) {
  nb::class_<VariablePlan>(module, "VariablePlan").def_prop_ro("dim", &VariablePlan::dim);
  nb::class_<PlannedPush>(module, "PlannedPush")
      .def_prop_ro("dim", [](const PlannedPush& push) { return push.plan->dim(); })
      .def("arrays", Arrays);
  store.def("pull_planned", Pull);
  store.def("pull_jagged", PullJagged, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
            nb::arg());
  module.def("sum_planned", Sum);
  module.def("sum_jagged", SumJagged);
  module.def("fill_bounds", FillBounds);
  module.def("call_before_next_use", CallBeforeNextUse);
}

}  // namespace sparsekv::python
