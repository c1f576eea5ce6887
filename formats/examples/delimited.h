// Reads the examples of one CSV or Criteo file.
#pragma once

#include "formats/examples/header.h"

namespace sparsekv {

class DelimitedExamples {
 public:
  // `options` must outlive the reader.
  static StatusOr<DelimitedExamples> Open(LineReader lines,
                                          std::span<const std::string> first_lines,
                                          const DataOptions& options);

  // Appends the next example's features. Returns false at the end of the file.
  StatusOr<bool> Next(Example& example);
  std::string description() const;
  const LineReader& lines() const { return csv_.lines(); }

 private:
  enum class Role : uint8_t { kIgnored, kLabel, kCategory, kNumber, kCriteoInteger };

  struct ColumnUse {
    std::string name;
    Role role = Role::kCategory;
    uint64_t seed = 0;
  };

  DelimitedExamples(LineReader lines, ExampleHeader header, const DataOptions& options);

  Status AssignRoles();
  // Finds a column by its name in any letter case, or by its number from 0.
  StatusOr<size_t> Find(const std::string& name) const;
  Status TakeField(const ColumnUse& column, std::string_view field, Example& example) const;
  // Refuses a number such as 1,000. `what` names it for the error.
  Status CheckComma(std::string_view number, std::string_view what) const;
  Status TakeLabel(std::string_view field, Example& example) const;

  const DataOptions* options_;
  ExampleHeader header_;
  CsvReader csv_;
  std::vector<ColumnUse> columns_;
  std::optional<size_t> id_column_;
  std::optional<size_t> watched_column_;
};

}  // namespace sparsekv
