// What a variable is: its width, its optimizer, and when keys gain and lose their rows. Like the
// optimizers, each struct of settings describes itself through kName and Fields.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "sparsekv/optimizers.h"

namespace sparsekv {

// Every value is a valid key. A signed key is the same 64 bits.
using Key = uint64_t;

inline constexpr uint32_t kMaxDim = 16384;

struct Constant {
  double value = 0;

  static constexpr std::string_view kName = "constant";
  static void Fields(auto& self, auto&& visit) { visit("value", self.value, Range::kAny); }
  bool operator==(const Constant&) const = default;
};

struct Uniform {
  double low = -0.01;
  double high = 0.01;

  static constexpr std::string_view kName = "uniform";
  static void Fields(auto& self, auto&& visit) {
    visit("low", self.low, Range::kAny);
    visit("high", self.high, Range::kAny);
  }
  bool operator==(const Uniform&) const = default;
};

struct Normal {
  double mean = 0;
  double std = 1;

  static constexpr std::string_view kName = "normal";
  static void Fields(auto& self, auto&& visit) {
    visit("mean", self.mean, Range::kAny);
    visit("std", self.std, Range::kNonNegative);
  }
  bool operator==(const Normal&) const = default;
};

// Normal, drawn again whenever it falls more than two `std` from the mean.
struct TruncatedNormal {
  double mean = 0;
  double std = 1;

  static constexpr std::string_view kName = "truncated_normal";
  static void Fields(auto& self, auto&& visit) { Normal::Fields(self, visit); }
  bool operator==(const TruncatedNormal&) const = default;
};

using Initializer = std::variant<Constant, Uniform, Normal, TruncatedNormal>;

// Admission. Until a key is admitted it reads as missing, and its gradients are dropped. The push
// that admits it is applied. Assign and Add admit at once.

// Admits a key once `n` occurrences of it have been pushed. Column: "count".
struct MinCount {
  uint64_t n = 1;

  static constexpr std::string_view kName = "min_count";
  static void Fields(auto& self, auto&& visit) { visit("n", self.n, Range::kPositive); }
  bool operator==(const MinCount&) const = default;
};

// Each push admits each of its new keys with chance `p`, by a draw that depends only on the seed,
// the key and the step. Nothing is stored for a key that is not admitted.
struct Probability {
  double p = 1;

  static constexpr std::string_view kName = "probability";
  static void Fields(auto& self, auto&& visit) { visit("p", self.p, Range::kUpToOne); }
  bool operator==(const Probability&) const = default;
};

using Admission = std::variant<MinCount, Probability>;

// Expiry: Shrink drops the keys whose "age", the periods since their last write, is `periods` or
// more. It keeps the keys written in the period that has just ended, so 1 acts as 2.
struct Idle {
  uint64_t periods = 1;

  static constexpr std::string_view kName = "idle";
  static void Fields(auto& self, auto&& visit) { visit("periods", self.periods, Range::kPositive); }
  bool operator==(const Idle&) const = default;
};

// Rows for click-through models. They count shows and clicks, and have the score (show - click) *
// nonclk_coeff + click * click_coeff.
//
// A new row has only its first weight, which starts at zero. The other weights read as zeros until
// a push leaves the score at embedx_threshold or more. Shrink decays the counts, and drops the rows
// that then score below delete_threshold. A row whose weights were assigned or loaded is spared
// from that for kScoreGracePeriods periods.
//
// Columns: "show", "click", "age", "extended", and the first weight's state under "embed_".
struct ClickThrough {
  double nonclk_coeff = 0.1;
  double click_coeff = 1;
  double embedx_threshold = 10;
  double show_click_decay_rate = 0.98;
  double delete_threshold = 0.8;
  // Whether Paddle's Adagrad optimizers divide each gradient by the shows pushed with it.
  bool show_scale = true;
  // A separate optimizer for the first weight. If a push replaces the variable's learning rate,
  // this optimizer's rate is scaled by the same factor.
  std::optional<Optimizer> embed_optimizer = std::nullopt;

  static constexpr std::string_view kName = "click_through";
  static void Fields(auto& self, auto&& visit) {
    visit("nonclk_coeff", self.nonclk_coeff, Range::kNonNegative);
    visit("click_coeff", self.click_coeff, Range::kNonNegative);
    visit("embedx_threshold", self.embedx_threshold, Range::kNonNegative);
    visit("show_click_decay_rate", self.show_click_decay_rate, Range::kUpToOne);
    visit("delete_threshold", self.delete_threshold, Range::kNonNegative);
    visit("show_scale", self.show_scale, Range::kAny);
    visit("embed_optimizer", self.embed_optimizer, Range::kAny);
  }
  bool operator==(const ClickThrough&) const = default;
};

inline constexpr int64_t kScoreGracePeriods = 30;

// How weights are stored or sent. Calls always take and give float32.
// kInt8 has a float32 scale for each row. It is for serving: such rows cannot be pushed or added
// to, and do not travel in that form.
enum class DType : uint8_t { kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2, kInt8 = 3 };

// "float32", "float16", "bfloat16" and "int8".
std::string_view NameOf(DType dtype);
absl::StatusOr<DType> DTypeFromName(std::string_view name);

using Shape = std::vector<uint64_t>;

struct VariableSpec {
  uint32_t dim = 0;  // Weights in a row.
  Optimizer optimizer = Adagrad{};
  Initializer initializer = Uniform{};
  // A row's initial value depends only on the seed, its key, and the variable's name at creation.
  uint64_t seed = 0;
  // Set only for a dense variable, whose rows are blocks of `dim` elements. The fields after this
  // one apply only to sparse variables.
  std::optional<Shape> shape = std::nullopt;
  // In half precision, pushes and adds round at random so that small ones count on average, and
  // assigns round to nearest. Optimizer state stays float32.
  DType dtype = DType::kFloat32;
  std::optional<Admission> admission = std::nullopt;
  std::optional<Idle> expiry = std::nullopt;
  std::optional<ClickThrough> accessor = std::nullopt;

  bool operator==(const VariableSpec&) const = default;
};

inline constexpr std::string_view kWeights = "weights";
// The tallies: float64 columns that a push adds to the row's totals. Any push may carry "count",
// the number of occurrences that each key stands for, by default 1. "show" and "click" need the
// click-through accessor. By default each occurrence is a show without a click.
inline constexpr std::string_view kCount = "count";
inline constexpr std::string_view kShow = "show";
inline constexpr std::string_view kClick = "click";
// Int64 columns: the periods since the row's last write, and whether a click-through row has all of
// its weights.
inline constexpr std::string_view kAge = "age";
inline constexpr std::string_view kExtended = "extended";

enum class ColumnType : uint8_t { kFloat32, kFloat64, kInt64 };

// A named field of every row, with `width` values.
struct Column {
  std::string name;
  ColumnType type = ColumnType::kFloat32;
  uint32_t width = 0;

  size_t row_bytes() const { return width * (type == ColumnType::kFloat32 ? size_t{4} : 8); }
  bool operator==(const Column&) const = default;
};

absl::Status Validate(const VariableSpec& spec);

// A variable's columns, in order: "weights", the optimizers' state, and any counters that it needs.
std::vector<Column> ColumnsOf(const VariableSpec& spec);

// The form that saves and the protocol use. SpecFromJson validates, and fills in defaults.
std::string ToJson(const VariableSpec& spec);
absl::StatusOr<VariableSpec> SpecFromJson(std::string_view json);

}  // namespace sparsekv
