// Work on arrays that needs no store: hashing, pooling and merging.
#include "accessor/pooling.h"
#include "engine/row_sums.h"
#include "python/bindings.h"

namespace sparsekv::python {
namespace {

using In = Array<const float>;
using Out = Array<float>;
// The fields of Bags.
using BagFields = std::tuple<Array<const int64_t>, std::optional<In>, size_t, bool>;

Bags ToBags(const BagFields& fields) {
  const auto& [bounds, weights, dim, mean] = fields;
  return {View(bounds), weights ? View(*weights) : std::span<const float>(), dim, mean};
}

// Each item is bytes, or a str without surrogates.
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

nb::tuple SumRepeats(const std::vector<std::pair<Array<const int64_t>, In>>& parts, size_t dim) {
  RowSums sums(dim);
  Call([&]() -> Status {
    for (const auto& [keys, rows] : parts) {
      if (rows.size() != keys.size() * dim)
        return InvalidArgument("the gradients differ in width, so the variable has been replaced");
      sums.Add(ViewKeys(keys), View(rows));
    }
    return OkStatus();
  });
  auto [keys, rows] = std::move(sums).Release();
  return nb::make_tuple(ToArray<int64_t>(std::move(keys)), ToArray<float>(std::move(rows)));
}

}  // namespace

void BindArrays(nb::module_& module) {
  module.def("hash_keys", HashKeys);
  module.def("sum_repeats", SumRepeats);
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
