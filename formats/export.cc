#include "accessor/dense.h"
#include "base/interrupt.h"
#include "base/scratch_directory.h"
#include "formats/transfer.h"

namespace sparsekv {
namespace {

Status ExportDense(Store& store, const std::string& name, const std::string& path, FileKind kind) {
  const bool named_npy = LowerCase(path).ends_with(".npy") || LowerCase(path).ends_with(".npy.gz");
  if (kind == FileKind::kDetect ? !named_npy : kind != FileKind::kNpy)
    return InvalidArgument("variable \"{}\" is dense, so it can only be written as .npy", name);
  ASSIGN_OR_RETURN(const DenseVariable variable, store.Dense(name));
  std::vector<float> values(ElementCount(variable.shape()));
  RETURN_IF_ERROR(variable.Pull(values));
  return WriteDenseNpy(path, variable.shape(), values);
}

}  // namespace

StatusOr<Transfer> Export(Store& store, const std::string& name, const std::string& path,
                          const TransferOptions& options) {
  ASSIGN_OR_RETURN(const StoreStats stats, store.Stats(name));
  const VariableStats& variable = stats.variables[0];
  Transfer result{.spec = variable.spec};
  if (variable.spec.shape) {
    RETURN_IF_ERROR(ExportDense(store, name, path, options.file.kind));
    return result;
  }
  ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::In(options.file.scratch));
  FileOptions file = options.file;
  file.scratch = scratch->path();
  ASSIGN_OR_RETURN(const auto writer, OpenWriter(path, variable.spec, file));
  const std::vector<std::string> names = writer->columns();
  const std::vector<Column> columns = ColumnsOf(variable.spec);
  for (ScanCursor cursor; !cursor.done;) {
    RETURN_IF_ERROR(CheckInterrupt());
    ASSIGN_OR_RETURN(const ScanBatch batch, store.Scan(name, names, cursor));
    for (size_t i = 0; i < names.size(); ++i) {
      if (batch.columns[i].size() !=
          batch.keys.size() * std::ranges::find(columns, names[i], &Column::name)->row_bytes())
        return Aborted("variable \"{}\" was replaced during the dump", name);
    }
    RETURN_IF_ERROR(writer->Write(batch));
    result.rows += batch.keys.size();
    options.progress(result.rows, static_cast<double>(result.rows) /
                                      static_cast<double>(std::max<uint64_t>(variable.rows, 1)));
  }
  RETURN_IF_ERROR(writer->Finish());
  return result;
}

}  // namespace sparsekv
