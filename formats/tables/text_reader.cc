// Reads CSV, TSV, word2vec text, fastText and GloVe files.
#include <algorithm>

#include "formats/tables/text_layout.h"
#include "formats/text/csv_reader.h"

namespace sparsekv {
namespace {

class TextReader final : public TableReader {
 public:
  TextReader(LineReader lines, const TextLayout& layout, KeyKind keys)
      : csv_(std::move(lines), layout.delimiter, /*of_tokens=*/true), layout_(layout), keys_(keys) {
    contents_ = FileContents::OfWeights(layout.dim);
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

  Status Take(Fields fields, FileRows& rows) {
    const size_t first_value = layout_.has_index ? 1 : 0;
    const size_t width = first_value + 1 + layout_.dim;
    const bool spaced = layout_.delimiter == ' ';
    std::string_view key = fields[std::min(layout_.key_field, fields.size() - 1)];
    // Some of GloVe's tokens contain spaces, such as ". . .", so extra fields join the key.
    if (spaced && keys_ == KeyKind::kText && layout_.key_field == 0 && fields.size() > width &&
        !ParseFloat(fields[fields.size() - width])) {
      fields = fields.last(width);
      key = {key.begin(), fields[0].end()};
    }
    if (fields.size() != width) {
      return InvalidArgument("it has {} values, and {} are expected{}",
                             fields.size() - std::min(fields.size(), first_value + 1), layout_.dim,
                             Hint());
    }
    // Parse a rounded id as an id even if keys are text, so that ParseKey rejects it.
    const bool rounded = !spaced && RoundedBySpreadsheet(key);
    ASSIGN_OR_RETURN(rows.keys.emplace_back(), ParseKey(key, rounded ? KeyKind::kId : keys_));
    for (size_t i = first_value; i < width; ++i) {
      if (i == layout_.key_field) continue;
      ASSIGN_OR_RETURN(const float value, ParseValue(fields[i]));
      points_ = points_ || fields[i].find('.') != std::string_view::npos;
      commas_ = commas_ || fields[i].find(',') != std::string_view::npos;
      if (points_ && commas_)
        return InvalidArgument(
            "the file has decimal points, so its commas may mark thousands; write numbers without "
            "them");
      rows.Put(0, value);
    }
    return OkStatus();
  }

  CsvReader csv_;
  const TextLayout layout_;
  const KeyKind keys_;
  uint64_t rows_read_ = 0;
  // Whether any value so far has had a decimal point, and whether any has had a comma.
  bool points_ = false;
  bool commas_ = false;
};

}  // namespace

ReaderOr ReadText(Input input, const FileOptions& options) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(std::move(input)));
  ASSIGN_OR_RETURN(const std::vector<std::string> first, lines.Preview(kLayoutLines));
  const auto filled =
      std::ranges::find_if(first, [](const std::string& line) { return !Trim(line).empty(); });
  if (filled == first.end())
    return InvalidArgument("{} is empty, or starts with {} blank lines", lines.path(),
                           kLayoutLines);
  const StatusOr<TextLayout> found = FindLayout(first, options);
  if (!found.ok()) return InvalidArgument("{}, {}", lines.path(), MessageOf(found.status()));
  const TextLayout& layout = *found;
  const std::string where =
      fmt::format("{}, line {}", lines.path(),
                  std::max<size_t>(layout.lines_above, filled - first.begin() + 1));
  if (layout.dim == 0 && !layout.rows)
    return InvalidArgument("{}: {} is not a key followed by numbers", where, Excerpt(*filled));
  if (options.kind == FileKind::kWord2Vec && !layout.rows)
    return InvalidArgument(
        "{}: it is not a count of rows and a width; without those, the format is glove", where);
  RETURN_IF_ERROR(WithContext(CheckWidth(layout.dim), where));
  for (std::string_view line; lines.line_number() < layout.lines_above;)
    RETURN_IF_ERROR(lines.Next(line).status());
  return std::make_unique<TextReader>(std::move(lines), layout, options.keys);
}

}  // namespace sparsekv
