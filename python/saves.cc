// Binds saves and loads, which draw a progress bar on a terminal.
#include <atomic>

#include "base/interrupt.h"
#include "engine/save/save_directory.h"
#include "python/bindings.h"
#include "tools/common/progress_bar.h"

namespace sparsekv::python {
namespace {

// Shared by the save's thread and the thread that waits for the save.
struct SaveProgress {
  std::atomic<uint64_t> rows = 0;
  std::atomic<bool> cancelled = false;
};

struct RunningSave {
  std::shared_ptr<SaveProgress> progress;
  Store::PendingSave result;
};

using SaveHandle = Owned<RunningSave>;

SaveHandle StartSave(const StoreHandle& self, const std::optional<std::string>& name,
                     const nb::bytes& directory, bool incremental,
                     const std::optional<nb::bytes>& attachment, bool weights_only,
                     std::optional<double> min_score, std::optional<DType> dtype) {
  const auto progress = std::make_shared<SaveProgress>();
  SaveOptions options{.incremental = incremental,
                      .progress =
                          [progress](uint64_t rows) {
                            progress->rows = rows;
                            return !progress->cancelled;
                          },
                      .weights_only = weights_only,
                      .min_score = min_score,
                      .dtype = dtype};
  if (attachment) options.attachment = FromBytes(*attachment);
  const std::string path = FromBytes(directory);
  Store::PendingSave result =
      self.With([&](Store& store) { return store.StartSave(name, path, options); });
  return SaveHandle(std::make_unique<RunningSave>(RunningSave{progress, std::move(result)}));
}

// Waits for the save; call it once. Ctrl-C cancels the save, unless it is already being committed.
nb::tuple FinishSave(const SaveHandle& self, bool draw) {
  const SaveResult result = self.With([&](RunningSave& save) {
    std::optional<ProgressBar> bar;
    while (save.result.wait_for(kInterruptInterval) != std::future_status::ready) {
      if (!CheckInterrupt().ok()) save.progress->cancelled = true;
      if (draw && !bar) bar.emplace("saving", "rows", 0);
      if (bar) bar->Update(0, save.progress->rows);
    }
    return save.result.get();
  });
  return nb::make_tuple(result.rows_written, result.bytes_written, result.fallbacks,
                        result.partial_writes);
}

std::optional<nb::bytes> Load(const StoreHandle& self, const std::optional<std::string>& name,
                              const nb::bytes& directory, const std::string& source,
                              bool weights_only) {
  const std::string path = FromBytes(directory);
  const std::optional<std::string> attachment = self.With([&](Store& store) {
    ProgressBar bar("loading", "rows", 0);
    const auto progress = [&bar](uint64_t rows) {
      if (rows != 0) bar.Update(0, rows);
      return true;
    };
    return store.LoadSave(name, path, {source, weights_only, progress});
  });
  return attachment ? std::optional(ToBytes(*attachment)) : std::nullopt;
}

nb::tuple Shown(const StoreHandle& self, bool with_attachment) {
  const ShownSave shown = self.With([&](Store& store) { return store.Shown(with_attachment); });
  return nb::make_tuple(
      shown.id, shown.attachment ? std::optional(ToBytes(*shown.attachment)) : std::nullopt);
}

// Returns the manifest's text, and the attachment or no bytes.
nb::tuple ReadSave(const nb::bytes& directory) {
  const std::string path = FromBytes(directory);
  std::string attachment;
  const std::string text = Call([&]() -> StatusOr<std::string> {
    ASSIGN_OR_RETURN(const auto save, SaveDirectory::Resolve(Files(), std::nullopt, path));
    ASSIGN_OR_RETURN(const Manifest manifest, save.Read());
    if (manifest.attachment) {
      ASSIGN_OR_RETURN(attachment, save.ReadFile(*manifest.attachment));
    }
    return SealManifest(manifest);
  });
  return nb::make_tuple(text, ToBytes(attachment));
}

}  // namespace

void BindSaves(nb::module_& module, nb::class_<StoreHandle>& store) {
  nb::class_<SaveHandle>(module, "Save").def("finish", FinishSave);
  module.def("read_save", ReadSave);
  store
      .def("start_save", StartSave, nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::arg().none(), nb::arg().none())
      .def("shown", Shown)
      .def("delete_save",
           [](const StoreHandle& self, const nb::bytes& directory) {
             const std::string path = FromBytes(directory);
             self.With([&](Store& open) { return open.DeleteSave(path); });
           })
      .def(
          "accept_loss",
          [](const StoreHandle& self) { self.With([](Store& open) { return open.AcceptLoss(); }); })
      .def("load", Load, nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace sparsekv::python
