// Binds dumps and loads of other systems' file formats.
#include "formats/transfer.h"
#include "python/bindings.h"
#include "tools/common/progress_bar.h"

namespace sparsekv::python {
namespace {

using Direction = decltype(&Export);

uint64_t DumpOrLoad(Direction direction, const StoreHandle& self, const std::string& name,
                    const nb::bytes& path, const FileOptions& file) {
  const std::string where = FromBytes(path);
  return self
      .With([&](Store& store) {
        ProgressBar bar(direction == Export ? "dumping" : "loading", "rows", 0);
        return direction(store, name, where,
                         {.file = file, .progress = [&bar](uint64_t rows, double share) {
                            bar.UpdateShare(share, rows);
                          }});
      })
      .rows;
}

}  // namespace

void BindFiles(nb::module_& module, nb::class_<StoreHandle>& store) {
  nb::list formats;
  for (const auto& entry : FileKinds()) formats.append(entry.first);
  module.attr("file_formats") = formats;
  nb::class_<FileOptions>(module, "FileOptions")
      .def("__init__", [](FileOptions* self, const std::string& format, bool text_keys,
                          const nb::bytes& scratch, uint32_t shards) {
        new (self) FileOptions{.kind = format.empty() ? FileKind::kDetect : FileKinds().at(format),
                               .scratch = FromBytes(scratch),
                               .keys = text_keys ? KeyKind::kText : KeyKind::kId,
                               .paddle_shards = shards};
      });
  store
      .def("dump",
           [](const StoreHandle& self, const std::string& name, const nb::bytes& path,
              const FileOptions& file) { return DumpOrLoad(Export, self, name, path, file); })
      .def("load_file",
           [](const StoreHandle& self, const std::string& name, const nb::bytes& path,
              const FileOptions& file) { return DumpOrLoad(Import, self, name, path, file); });
}

}  // namespace sparsekv::python
