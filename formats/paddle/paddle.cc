#include "formats/paddle/paddle.h"

#include <algorithm>
#include <cmath>
#include <regex>

#include "accessor/accessor.h"

namespace sparsekv {
namespace {

constexpr int kLineBits = 40;

// The kind of table that a file with this name belongs to, or kDetect if the name is not Paddle's.
FileKind KindOf(const Path& file) {
  static const std::regex sparse(R"(part-\d{3,}-\d{5,}(\.gz)?)");
  static const std::regex dense(R"(part-\d{3}(\.gz)?)");
  static const std::regex common(R"(.*\.block\d+\.txt)");
  const std::string name = file.filename();
  if (std::regex_match(name, sparse)) return FileKind::kPaddle;
  if (std::regex_match(name, dense)) return FileKind::kPaddleDense;
  if (std::regex_match(name, common)) return FileKind::kPaddleCommon;
  return name == "Param" ? FileKind::kPaddleKv : FileKind::kDetect;
}

bool IsDirectory(const Path& path) {
  std::error_code ignored;
  return is_directory(path, ignored);
}

struct Table {
  FileKind kind = FileKind::kDetect;
  std::vector<std::string> paths;
};

StatusOr<Table> TableIn(const Path& directory, FileKind wanted) {
  Table table{wanted == FileKind::kPaddleDouble ? FileKind::kPaddle : wanted};
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Files().List(directory));
  for (const std::string& name : names) {
    const FileKind kind = KindOf(name);
    if (table.kind == FileKind::kDetect) table.kind = kind;
    if (kind == table.kind && kind != FileKind::kDetect) table.paths.push_back(directory / name);
  }
  if (wanted != FileKind::kDetect) table.kind = wanted;
  return table;
}

// In a checkpoint with several tables, dense ones are passed over unless all are dense.
StatusOr<Table> FindTable(const Path& path, FileKind wanted) {
  if (!IsDirectory(path)) return Table{wanted == FileKind::kDetect ? KindOf(path) : wanted, {path}};
  ASSIGN_OR_RETURN(Table own, TableIn(path, wanted));
  if (!own.paths.empty()) return own;
  std::map<std::string, Table> tables;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Files().List(path));
  for (const std::string& name : names) {
    if (!IsDirectory(path / name) || name.ends_with("_cache")) continue;
    ASSIGN_OR_RETURN(Table table, TableIn(path / name, wanted));
    if (!table.paths.empty()) tables[name] = std::move(table);
  }
  const auto dense = [](const auto& entry) { return entry.second.kind == FileKind::kPaddleDense; };
  if (!std::ranges::all_of(tables, dense)) std::erase_if(tables, dense);
  if (tables.size() == 1) return tables.begin()->second;
  if (tables.empty())
    return InvalidArgument(
        "{} is a directory, and holds no save, no table of Paddle's and no parts", path.native());
  return InvalidArgument("{} has {} tables; name one, such as {}", path.native(), tables.size(),
                         (path / tables.begin()->first).native());
}

uint64_t ShardOf(std::string_view path) {
  const size_t end = path.find_last_of("0123456789") + 1;
  const size_t begin = path.find_last_not_of("0123456789", end - 1) + 1;
  return ParseCount(path.substr(begin, end - begin)).value_or(0);
}

// Sorts the files by shard, and checks that there is exactly one for each number from 0. A missing
// or leftover file would silently change the table.
Status SortShards(std::vector<std::string>& paths) {
  std::ranges::sort(paths, {}, ShardOf);
  for (size_t i = 0; i < paths.size(); ++i) {
    const uint64_t number = ShardOf(paths[i]);
    if (number == i) continue;
    return InvalidArgument("{} has {} file for shard {}", Path(paths[0]).parent_path().native(),
                           number < i ? "more than one" : "no", std::min(number, i));
  }
  return OkStatus();
}

}  // namespace

bool LooksLikePaddle(const std::string& path) {
  // A dense table's file names prove nothing, since Spark and others use the same ones.
  return IsDirectory(path) ||
         (KindOf(path) != FileKind::kDetect && KindOf(path) != FileKind::kPaddleDense);
}

