// `sparsekv diff`, which compares two stores. Every store scans its keys in hash order, so the two
// scans are merged like sorted lists.
#include <cmath>

#include "base/interrupt.h"
#include "base/sizes.h"
#include "table/partition.h"
#include "tools/common/column_values.h"
#include "tools/common/progress_bar.h"
#include "tools/offline/commands.h"

namespace sparsekv {
namespace {

constexpr size_t kRowsShown = 10;

// A scan of one variable, a row at a time.
class RowStream {
 public:
  RowStream(Store& store, std::string name, std::vector<Column> columns)
      : store_(store), name_(std::move(name)), columns_(std::move(columns)) {
    for (const Column& column : columns_) names_.push_back(column.name);
  }

  // Moves to the first row, or to the next.
  Status Advance() {
    for (++next_; next_ >= batch_.keys.size() && !cursor_.done; next_ = 0) {
      RETURN_IF_ERROR(CheckInterrupt());
      batch_ = {};
      ASSIGN_OR_RETURN(batch_, store_.Scan(name_, names_, cursor_));
      for (size_t i = 0; i < columns_.size(); ++i) {
        if (batch_.columns[i].size() != batch_.keys.size() * columns_[i].row_bytes())
          return Aborted("variable \"{}\" was replaced meanwhile", name_);
      }
    }
    return OkStatus();
  }

  bool done() const { return next_ >= batch_.keys.size(); }
  Key key() const { return batch_.keys[next_]; }
  Bytes values(size_t column) const {
    return Bytes(batch_.columns[column])
        .subspan(next_ * columns_[column].row_bytes(), columns_[column].row_bytes());
  }

 private:
  Store& store_;
  const std::string name_;
  const std::vector<Column> columns_;
  std::vector<std::string> names_;
  ScanCursor cursor_;
  ScanBatch batch_;
  size_t next_ = 0;
};

// Compares one variable that both stores have.
class Comparison {
 public:
  Comparison(const DiffArguments& arguments, const VariableStats& first,
             const VariableStats& second)
      : arguments_(arguments), first_(first), second_(second) {}

  // Prints the differences, and returns true if there are none.
  StatusOr<bool> Run(Store& first, Store& second) {
    if (first_.spec != second_.spec && !arguments_.weights_only)
      fmt::print(stderr, "{}: the specs are {} and {}\n", first_.name, ToJson(first_.spec),
                 ToJson(second_.spec));
    if (first_.spec.dim != second_.spec.dim || first_.spec.shape != second_.spec.shape) {
      Note("the widths or shapes differ");
    } else {
      ChooseColumns();
      RETURN_IF_ERROR(CompareRows(first, second));
    }
    for (const std::string& note : notes_) fmt::print("{}: {}\n", first_.name, note);
    if (notes_.empty())
      fmt::print("{}: {} rows are the same{}\n", first_.name, FormatCount(shared_),
                 largest_gap_ == 0 ? "" : fmt::format(" within {:g}", largest_gap_));
    return notes_.empty();
  }

 private:
  void Note(std::string text) { notes_.push_back(std::move(text)); }
  const std::string& StoreName(size_t side) const {
    return side == 0 ? arguments_.first.location : arguments_.second;
  }

  void ChooseColumns() {
    const std::array<std::vector<Column>, 2> both{ColumnsOf(first_.spec), ColumnsOf(second_.spec)};
    if (arguments_.weights_only) return columns_.push_back(both[0][0]);
    for (size_t side = 0; side < 2; ++side) {
      for (const Column& column : both[side]) {
        const bool shared = std::ranges::count(both[1 - side], column) != 0;
        if (!shared)
          Note(fmt::format("only {} has the column {} of width {}", StoreName(side), column.name,
                           column.width));
        if (shared && side == 0) columns_.push_back(column);
      }
    }
    const auto compare = [&](std::string_view what, auto a, auto b) {
      if (a != b) Note(fmt::format("the {} are {} and {}", what, a, b));
    };
    compare("steps", first_.steps, second_.steps);
    compare("clocks", first_.clock, second_.clock);
    compare("waiting keys", first_.waiting_keys, second_.waiting_keys);
  }

