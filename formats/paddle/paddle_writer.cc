// Writes Paddle's MemorySparseTable, one file for each shard. Paddle looks for a key only in the
// shard numbered key % shards.
#include <algorithm>

#include "accessor/layout.h"
#include "base/hash.h"
#include "formats/paddle/paddle.h"
#include "formats/text/output.h"

namespace sparsekv {
namespace {

// Rows are first sorted by shard into this many spools. Finish then writes out one spool at a time,
// so that few files are open at once.
constexpr size_t kSpools = 128;
constexpr uint32_t kDefaultShards = 1000;
constexpr uint32_t kMaxShards = 16384;

// The spec as Paddle will see it. An optimizer that Paddle lacks becomes its Adagrad, with zeros
// for state.
VariableSpec AsPaddleSpec(const VariableSpec& spec) {
  const auto rule = [](const Optimizer& own) { return IsPaddleRule(own) ? own : PaddleAdagrad(); };
  if (!spec.accessor)
    return {.dim = spec.dim, .optimizer = PaddleAdagrad(), .accessor = ClickThrough()};
  return {.dim = spec.dim,
          .optimizer = rule(spec.optimizer),
          .accessor = ClickThrough{.embed_optimizer = rule(EmbedOptimizerOf(spec))}};
}

class PaddleWriter final : public TableWriter {
 public:
  PaddleWriter(Path directory, const VariableSpec& spec, const FileOptions& options)
      : directory_(std::move(directory)),
        shards_(options.paddle_shards.value_or(kDefaultShards)),
        columns_(AsPaddleSpec(spec)) {
    const std::vector<Column> own = ColumnsOf(spec);
    for (const Column& column : columns_.all) {
      const bool kept = std::ranges::count(own, column) != 0 &&
                        (spec.accessor || column.name == kWeights || column.name == kAge);
      offsets_.push_back(row_bytes_);
      if (kept) kept_.push_back(offsets_.size() - 1);
      row_bytes_ += column.row_bytes();
    }
    for (size_t i = 0; i < kSpools; ++i) spools_.emplace_back(options.scratch);
  }
  ~PaddleWriter() override { Files().RemoveTree(draft_).IgnoreError(); }

  std::vector<std::string> columns() const override {
    std::vector<std::string> names;
    names.reserve(kept_.size());
    for (const size_t column : kept_) names.push_back(columns_.all[column].name);
    return names;
  }

  Status Write(const ScanBatch& rows) override {
    std::vector<std::byte> row(row_bytes_);
    // The last column, "extended", is 1 by default.
    StoreUnaligned(&row[offsets_.back()], int64_t{1});
    for (size_t i = 0; i < rows.keys.size(); ++i) {
      StoreUnaligned(row.data(), rows.keys[i]);
      for (size_t j = 0; j < kept_.size(); ++j) {
        const size_t bytes = columns_.all[kept_[j]].row_bytes();
        std::memcpy(&row[offsets_[kept_[j]]], &rows.columns[j][i * bytes], bytes);
      }
      RETURN_IF_ERROR(spools_[rows.keys[i] % shards_ % kSpools].Append(row));
    }
    return OkStatus();
  }

  Status Finish() override {
    RETURN_IF_ERROR(Files().CreateDirectories(draft_));
    for (size_t first = 0; first < kSpools; ++first) {
      std::vector<std::unique_ptr<Output>> files;
      for (size_t shard = first; shard < shards_; shard += kSpools) {
        ASSIGN_OR_RETURN(files.emplace_back(),
                         Output::Open(draft_ / fmt::format("part-000-{:05}.gz", shard)));
      }
      RETURN_IF_ERROR(spools_[first].Replay(row_bytes_, [&](Bytes row) {
        return files[LoadUnaligned<Key>(row.data()) % shards_ / kSpools]->Write(LineOf(row));
      }));
      for (const auto& file : files) RETURN_IF_ERROR(file->Finish());
    }
    std::error_code error;
    std::filesystem::rename(draft_, directory_, error);
    return error ? IoError("cannot write {}: {}", directory_.native(), error.message())
                 : OkStatus();
  }

 private:
  std::string LineOf(Bytes row) const {
    const auto at = [&](size_t column) { return &row[offsets_[column]]; };
    const size_t show = columns_.show;
    // The slot is written as -1, for unknown, and the delta score as 0.
    std::string line = fmt::format(
        "{} -1 {} 0 {} {}", LoadUnaligned<Key>(row.data()), LoadUnaligned<int64_t>(at(show + 2)),
        LoadUnaligned<double>(at(show)), LoadUnaligned<double>(at(show + 1)));
    const auto append = [&](const std::byte* value, const std::byte* end) {
      for (; value != end; value += sizeof(float))
        AppendFloat(LoadUnaligned<float>(value), line += ' ');
    };
    append(at(0), at(0) + sizeof(float));
    append(at(columns_.embed_state), at(show));
    if (LoadUnaligned<int64_t>(at(show + 3)) != 0)
      append(at(0) + sizeof(float), at(columns_.embed_state));
    return line + '\n';
  }

  const Path directory_;
  const Path draft_ = directory_.parent_path() / fmt::format(".sparsekv-{}.tmp", Hex(RandomId()));
  const uint32_t shards_;
  const SparseColumns columns_;
  // A spooled row is its key, and then every column of `columns_.all`, at `offsets_`.
  size_t row_bytes_ = sizeof(Key);
  std::vector<size_t> offsets_;
  std::vector<size_t> kept_;  // The indexes of the columns that come from the variable.
  std::vector<Spool> spools_;
};

}  // namespace

WriterOr WritePaddle(const std::string& path, const VariableSpec& spec,
                     const FileOptions& options) {
  if (path == "-" || path.empty())
    return InvalidArgument("Paddle's checkpoint is a directory, so it needs a name");
  if (spec.dim < 2) return InvalidArgument("Paddle's rows have at least two weights");
  if (const uint32_t shards = options.paddle_shards.value_or(kDefaultShards);
      shards < 1 || shards > kMaxShards)
    return InvalidArgument("there may be 1 to {} shards, not {}", kMaxShards, shards);
  Path directory = Path(path).has_filename() ? Path(path) : Path(path).parent_path();
  const std::string name = directory.filename();
  if (name.size() != 3 || !ParseCount(name)) directory /= "000";
  std::error_code error;
  if (exists(directory, error) && !is_empty(directory, error))
    return InvalidArgument("{} is not empty; remove it first", directory.native());
  return std::make_unique<PaddleWriter>(directory, spec, options);
}

}  // namespace sparsekv