ReaderOr ReadPaddle(const std::string& path, const FileOptions& options) {
  std::error_code ignored;
  if (path == "-" || is_other(std::filesystem::status(path, ignored)))
    return InvalidArgument("Paddle's files cannot come through a pipe");
  ASSIGN_OR_RETURN(Table table, FindTable(path, options.kind));
  RETURN_IF_ERROR(CheckNoChoice(options, path, "a table of Paddle's"));
  if (options.paddle_shards.value_or(table.paths.size()) != table.paths.size()) {
    return InvalidArgument("{} has {} of the table's files, and --shards says that there are {}",
                           path, table.paths.size(), *options.paddle_shards);
  }
  if (table.kind == FileKind::kPaddleKv) return ReadPaddleKv(table.paths, options);
  if (IsDirectory(path)) RETURN_IF_ERROR(SortShards(table.paths));
  PaddleFiles files{std::move(table.paths), IsDirectory(path) && !options.paddle_shards};
  if (table.kind == FileKind::kPaddleDense) return ReadPaddleDense(std::move(files));
  if (table.kind == FileKind::kPaddleCommon) return ReadPaddleCommon(std::move(files));
  return ReadPaddleSparse(std::move(files), options);
}

Status PaddleTextReader::CheckComplete() const {
  if (!shards_) return OkStatus();
  const std::optional<uint64_t> likely = contents_.dense ? std::nullopt : shards_->LikelyShards();
  if (contents_.dense ? !shards_->DenseEndsEarly() : !likely) return OkStatus();
  return InvalidArgument(
      "{0} lacks its last server's files: it has {1}, and {2}. Copy the rest there. Only if the "
      "table really has {1}, say so with --shards {1}",
      Path(paths_[0]).parent_path().native(), paths_.size(),
      likely ? fmt::format("their keys belong to a table of {} shards", *likely)
             : "the last of a dense table would be shorter");
}

Status PaddleTextReader::Read(FileRows& rows) {
  for (std::string_view line; !rows.full();) {
    ASSIGN_OR_RETURN(const bool more, Next(line));
    if (!more) return CheckComplete();
    if (const Status taken = Take(line, rows); !taken.ok()) return WithContext(taken, Here());
    if (shards_ && rows.places.size() < rows.keys.size())
      shards_->Add(opened_ - 1, rows.keys.back());
    rows.places.resize(rows.keys.size(), place_);
  }
  return OkStatus();
}

std::string PaddleTextReader::Where(uint64_t place) const {
  return fmt::format("{}, line {}", paths_[place >> kLineBits], place % (uint64_t{1} << kLineBits));
}

double PaddleTextReader::share_read() const {
  const double left = lines_ ? 1 - ShareOfFile(lines_->path(), lines_->bytes_read()) : 0;
  return (static_cast<double>(opened_) - left) / static_cast<double>(paths_.size());
}

StatusOr<bool> PaddleTextReader::Next(std::string_view& line) {
  for (;;) {
    if (!lines_ && opened_ == paths_.size()) return false;
    if (!lines_) {
      ASSIGN_OR_RETURN(lines_, LineReader::Open(paths_[opened_++]));
    }
    ASSIGN_OR_RETURN(const bool more, lines_->Next(line));
    place_ = (opened_ - 1) << kLineBits | lines_->line_number();
    if (more && !Trim(line).empty()) return true;
    if (!more) lines_.reset();
  }
}

void PaddleTextReader::Rewind() {
  lines_.reset();
  opened_ = 0;
}

Status PaddleTextReader::PutFloats(Fields& values, size_t first, size_t end, FileRows& rows) const {
  for (size_t column = first; column < end; ++column) {
    const size_t width = contents_.columns[column].width;
    for (const std::string_view field : values.first(width)) {
      ASSIGN_OR_RETURN(const float value, ParseValue(field));
      rows.Put(column, value);
    }
    values = values.subspan(width);
  }
  return OkStatus();
}

Status PaddleTextReader::PutTally(std::string_view field, size_t column, FileRows& rows) {
  const double tally = ParseNumber(field).value_or(-1);
  if (tally < 0) return InvalidArgument("{} is not a count", Excerpt(field));
  rows.Put(column, tally);
  return OkStatus();
}

Status PaddleTextReader::PutAge(std::string_view field, size_t column, FileRows& rows) {
  const double days = ParseNumber(field).value_or(-1);
  if (days < 0 || days != std::floor(days) || days > static_cast<double>(kMaxClock))
    return InvalidArgument("{} is not a number of days", Excerpt(field));
  rows.Put(column, static_cast<int64_t>(days));
  return OkStatus();
}

}  // namespace sparsekv
