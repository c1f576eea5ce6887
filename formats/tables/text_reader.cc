// Reads CSV, TSV, word2vec text, fastText and GloVe files.
#include <algorithm>
#include <cmath>

#include "formats/tables/text_layout.h"

namespace sparsekv {
namespace {

class TextReader final : public TableReader {
 public:
  TextReader(LineReader lines, TextLayout layout, KeyKind keys)
      : csv_(std::move(lines), layout.dialect, layout.width),
        layout_(std::move(layout)),
        keys_(keys),
        last_used_(
            std::max(std::ranges::max(layout_.columns.weights), layout_.columns.key.value_or(0))) {
    contents_ = FileContents::OfWeights(layout_.dim);
    contents_.keys = layout_.columns.key ? FileKeys::kTexts : FileKeys::kNone;
    const std::string_view format = layout_.rows                       ? "word2vec text"
                                    : layout_.dialect.delimiter == ' ' ? "GloVe text"
                                                                       : layout_.dialect.name();
    contents_.description =
        fmt::format("{} with {} header, {}", format, layout_.lines_above != 0 ? "a" : "no",
                    layout_.columns.description);
  }

  Status Read(FileRows& rows) override {
    while (!rows.full()) {
      ASSIGN_OR_RETURN(const bool more, csv_.Next());
      if (!more) return CheckCount();
      const Fields fields = WithoutTrailingBlanks(csv_.fields());
      if (fields.empty()) continue;
      if (rows_read_++ == layout_.rows)
        return csv_.ErrorHere(
            fmt::format("the header promises only {} rows{}", rows_read_ - 1, Hint()));
      if (const Status taken = Take(fields, rows); !taken.ok())
        return csv_.ErrorHere(MessageOf(taken));
      rows.places.push_back(csv_.line_number());
    }
    return OkStatus();
  }

  std::string Where(uint64_t place) const override {
    return fmt::format("{}, line {}", csv_.lines().path(), place);
  }
  double share_read() const override {
    return ShareOfFile(csv_.lines().path(), csv_.lines().bytes_read());
  }

 private:
  // Advice to add to an error. With a dim of 1, a first row can be mistaken for word2vec's header.
  std::string_view Hint() const {
    return layout_.rows && (layout_.dim == 1 || csv_.fields().size() == 2)
               ? " (if the file has no header, use --format glove)"
               : "";
  }

  Status CheckCount() const {
    if (rows_read_ == layout_.rows.value_or(rows_read_)) return OkStatus();
    return InvalidArgument(
        "{}: the header promises {} rows, and the file ends at line {} with {}{}",
        Where(layout_.lines_above), layout_.rows.value_or(0), csv_.lines().line_number(),
        rows_read_, Hint());
  }

  Status WrongCount(size_t values) const {
    return InvalidArgument("it has {} values, and {} are expected{}", values, layout_.dim, Hint());
  }

  Status Take(Fields fields, FileRows& rows) {
    const KeyChoice& columns = layout_.columns;
    const size_t width = layout_.width;
    std::string_view key = fields[std::min(columns.key.value_or(0), fields.size() - 1)];
    // Names may contain spaces, as GloVe's ". . ." does, so extra fields join the key.
    if (csv_.delimiter() == ' ' && columns.key == 0 && fields.size() > width &&
        (keys_ == KeyKind::kText || !ParseId(key)) &&
        EndsName(fields[fields.size() - width], layout_.rows.has_value(), layout_.width_seen)) {
      fields = fields.last(width);
      key = {key.begin(), fields[0].end()};
    }
    // The last columns may be blank if they are left out.
    if (fields.size() > width || fields.size() <= last_used_) {
      if (columns.one_vector)
        return InvalidArgument("it has {} fields, and {} are expected", fields.size(), width);
      return WrongCount(fields.size() - std::min(fields.size(), width - layout_.dim));
    }
    ASSIGN_OR_RETURN(rows.keys.emplace_back(), columns.key ? KeyOf(key) : rows_read_ - 1);
    if (columns.one_vector) {
      SplitVector(fields[columns.weights[0]], values_);
      if (values_.size() != layout_.dim) return WrongCount(values_.size());
    } else {
      values_.resize(layout_.dim);
      for (size_t i = 0; i < layout_.dim; ++i) values_[i] = fields[columns.weights[i]];
    }
    const double sum_above = sum_;
    RETURN_IF_ERROR(PutValues(rows.columns[0]));
    // The word alone says nothing, since any vocabulary has it.
    if (std::abs(sum_ - 2 * sum_above) < 1e-4 * std::abs(sum_above) && rows_read_ > 3 &&
        LowerCase(key).ends_with("total"))
      return InvalidArgument("it has the sums of the rows above it; delete it");
    return OkStatus();
  }

  StatusOr<Key> KeyOf(std::string_view text) const {
    if (csv_.delimiter() == ' ') return ParseKey(text, keys_);
    // Parse a rounded id as an id even if keys are text, so that ParseKey rejects it.
    if (RoundedBySpreadsheet(text)) return ParseKey(text, KeyKind::kId);
    return ParseKey(text.substr(text.starts_with('\'') && IsFormula(text) ? 1 : 0), keys_);
  }

  Status PutValues(std::vector<std::byte>& weights) {
    size_t at = weights.size();
    weights.resize(at + values_.size() * sizeof(float));
    for (const std::string_view text : values_) {
      const std::optional<float> value = ParseFloat(text);
      if (!value || !std::isfinite(*value)) return ParseValue(text).status();
      StoreUnaligned(&weights[std::exchange(at, at + sizeof(float))], *value);
      sum_ += *value;
      // A number has one mark at most, which is usually among its first characters.
      const auto* mark = std::ranges::find_if(text, [](char c) { return c == '.' || c == ','; });
      if (mark != text.end()) (*mark == '.' ? points_ : commas_) = true;
    }
    if (!points_ || !commas_) return OkStatus();
    return InvalidArgument(
        "the file has decimal points, so its commas may mark thousands; write numbers without "
        "them");
  }

  CsvReader csv_;
  const TextLayout layout_;
  const KeyKind keys_;
  const size_t last_used_;                // The last column that has the key or a weight.
  std::vector<std::string_view> values_;  // Of the current row.
  uint64_t rows_read_ = 0;
  double sum_ = 0;  // Of all values so far.
  // Whether any value so far has had a decimal point, and whether any has had a comma.
  bool points_ = false;
  bool commas_ = false;
};

}  // namespace

ReaderOr ReadText(Input input, const FileOptions& options) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(std::move(input)));
  ASSIGN_OR_RETURN(TextLayout layout, FindLayout(lines, options));
  for (std::string_view line; lines.line_number() < layout.lines_above;)
    RETURN_IF_ERROR(lines.Next(line).status());
  return std::make_unique<TextReader>(std::move(lines), std::move(layout), options.key_kind());
}

}  // namespace sparsekv
