// The module sparsekv._native, which the Python package wraps. _native.pyi lists its names.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "python/call.h"
#include "sparsekv/sparsekv.h"

namespace sparsekv::python {

using StoreHandle = Owned<Store>;

// The package passes aligned arrays of the right type, so that none is copied here.
template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<T> View(const Array<T>& array) {
  return {array.data(), array.size()};
}

inline std::span<const Key> ViewKeys(const Array<const int64_t>& keys) {
  return {reinterpret_cast<const Key*>(keys.data()), keys.size()};
}

// Named columns of a write. The Python package has given each array the type of its column.
using ColumnsIn =
    std::vector<std::pair<std::string, nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>>>;

inline std::vector<ColumnIn> ViewColumns(const ColumnsIn& columns) {
  std::vector<ColumnIn> views;
  for (const auto& [name, values] : columns)
    views.push_back({name, {static_cast<const std::byte*>(values.data()), values.nbytes()}});
  return views;
}

// A flat array of T that takes over the memory of `items`.
template <typename T, typename Item>
nb::object ToArray(std::vector<Item> items) {
  auto* owned = new std::vector<Item>(std::move(items));
  const nb::capsule owner(
      owned, [](void* vector) noexcept { delete static_cast<std::vector<Item>*>(vector); });
  return nb::cast(
      nb::ndarray<nb::numpy, T>(owned->data(), {owned->size() * sizeof(Item) / sizeof(T)}, owner));
}

// Paths and payloads cross as bytes, since they need not be UTF-8.
inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes ToBytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// A negative, NaN or huge number gives a timeout that is still out of range, so that the library
// refuses it.
inline std::chrono::milliseconds FromSeconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(seconds >= 0 ? std::min(seconds, 1e9) : -1));
}

nb::class_<StoreHandle> BindStore(nb::module_& module);
void BindSaves(nb::module_& module, nb::class_<StoreHandle>& store);
void BindFiles(nb::module_& module, nb::class_<StoreHandle>& store);
void BindReplaceRows(nb::class_<StoreHandle>& store);
void BindRearrangements(nb::class_<StoreHandle>& store);
void BindPlans(nb::module_& module, nb::class_<StoreHandle>& store);
void BindArrays(nb::module_& module);
void BindClusters(nb::module_& module);
void BindLogging(nb::module_& module);

}  // namespace sparsekv::python
