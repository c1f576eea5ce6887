#include "formats/tables/names.h"

namespace sparsekv {
namespace {

class NamedReader final : public TableReader {
 public:
  NamedReader(std::unique_ptr<TableReader> table, std::string path, NameReader names, KeyKind kind,
              std::string_view first_line)
      : table_(std::move(table)), path_(std::move(path)), names_(std::move(names)), kind_(kind) {
    contents_ = table_->contents();
    contents_.shape.reset();
    contents_.keys = FileKeys::kTexts;
    // The first line shows whether the names have more on their lines, such as a count.
    contents_.description +=
        fmt::format(", names from {} (first line: {})", names_.lines().path(), Excerpt(first_line));
  }

  Status Read(FileRows& rows) override {
    RETURN_IF_ERROR(table_->Read(rows));
    rows_ += rows.keys.size();
    std::string_view name;
    if (rows.keys.empty()) {
      ASSIGN_OR_RETURN(const bool more, names_.Next(name));
      return more ? CountsDiffer() : OkStatus();
    }
    for (size_t i = 0; i < rows.keys.size(); ++i) {
      ASSIGN_OR_RETURN(const bool more, names_.Next(name));
      if (!more) return CountsDiffer();
      const StatusOr<Key> key = ParseKey(name, kind_);
      if (!key.ok()) return names_.lines().ErrorHere(MessageOf(key.status()));
      if (table_->contents().keys != FileKeys::kNone && rows.keys[i] != *key) {
        return InvalidArgument(
            "{}: it has a key of its own, which is not {}; --names is for a file without keys",
            Where(rows.places[i]), Excerpt(name));
      }
      rows.keys[i] = *key;
    }
    return OkStatus();
  }

  std::string Where(uint64_t place) const override { return table_->Where(place); }
  double share_read() const override { return table_->share_read(); }

 private:
  // Reads both files to their ends, so that the error can give both counts.
  Status CountsDiffer() {
    for (bool more = true; more;) {
      std::string_view name;
      ASSIGN_OR_RETURN(more, names_.Next(name));
    }
    FileRows rows;
    do {
      rows.Clear(contents_.columns.size());
      RETURN_IF_ERROR(table_->Read(rows));
      rows_ += rows.keys.size();
    } while (!rows.keys.empty());
    return InvalidArgument(
        "{} has {} rows, and {} has {} names; it needs one line for each row, "
        "and no header",
        path_, rows_, names_.lines().path(), names_.count());
  }

  const std::unique_ptr<TableReader> table_;
  const std::string path_;
  NameReader names_;
  const KeyKind kind_;
  uint64_t rows_ = 0;
};

}  // namespace

StatusOr<NameReader> NameReader::Open(const std::string& path) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
  return NameReader(std::move(lines));
}

StatusOr<bool> NameReader::Next(std::string_view& name) {
  do {
    ASSIGN_OR_RETURN(const bool more, lines_.Next(name));
    if (!more) return false;
    name = name.substr(0, name.find_last_not_of(" \t") + 1);
  } while (name.empty());
  // SentencePiece and others put a score after each name.
  if (count_++ == 0 && Trim(name).find('\t') != std::string_view::npos)
    return lines_.ErrorHere("it has several columns; keep only the names, as `cut -f1` does");
  return true;
}

ReaderOr WithNames(std::unique_ptr<TableReader> table, const std::string& path,
                   const FileOptions& options) {
  if (table->contents().dense)
    return InvalidArgument("{} is a dense array, to which --names does not apply", path);
  ASSIGN_OR_RETURN(NameReader names, NameReader::Open(options.names));
  ASSIGN_OR_RETURN(const std::vector<std::string> first, names.lines().Preview(1));
  return std::make_unique<NamedReader>(std::move(table), path, std::move(names), options.key_kind(),
                                       first.empty() ? std::string() : first[0]);
}

}  // namespace sparsekv
