// Binds a client's resizes and drains.
#include "python/bindings.h"
#include "tools/common/open_store.h"

namespace sparsekv::python {

// Only the Python class of clients calls these.
void BindRearrangements(nb::class_<StoreHandle>& store) {
  store
      .def(
          "resize",
          [](const StoreHandle& self, std::optional<uint32_t> count,
             std::optional<uint32_t> copies) {
            self.With([&](Store& open) {
              return ResizeWithProgress(dynamic_cast<Client&>(open), {count, copies});
            });
          },
          nb::arg().none(), nb::arg().none())
      .def("drain", [](const StoreHandle& self, const std::string& address) {
        self.With([&](Store& open) { return dynamic_cast<Client&>(open).Drain(address); });
      });
}

}  // namespace sparsekv::python
