// Binds the work on arrays that needs no store: hashing, pooling, summing and reducing.
#include <hwy/targets.h>

#include "accessor/pooling.h"
#include "engine/request/row_sums.h"
#include "python/bindings.h"
#include "rpc/group/reduce.h"

namespace sparsekv::python {
namespace {

using In = Array<const float>;
using Out = Array<float>;
// The fields of Bags, as Python passes them: bounds, weights, dim and mean.
using BagFields = std::tuple<Array<const int64_t>, std::optional<In>, size_t, bool>;

Bags ToBags(const BagFields& fields) {
  const auto& [bounds, weights, dim, mean] = fields;
  return {View(bounds), weights ? View(*weights) : std::span<const float>(), dim, mean};
}

// Fills `keys`. Each text must be bytes, or a str that can be encoded as UTF-8.
void HashKeys(const nb::list& texts, const Array<int64_t>& keys) {
  if (texts.size() != keys.size()) throw nb::value_error("there must be a key for each text");
  int64_t* key = keys.data();
  for (const nb::handle text : texts) {
    Py_ssize_t size = 0;
    const char* data = nullptr;
    if (nb::isinstance<nb::bytes>(text)) {
      data = PyBytes_AsString(text.ptr());
      size = PyBytes_Size(text.ptr());
    } else {
      data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    }
    if (data == nullptr) throw nb::python_error();
    *key++ = static_cast<int64_t>(HashText({data, static_cast<size_t>(size)}));
  }
}

// Sums several pushes by key. Returns the distinct keys, and a dict of their columns.
nb::tuple SumRepeats(const std::vector<std::pair<Array<const int64_t>, ColumnsIn>>& pushes,
                     size_t dim) {
  Gradients merged;
  Call([&]() -> Status {
    GradientSums sums;
    for (const auto& [keys, columns] : pushes) {
      const WriteOp push{.keys = ViewKeys(keys), .columns = ViewColumns(columns)};
      for (const ColumnIn& column : push.columns) {
        const size_t bytes = column.name == kWeights ? dim * sizeof(float) : sizeof(double);
        if (column.bytes.size() != keys.size() * bytes)
          return InvalidArgument(
              "the gradients differ in width, so the variable has been replaced");
      }
      sums.Add(push);
    }
    merged = std::move(sums).Release();
    return OkStatus();
  });
  nb::dict columns;
  columns["weights"] = ToArray<float>(std::move(merged.rows));
  columns["count"] = ToArray<double>(std::move(merged.counts));
  if (!merged.shows.empty()) {
    columns["show"] = ToArray<double>(std::move(merged.shows));
    columns["click"] = ToArray<double>(std::move(merged.clicks));
  }
  return nb::make_tuple(ToArray<int64_t>(std::move(merged.keys)), columns);
}

template <typename Number>
auto ReduceArrays(const std::vector<Array<const Number>>& arrays, Reduction reduction) {
  std::vector<Bytes> members;
  members.reserve(arrays.size());
  for (const Array<const Number>& array : arrays) members.push_back(std::as_bytes(View(array)));
  return ToArray<Number>(Reduce<Number>(members, reduction));
}

}  // namespace

void BindArrays(nb::module_& module) {
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("min", Reduction::kMin)
      .value("max", Reduction::kMax);
  module.def("reduce", ReduceArrays<double>)
      .def("reduce", ReduceArrays<int64_t>)
      .def("reduce", ReduceArrays<uint64_t>);
  module.def("hash_keys", HashKeys);
  module.def("sum_repeats", SumRepeats);
  // For tests: chooses the SIMD instruction set. 0 goes back to the best one.
  module.def("use_vector_target", [](int64_t target) { hwy::SetSupportedTargetsForTest(target); });
  module.def("vector_targets", [] {
    nb::dict targets;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets())
      targets[hwy::TargetName(target)] = target;
    return targets;
  });
  module.def("pool", [](const BagFields& bags, const In& rows, const Out& pooled) {
    Call([&] { return Pool(ToBags(bags), View(rows), View(pooled)); });
  });
  module.def("row_gradients", [](const BagFields& bags, const In& pooled, const Out& rows) {
    Call([&] { return RowGradients(ToBags(bags), View(pooled), View(rows)); });
  });
  module.def("weight_gradients", [](const BagFields& bags, const In& rows, const In& pooled,
                                    const Out& weights) {
    Call([&] { return WeightGradients(ToBags(bags), View(rows), View(pooled), View(weights)); });
  });
}

}  // namespace sparsekv::python
