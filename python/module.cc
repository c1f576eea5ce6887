// The entry point of sparsekv._native.
#include "python/bindings.h"

NB_MODULE(_native, module) {
  // A daemon thread may still hold a store when the interpreter exits, which is not a leak.
  nanobind::set_leak_warnings(false);
  module.attr("version") = SPARSEKV_VERSION;
  auto store = sparsekv::python::BindStore(module);
  sparsekv::python::BindSaves(module, store);
  sparsekv::python::BindFiles(module, store);
  sparsekv::python::BindReplaceRows(store);
  sparsekv::python::BindRearrangements(store);
  sparsekv::python::BindPlans(module, store);
  sparsekv::python::BindArrays(module);
  sparsekv::python::BindClusters(module);
  sparsekv::python::BindLogging(module);
}
