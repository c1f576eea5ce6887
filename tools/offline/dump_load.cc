// The subcommands dump and load.
#include <fmt/ranges.h>

#include "base/scratch_directory.h"
#include "base/sizes.h"
#include "engine/state/stopped_store.h"
#include "formats/transfer.h"
#include "sparsekv/sparsekv.h"
#include "tools/common/progress_bar.h"
#include "tools/offline/commands.h"

namespace sparsekv {
namespace {

TransferOptions OptionsOf(const FileArguments& arguments, ProgressBar& bar) {
  TransferOptions options{.file = arguments.file, .progress = [&bar](uint64_t rows, double share) {
                            bar.UpdateShare(share, rows);
                          }};
  options.file.scratch = arguments.store.scratch;
  return options;
}

std::string Describe(const Transfer& transfer) {
  const auto& shape = transfer.spec.shape;
  return shape ? fmt::format("an array of shape ({})", fmt::join(*shape, ", "))
               : fmt::format("{} rows of dim {}", FormatCount(transfer.rows), transfer.spec.dim);
}

StatusOr<Transfer> DumpFile(const FileArguments& arguments, const TransferOptions& options) {
  if (arguments.store.IsSave()) {
    ASSIGN_OR_RETURN(
        const auto direct,
        ExportFromParts(arguments.store.location, arguments.variable, arguments.path, options));
    if (direct) return *direct;
  }
  ASSIGN_OR_RETURN(const auto store, OpenToRead(arguments.store, arguments.variable));
  return Export(*store, arguments.variable, arguments.path, options);
}

// Opens the store that a load writes to. Returns null if the destination is a save, or a path at
// which a new save is to be made.
StatusOr<std::unique_ptr<Store>> OpenToChange(StoreArgument store) {
  if (store.IsSave() ||
      (!store.remote() && !store.IsDataDirectory() && !store.IsFolderOfServers() &&
       store.location.find(':') == std::string::npos))
    return nullptr;
  store.memory_bytes = StoreBudget(store);
  return OpenStore(store, IfMissing::kFail);
}

StatusOr<Transfer> LoadFile(const FileArguments& arguments, Store* store, ProgressBar& bar) {
  TransferOptions options = OptionsOf(arguments, bar);
  options.describe = [&](const std::string& description) {
    fmt::print(stderr, "reading {} as {}\n", arguments.path, description);
  };
  options.adjust = [&](const VariableSpec& spec) -> StatusOr<VariableSpec> {
    ASSIGN_OR_RETURN(VariableSpec adjusted, arguments.table.ApplyTo(spec));
    if (arguments.file.dim == 0 || arguments.file.dim == spec.dim) return adjusted;
    return InvalidArgument("the file has rows of dim {}, not {}", spec.dim, arguments.file.dim);
  };
  // Paddle's files do not name their optimizers, so tell the reader which ones the flags name.
  const TableOptions rules{.optimizer = arguments.table.optimizer,
                           .embed_optimizer = arguments.table.embed_optimizer};
  if (const auto named = rules.ApplyTo({.dim = 2, .accessor = ClickThrough()}); named.ok()) {
    if (!rules.optimizer.empty()) options.file.rule = named->optimizer;
    options.file.embed_rule = named->accessor.value_or(ClickThrough()).embed_optimizer;
  }
  return store != nullptr
             ? Import(*store, arguments.variable, arguments.path, options)
             : ImportToSave(arguments.store.location, arguments.variable, arguments.path, options);
}

StatusOr<Transfer> LoadSave(const FileArguments& arguments, Store* store, ProgressBar& bar) {
  if (arguments.table != TableOptions())
    return InvalidArgument("{} is a save, which brings its own spec", arguments.path);
  if (const FileOptions& file = arguments.file;
      file.kind != FileKind::kDetect || file.keys == KeyKind::kText || !file.key_column.empty() ||
      !file.names.empty() || file.keep_first || file.dim != 0 || file.paddle_shards) {
    return InvalidArgument("{} is a save; of the flags for files, only --source applies to it",
                           arguments.path);
  }
  ASSIGN_OR_RETURN(const DirectorySummary save, Summarize(Files(), arguments.path));
  LoadOptions options{.source = arguments.file.source,
                      .progress =
                          [&bar](uint64_t rows) {
                            bar.UpdateShare(0, rows);
                            return true;
                          },
                      .upload = true};
  if (options.source.empty() && save.variables.size() == 1)
    options.source = save.variables.begin()->first;
  std::unique_ptr<ScratchDirectory> scratch;
  std::unique_ptr<Store> copy;
  // To copy from one save to another, go through a temporary store.
  if (store == nullptr) {
    ASSIGN_OR_RETURN(scratch, ScratchDirectory::In(arguments.store.scratch));
    ASSIGN_OR_RETURN(copy, LargeScaleKV::Open({scratch->path() / "store",
                                               StoreBudget(arguments.store), Durability::kNone}));
    store = copy.get();
  }
  RETURN_IF_ERROR(store->Load(arguments.variable, arguments.path, options));
  ASSIGN_OR_RETURN(const StoreStats stats, store->Stats(arguments.variable));
  if (copy) {
    RETURN_IF_ERROR(
        copy->Save(arguments.variable, arguments.store.location, {.progress = options.progress})
            .status());
    RETURN_IF_ERROR(copy->Drop(arguments.variable));
  }
  return Transfer{stats.variables[0].rows, stats.variables[0].spec};
}

}  // namespace

Status Dump(const FileArguments& arguments) {
  std::error_code ignored;
  const Path target = std::filesystem::canonical(arguments.path, ignored);
  const std::string name = target.filename();
  if ((name.ends_with(".json") || name.starts_with("part-")) &&
      equivalent(target.parent_path(), arguments.store.location, ignored))
    return InvalidArgument("{} is a file of the store itself", arguments.path);
  std::optional<ProgressBar> bar(std::in_place, "dumping", "rows", 0);
  ASSIGN_OR_RETURN(const Transfer dumped, DumpFile(arguments, OptionsOf(arguments, *bar)));
  bar.reset();
  // The message goes to standard error, since the dump itself may be on standard output.
  if (dumped.unused_names != 0)
    fmt::print(stderr, "left out {} of the names, which have no row\n",
               FormatCount(dumped.unused_names));
  fmt::print(stderr, "dumped {} to {}\n", Describe(dumped), arguments.path);
  return OkStatus();
}

Status Load(const FileArguments& arguments) {
  const StoreArgument source{arguments.path};
  if (std::error_code ignored; std::filesystem::is_regular_file(arguments.store.location, ignored))
    return InvalidArgument("{} is a file; the store comes first, and the file last",
                           arguments.store.location);
  if (source.IsDataDirectory() || source.IsFolderOfServers())
    return InvalidArgument("{} is a data directory; save it first, and load the save",
                           arguments.path);
  ASSIGN_OR_RETURN(const auto store, OpenToChange(arguments.store));
  std::optional<ProgressBar> bar(std::in_place, "loading", "rows", 0);
  ASSIGN_OR_RETURN(const Transfer loaded,
                   (source.IsSave() ? LoadSave : LoadFile)(arguments, store.get(), *bar));
  bar.reset();
  if (store) RETURN_IF_ERROR(store->Close());
  if (!loaded.left_out.empty())
    fmt::print(stderr, "the variable has no room for the file's {}\n",
               fmt::join(loaded.left_out, ", "));
  if (loaded.repeats != 0)
    fmt::print(stderr, "left out {} repeated key{}, and kept the first row of each\n",
               FormatCount(loaded.repeats), loaded.repeats == 1 ? "" : "s");
  fmt::print("loaded {} into {}\n", Describe(loaded), arguments.variable);
  return OkStatus();
}

}  // namespace sparsekv
