// Reads word2vec's binary format. The first line has the number of rows and the dim. Each row is
// then a token, a space and its float32 values. Only some writers end a row with a newline.
#include <algorithm>

#include "base/json.h"
#include "formats/tables/table_file.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxHeaderBytes = 64;
constexpr size_t kMaxTokenBytes = 4096;

struct Header {
  uint64_t rows;
  uint64_t dim;
  size_t bytes;
};

std::optional<Header> ParseHeader(std::string_view start) {
  const size_t end = start.substr(0, kMaxHeaderBytes).find('\n');
  if (end == std::string_view::npos) return std::nullopt;
  std::vector<std::string_view> words;
  SplitWords(start.substr(0, std::min(end, start.find('\r'))), words);
  if (words.size() != 2) return std::nullopt;
  const auto rows = ParseCount(words[0]);
  const auto dim = ParseCount(words[1]);
  return rows && dim ? std::optional(Header{*rows, *dim, end + 1}) : std::nullopt;
}

class BinaryReader final : public TableReader {
 public:
  BinaryReader(Input input, const Header& header, KeyKind keys)
      : input_(std::move(input)), rows_(header.rows), keys_(keys) {
    contents_ = FileContents::OfWeights(header.dim);
    contents_.keys = FileKeys::kTexts;
    contents_.description = "word2vec binary, keys from the start of each row";
  }

  Status Read(FileRows& rows) override {
    const size_t row_bytes = contents_.columns[0].row_bytes();
    while (!rows.full()) {
      ASSIGN_OR_RETURN(std::string_view rest, input_.Peek(kMaxTokenBytes + 2 + row_bytes));
      const size_t newline = rest.starts_with('\n') ? 1 : 0;
      rest.remove_prefix(newline);
      if (rows_read_ == rows_) {
        if (rest.find_first_not_of(" \r\n") == std::string_view::npos &&
            rest.size() < kMaxTokenBytes)
          break;
        return InvalidArgument("{}: the header promises only {} rows", Where(rows_ + 1), rows_);
      }
      rows.places.push_back(++rows_read_);
      const size_t space = std::min(rest.find(' '), rest.size());
      if (space > kMaxTokenBytes)
        return InvalidArgument("{}: a token may have {} bytes at most", Where(rows_read_),
                               kMaxTokenBytes);
      if (space + 1 + row_bytes > rest.size())
        return InvalidArgument("{}: the file ends, and its header promises {} rows",
                               Where(rows_read_), rows_);
      const StatusOr<Key> key = ParseKey(rest.substr(0, space), keys_);
      if (!key.ok()) return WithContext(key.status(), Where(rows_read_));
      rows.keys.push_back(*key);
      const Bytes values = AsBytes(rest.substr(space + 1, row_bytes));
      rows.columns[0].insert(rows.columns[0].end(), values.begin(), values.end());
      input_.Skip(newline + space + 1 + row_bytes);
    }
    return OkStatus();
  }

  std::string Where(uint64_t place) const override {
    return fmt::format("{}, row {}", input_.name(), place);
  }
  double share_read() const override {
    return static_cast<double>(rows_read_) / static_cast<double>(std::max<uint64_t>(rows_, 1));
  }

 private:
  Input input_;
  const uint64_t rows_;
  const KeyKind keys_;
  uint64_t rows_read_ = 0;
};

}  // namespace

// The text format has the same first line, so this looks at whether the values are text.
bool IsWord2VecBinary(std::string_view start) {
  const std::optional<Header> header = ParseHeader(start);
  const size_t space = header ? start.find(' ', header->bytes) : std::string_view::npos;
  if (!header || space == std::string_view::npos) return false;
  const std::string_view values = start.substr(space + 1);
  std::vector<std::string_view> words;
  SplitWords(values.substr(0, values.find_first_of("\r\n")), words);
  const auto number = [](std::string_view word) { return ParseFloat(word).has_value(); };
  const auto control = [](unsigned char c) {
    return c < ' ' && c != '\t' && c != '\n' && c != '\r';
  };
  if (values.find('\0') != std::string_view::npos) return true;
  if (words.size() == header->dim && std::ranges::all_of(words, number)) return false;
  return std::ranges::any_of(values.substr(0, kMaxTokenBytes), control) ||
         !IsUtf8(values.substr(0, sizeof(float) * header->dim));
}

ReaderOr ReadWord2VecBinary(Input input, const FileOptions& options) {
  RETURN_IF_ERROR(CheckNoChoice(options, input.name(), "in word2vec's binary format"));
  ASSIGN_OR_RETURN(const std::string_view start, input.Peek(kMaxHeaderBytes));
  const std::optional<Header> header = ParseHeader(start);
  if (!header)
    return InvalidArgument("{}, line 1: it is not a count of rows and a width", input.name());
  RETURN_IF_ERROR(WithContext(CheckWidth(header->dim), input.name()));
  input.Skip(header->bytes);
  return std::make_unique<BinaryReader>(std::move(input), *header, options.key_kind());
}

}  // namespace sparsekv
