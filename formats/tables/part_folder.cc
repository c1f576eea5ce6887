#include "formats/tables/part_folder.h"

#include <algorithm>

namespace sparsekv {
namespace {

constexpr int kLineBits = 40;

// Such as part-00000-ID-c000.csv or part-r-00000. Paddle's have three digits at first.
bool IsPartName(std::string_view name) {
  if (!name.starts_with("part-") || name.size() < 10) return false;
  return ParseCount(name.substr(name[6] == '-' ? 7 : 5, 5)).has_value();
}

class PartsReader final : public TableReader {
 public:
  PartsReader(std::vector<std::string> paths, std::function<ReaderOr(Input)> open)
      : paths_(std::move(paths)), open_(std::move(open)) {}

  // Only a part with rows shows the layout, so this reads the first batch ahead.
  Status Start() {
    first_.Clear(1);
    RETURN_IF_ERROR(ReadNext(first_));
    if (!first_.keys.empty()) return OkStatus();
    return InvalidArgument("no part in {} has rows", Path(paths_[0]).parent_path().native());
  }

  Status Read(FileRows& rows) override {
    if (first_.keys.empty()) return ReadNext(rows);
    rows = std::exchange(first_, {});
    return OkStatus();
  }

  std::string Where(uint64_t place) const override {
    return fmt::format("{}, line {}", paths_[place >> kLineBits],
                       place % (uint64_t{1} << kLineBits));
  }
  double share_read() const override {
    return (static_cast<double>(opened_) - (part_ ? 1 - part_->share_read() : 0)) /
           static_cast<double>(paths_.size());
  }

 private:
  Status ReadNext(FileRows& rows) {
    while (rows.keys.empty()) {
      if (!part_) {
        if (opened_ == paths_.size()) return OkStatus();
        ASSIGN_OR_RETURN(Input input, Input::Open(paths_[opened_++]));
        ASSIGN_OR_RETURN(const std::string_view start, input.Peek(1));
        if (start.empty()) continue;
        ASSIGN_OR_RETURN(part_, open_(std::move(input)));
      }
      RETURN_IF_ERROR(part_->Read(rows));
      if (rows.keys.empty()) part_.reset();
    }
    RETURN_IF_ERROR(CheckSameLayout(part_->contents()));
    for (size_t i = 0; i < rows.keys.size(); ++i, ++rows_) {
      rows.places[i] |= (opened_ - 1) << kLineBits;
      if (contents_.keys == FileKeys::kNone) rows.keys[i] = rows_;
    }
    return OkStatus();
  }

  Status CheckSameLayout(const FileContents& part) {
    if (rows_ == 0) {
      contents_ = part;
      layout_ = part.description;
      contents_.description = fmt::format("{} parts of {}", paths_.size(), layout_);
    }
    if (part.dim() == contents_.dim() && part.description == layout_) return OkStatus();
    return InvalidArgument("{} is {}, with dim {}; the parts before it are {}, with dim {}",
                           paths_[opened_ - 1], part.description, part.dim(), layout_,
                           contents_.dim());
  }

  const std::vector<std::string> paths_;
  const std::function<ReaderOr(Input)> open_;
  size_t opened_ = 0;  // How many of `paths_` have been opened.
  std::unique_ptr<TableReader> part_;
  std::string layout_;  // The description of the first part that has rows.
  FileRows first_;
  uint64_t rows_ = 0;
};

}  // namespace

StatusOr<std::vector<std::string>> ListParts(const std::string& path) {
  std::vector<std::string> parts;
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return parts;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Files().List(path));
  const bool finished = std::ranges::count(names, "_SUCCESS") != 0;
  for (const std::string& name : names) {
    if (finished && name.find('=') != std::string::npos && is_directory(Path(path) / name, ignored))
      return InvalidArgument(
          "{} is partitioned into folders such as {}; write it without partitionBy", path,
          Excerpt(name));
    if (IsPartName(name) && !name.ends_with(".crc")) parts.push_back(Path(path) / name);
  }
  if (finished || parts.empty()) return parts;
  return InvalidArgument(
      "{} has no file _SUCCESS, so parts may be missing; if it is complete, create that file",
      path);
}

ReaderOr ReadParts(std::vector<std::string> paths, std::function<ReaderOr(Input)> open) {
  auto reader = std::make_unique<PartsReader>(std::move(paths), std::move(open));
  RETURN_IF_ERROR(reader->Start());
  return reader;
}

}  // namespace sparsekv
