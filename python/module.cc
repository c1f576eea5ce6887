#include "python/bindings.h"

NB_MODULE(_native, module) {
  // A store may outlive the interpreter in a daemon thread.
  nanobind::set_leak_warnings(false);
  module.attr("version") = SPARSEKV_VERSION;
  auto store = sparsekv::python::BindStore(module);
  sparsekv::python::BindSaves(module, store);
  sparsekv::python::BindFiles(module, store);
  sparsekv::python::BindArrays(module);
  sparsekv::python::BindClusters(module);
  sparsekv::python::BindLogging(module);
}
