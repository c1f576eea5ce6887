#include "formats/examples/examples.h"

#include "formats/examples/delimited.h"
#include "formats/examples/multislot.h"
#include "formats/examples/pairs.h"

namespace sparsekv {
namespace {

constexpr size_t kPreviewLines = 200;

// Returns kDetect for a file that is CSV or Criteo's, which the header tells apart.
StatusOr<DataFormat> FormatOf(const DataOptions& options, std::span<const std::string> first_lines,
                              const std::string& path) {
  const DataFormat format = options.format != DataFormat::kDetect ? options.format
                            : !options.slots.empty()              ? DataFormat::kMultiSlot
                            : !options.columns.empty()            ? DataFormat::kCsv
                                                                  : DataFormat::kDetect;
  if (!options.slots.empty() && format != DataFormat::kMultiSlot)
    return InvalidArgument("--slots applies only to MultiSlot files");
  if (!options.columns.empty() && format != DataFormat::kCsv)
    return InvalidArgument("--columns applies only to CSV files");
  if (format != DataFormat::kDetect) return format;
  if (LooksLikeMultiSlot(first_lines)) return DataFormat::kMultiSlot;
  return DetectPairs(first_lines, path, options);
}

}  // namespace

Status ForEachExample(
    const DataOptions& options, absl::FunctionRef<Status(Example&, uint64_t bytes_read)> visit,
    const std::function<void(const std::string& path, const std::string& how)>& describe) {
  uint64_t earlier_bytes = 0;
  Example example;
  std::optional<Slots> slots;
  std::map<DataFormat, PairExamples> pairs;
  for (const std::string& path : options.files) {
    ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
    ASSIGN_OR_RETURN(const auto first_lines, lines.Preview(kPreviewLines));
    ASSIGN_OR_RETURN(const DataFormat format, FormatOf(options, first_lines, path));
    const auto visit_all = [&](const LineReader& source, const std::string& description,
                               absl::FunctionRef<StatusOr<bool>()> next) -> Status {
      if (describe) describe(path, description);
      for (;;) {
        example.features.clear();
        example.values.clear();
        ASSIGN_OR_RETURN(const bool more, next());
        if (!more) break;
        RETURN_IF_ERROR(visit(example, earlier_bytes + source.bytes_read()));
      }
      earlier_bytes += source.bytes_read();
      return OkStatus();
    };
    if (format == DataFormat::kMultiSlot) {
      if (!slots) {
        ASSIGN_OR_RETURN(slots, Slots::Find(options, first_lines, path));
      }
      RETURN_IF_ERROR(
          visit_all(lines, slots->description(), [&] { return slots->Next(lines, example); }));
    } else if (format == DataFormat::kLibSvm || format == DataFormat::kLibFfm ||
               format == DataFormat::kSlots) {
      if (!pairs.contains(format)) {
        ASSIGN_OR_RETURN(PairExamples found,
                         PairExamples::Find(format, options, first_lines, path));
        pairs.emplace(format, std::move(found));
      }
      PairExamples& reader = pairs.at(format);
      RETURN_IF_ERROR(
          visit_all(lines, reader.description(), [&] { return reader.Next(lines, example); }));
    } else {
      ASSIGN_OR_RETURN(DelimitedExamples reader,
                       DelimitedExamples::Open(std::move(lines), first_lines, options));
      RETURN_IF_ERROR(
          visit_all(reader.lines(), reader.description(), [&] { return reader.Next(example); }));
    }
  }
  return OkStatus();
}

}  // namespace sparsekv
