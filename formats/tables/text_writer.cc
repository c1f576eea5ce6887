// Writes the formats whose keys are text: CSV, TSV, GloVe, and word2vec's text and binary formats.
#include "formats/tables/text_layout.h"
#include "formats/text/output.h"

namespace sparsekv {
namespace {

class TextWriter final : public TableWriter {
 public:
  TextWriter(std::unique_ptr<Output> output, uint32_t dim, const FileOptions& options)
      : output_(std::move(output)), dim_(dim), kind_(options.kind), spool_(options.scratch) {
    if (kind_ != FileKind::kCsv && kind_ != FileKind::kTsv) return;
    delimiter_ = kind_ == FileKind::kCsv ? ',' : '\t';
    text_ = "key";
    for (uint32_t i = 0; i < dim; ++i) text_ += fmt::format("{}w{}", delimiter_, i);
    text_ += '\n';
  }

  Status Write(const ScanBatch& rows) override { return WriteNamed(rows, {}); }

  bool has_names() const override { return true; }

  Status WriteNamed(const ScanBatch& rows, std::span<const std::string> names) override {
    const std::span<const float> weights = SpanOf<float>(Bytes(rows.columns[0]));
    for (size_t i = 0; i < rows.keys.size(); ++i, ++rows_) {
      const std::span<const float> row = weights.subspan(i * dim_, dim_);
      if (names.empty()) {
        text_ += fmt::format_int(rows.keys[i]).c_str();
      } else {
        RETURN_IF_ERROR(AppendName(names[i]));
      }
      if (kind_ == FileKind::kWord2VecBinary) {
        text_.append(" ").append(AsText(std::as_bytes(row)));
      } else {
        for (const float value : row) AppendFloat(value, text_ += delimiter_);
      }
      text_ += '\n';
      if (text_.size() > kMiB) RETURN_IF_ERROR(Flush());
    }
    return OkStatus();
  }

  Status Finish() override {
    RETURN_IF_ERROR(Flush());
    if (counts_rows()) RETURN_IF_ERROR(output_->Write(fmt::format("{} {}\n", rows_, dim_)));
    RETURN_IF_ERROR(output_->Write(spool_));
    return output_->Finish();
  }

 private:
  // Whether the first line gives the number of rows. If so, the rows wait in `spool_` until Finish.
  bool counts_rows() const {
    return kind_ == FileKind::kWord2Vec || kind_ == FileKind::kWord2VecBinary;
  }

  Status AppendName(const std::string& name) {
    if (delimiter_ != ' ') {
      const std::string field = IsFormula(name) ? "'" + name : name;
      if (field.find_first_of("\",;\t") != std::string::npos || field.starts_with(' ')) {
        AppendQuoted(field, text_);
      } else {
        text_ += field;
      }
      return OkStatus();
    }
    const size_t space = name.find_last_of(" \t");
    if (space != std::string::npos &&
        (kind_ == FileKind::kWord2VecBinary || name.find_first_of(" \t") == 0 ||
         !EndsName(name.substr(space + 1), counts_rows(), /*confirmed=*/false))) {
      return InvalidArgument("the name {} would not read back from this format; use --format csv",
                             Excerpt(name));
    }
    text_ += name;
    return OkStatus();
  }

  Status Flush() {
    RETURN_IF_ERROR(counts_rows() ? spool_.Append(AsBytes(text_)) : output_->Write(text_));
    text_.clear();
    return OkStatus();
  }

  const std::unique_ptr<Output> output_;
  const uint32_t dim_;
  const FileKind kind_;
  char delimiter_ = ' ';
  Spool spool_;
  std::string text_;
  uint64_t rows_ = 0;
};

}  // namespace

WriterOr WriteText(const std::string& path, uint32_t dim, const FileOptions& options) {
  ASSIGN_OR_RETURN(auto output, Output::Open(path));
  return std::make_unique<TextWriter>(std::move(output), dim, options);
}

}  // namespace sparsekv