  Status CompareRows(Store& first, Store& second) {
    ProgressBar bar("comparing", "rows", first_.rows);
    std::array<RowStream, 2> streams{
        {{first, first_.name, columns_}, {second, first_.name, columns_}}};
    auto& [a, b] = streams;
    for (RowStream& stream : streams) RETURN_IF_ERROR(stream.Advance());
    std::array<uint64_t, 2> alone{};
    while (!a.done() || !b.done()) {
      if (!a.done() && !b.done() && a.key() == b.key()) {
        CompareRow(a, b);
        for (RowStream& stream : streams) RETURN_IF_ERROR(stream.Advance());
        if (++shared_ % 4096 == 0) bar.Update(shared_ + alone[0], shared_ + alone[0]);
        continue;
      }
      const size_t side = a.done() || (!b.done() && HashKey(b.key()) < HashKey(a.key())) ? 1 : 0;
      if (alone[side]++ < kRowsShown)
        Note(fmt::format("key {} is only in {}", streams[side].key(), StoreName(side)));
      RETURN_IF_ERROR(streams[side].Advance());
    }
    for (size_t side = 0; side < 2; ++side) {
      if (alone[side] != 0)
        Note(fmt::format("{} rows are only in {}", FormatCount(alone[side]), StoreName(side)));
    }
    if (differing_ != 0)
      Note(fmt::format("{} of {} shared rows differ, by up to {:g}", FormatCount(differing_),
                       FormatCount(shared_), largest_gap_));
    return OkStatus();
  }

  void CompareRow(const RowStream& a, const RowStream& b) {
    bool differs = false;
    for (size_t index = 0; index < columns_.size(); ++index) {
      const Column& column = columns_[index];
      if (AsText(a.values(index)) == AsText(b.values(index))) continue;
      const size_t size = column.row_bytes() / column.width;
      for (size_t i = 0; i < column.width; ++i) {
        if (AsText(a.values(index).subspan(i * size, size)) ==
            AsText(b.values(index).subspan(i * size, size)))
          continue;
        const double gap =
            std::abs(ValueAt(column, a.values(index), i) - ValueAt(column, b.values(index), i));
        largest_gap_ = std::max(largest_gap_, gap);
        if (gap <= arguments_.tolerance.value_or(-1) || std::exchange(differs, true) ||
            differing_++ >= kRowsShown)
          continue;
        Note(fmt::format("key {} has {} and {} in {}[{}]", a.key(),
                         TextAt(column, a.values(index), i), TextAt(column, b.values(index), i),
                         column.name, i));
      }
    }
  }

  const DiffArguments& arguments_;
  const VariableStats& first_;
  const VariableStats& second_;
  std::vector<Column> columns_;
  std::vector<std::string> notes_;
  uint64_t shared_ = 0;  // Keys that both stores have.
  uint64_t differing_ = 0;
  double largest_gap_ = 0;
};

}  // namespace

Status Diff(const DiffArguments& arguments) {
  std::array<StoreArgument, 2> places{arguments.first, arguments.first};
  places[1].location = arguments.second;
  std::array<std::unique_ptr<Store>, 2> stores;
  std::map<std::string, std::array<std::optional<VariableStats>, 2>> variables;
  for (size_t side = 0; side < 2; ++side) {
    places[side].stores = 2;
    ASSIGN_OR_RETURN(stores[side], OpenToRead(places[side], arguments.variable));
    ASSIGN_OR_RETURN(const StoreStats stats, arguments.variable.empty()
                                                 ? stores[side]->Stats()
                                                 : stores[side]->Stats(arguments.variable));
    for (const VariableStats& variable : stats.variables) variables[variable.name][side] = variable;
  }
  size_t differing = 0;
  for (const auto& [name, pair] : variables) {
    const auto& [first, second] = pair;
    bool same = false;
    if (first && second) {
      ASSIGN_OR_RETURN(same, Comparison(arguments, *first, *second).Run(*stores[0], *stores[1]));
    } else {
      fmt::print("{}: it is only in {}\n", name, places[first ? 0 : 1].location);
    }
    differing += same ? 0 : 1;
  }
  return differing == 0
             ? OkStatus()
             : FailedPrecondition("{} of {} variables differ", differing, variables.size());
}

}  // namespace sparsekv
