// Reads Paddle's MemorySparseTable. A line has the key, slot, unseen days, delta score, show,
// click, and the first weight with its optimizer state. A long line also has the embedding with its
// state.
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "accessor/rule.h"
#include "formats/paddle/paddle.h"

namespace sparsekv {
namespace {

constexpr size_t kValuesBeforeWeight = 5;
constexpr Bounds kBounds{-10, 10};
constexpr double kInitialRange = 1e-4;
// Paddle deletes a row that has been unseen for more than 30 days.
constexpr uint64_t kIdlePeriods = 31;

// The optimizers to try when the user names none. Their states differ in size, so a line's width
// can tell them apart.
std::vector<Optimizer> UsualRules() {
  return {SGD{.lr = 0.05, .weight_bounds = kBounds}, PaddleAdagrad{.weight_bounds = kBounds},
          PaddleStdAdagrad{.weight_bounds = kBounds}, PaddleAdam{.weight_bounds = kBounds},
          PaddleSharedAdam{.weight_bounds = kBounds}};
}

class SparseReader final : public PaddleTextReader {
 public:
  SparseReader(PaddleFiles files, bool doubles)
      : PaddleTextReader(std::move(files)), doubles_(doubles) {}

  Status Start(const FileOptions& options) {
    std::set<size_t> widths;
    for (std::string_view line; widths.size() < 2;) {
      ASSIGN_OR_RETURN(const bool more, Next(line));
      if (!more) break;
      SplitWords(line, words_);
      widths.insert(words_.size() - 1);
    }
    const std::string where = Here();
    Rewind();
    const std::vector<VariableSpec> fitting = SpecsThatFit(widths, options);
    if (fitting.size() == 1) {
      contents_ = {ColumnsOf(fitting[0]), fitting[0]};
      contents_.description =
          fmt::format("Paddle's MemorySparseTable under {}", NameOf(fitting[0].optimizer));
      columns_.emplace(fitting[0]);
      return OkStatus();
    }
    std::vector<std::string> choices;
    choices.reserve(fitting.size());
    for (const VariableSpec& spec : fitting)
      choices.push_back(fmt::format("--optimizer {} (dim {})", NameOf(spec.optimizer), spec.dim));
    if (!fitting.empty()) {
      return InvalidArgument(
          "{}: Paddle's files do not name their rule, and rows of {} values fit several; choose "
          "from {}",
          where, fmt::join(widths, " and "), fmt::join(choices, ", "));
    }
    return InvalidArgument(
        "{}: rows of {} values fit no rule and width; check the file, or give --optimizer, "
        "--embed-optimizer and --dim",
        where, widths.empty() ? "no" : fmt::format("{}", fmt::join(widths, " and ")));
  }

 private:
  std::vector<VariableSpec> SpecsThatFit(const std::set<size_t>& widths,
                                         const FileOptions& options) const {
    std::vector<Optimizer> rules = UsualRules();
    if (doubles_) rules = {rules[1]};
    if (options.rule && IsPaddleRule(*options.rule) && !doubles_) rules = {*options.rule};
    std::vector<VariableSpec> fitting;
    for (const Optimizer& rule : rules) {
      VariableSpec spec{.dim = 2,
                        .optimizer = rule,
                        .initializer = Uniform{-kInitialRange, kInitialRange},
                        .expiry = Idle{kIdlePeriods},
                        .accessor = ClickThrough()};
      if (options.embed_rule && IsPaddleRule(*options.embed_rule) && !doubles_)
        spec.accessor->embed_optimizer = options.embed_rule;
      // A long line's width is linear in dim. Measure it at dims 2 and 3, and solve for the file's
      // dim.
      const size_t narrowest = SparseColumns(spec).long_width;
      spec.dim = 3;
      const size_t growth = SparseColumns(spec).long_width - narrowest;
      const size_t widest = widths.empty() ? 0 : *widths.rbegin();
      spec.dim = options.dim != 0     ? options.dim
                 : widest < narrowest ? 0
                                      : 2 + (widest - narrowest) / growth;
      if (!Validate(spec).ok()) continue;
      const SparseColumns columns(spec);
      if (std::ranges::all_of(widths, [&](size_t width) {
            return width == columns.short_width || width == columns.long_width;
          }))
        fitting.push_back(spec);
    }
    return fitting;
  }

  Status Take(std::string_view line, FileRows& rows) override {
    const SparseColumns& columns = *columns_;
    SplitWords(line, words_);
    const size_t width = words_.size() - 1;
    const bool extended = width == columns.long_width;
    if (!extended && width != columns.short_width)
      return InvalidArgument("it has {} values, and {} or {} are expected", width,
                             columns.short_width, columns.long_width);
    const std::optional<Key> key = ParseId(words_[0]);
    if (!key) return InvalidArgument("the key {} is not a 64-bit integer", Excerpt(words_[0]));
    rows.keys.push_back(*key);
    if (doubles_) {
      // CtrDoubleAccessor puts the slot after the first weight's state, and the embedding after its
      // state. Move both to the usual order.
      std::rotate(&words_[1], &words_[7], words_.data() + 8);
      if (extended) std::rotate(&words_[8], &words_[9], words_.data() + words_.size());
    }
    Status counts = PutAge(words_[2], columns.show + 2, rows);
    counts.Update(PutTally(words_[4], columns.show, rows));
    counts.Update(PutTally(words_[5], columns.show + 1, rows));
    if (!counts.ok())
      return InvalidArgument(
          "{}{}", MessageOf(counts),
          doubles_ ? "" : "; for CtrDoubleAccessor's files, use --format paddle-double");
    rows.Put(columns.show + 3, int64_t{extended});

    // Pad a short line with zeros. Then reorder to match the columns: all the weights, the
    // embedding's state, and the first weight's state.
    words_.resize(1 + columns.long_width, "0");
    const auto weight = words_.begin() + 1 + kValuesBeforeWeight;
    const auto tail = words_.begin() + 1 + static_cast<ptrdiff_t>(columns.short_width);
    std::rotate(weight + 1, tail, words_.end());
    Fields values(weight, words_.end());
    return PutFloats(values, 0, columns.show, rows);
  }

  const bool doubles_;  // The files are from Paddle's CtrDoubleAccessor.
  std::optional<SparseColumns> columns_;
};

}  // namespace

bool IsPaddleRule(const Optimizer& optimizer) {
  const auto* sgd = std::get_if<SGD>(&optimizer);
  return sgd != nullptr ? sgd->momentum == 0 : NameOf(optimizer).starts_with("paddle_");
}

SparseColumns::SparseColumns(const VariableSpec& spec) : all(ColumnsOf(spec)) {
  show = std::ranges::find(all, kShow, &Column::name) - all.begin();
  short_width = long_width = kValuesBeforeWeight;
  short_width += 1;
  for (size_t i = 0; i < show; ++i) {
    const bool of_first = all[i].name.starts_with("embed_");
    embed_state += of_first ? 0 : 1;
    short_width += of_first ? all[i].width : 0;
    long_width += all[i].width;
  }
}

ReaderOr ReadPaddleSparse(PaddleFiles files, const FileOptions& options) {
  auto reader =
      std::make_unique<SparseReader>(std::move(files), options.kind == FileKind::kPaddleDouble);
  RETURN_IF_ERROR(reader->Start(options));
  return reader;
}

}  // namespace sparsekv
