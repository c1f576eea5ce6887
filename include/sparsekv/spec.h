// What a variable is: its width, optimizer and initializer. Saves, the protocol and the command
// line all derive from these definitions, through each struct's kName and Fields.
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

namespace sparsekv {

// Every value is a valid key. A signed key is the same 64 bits.
using Key = uint64_t;

inline constexpr uint32_t kMaxDim = 16384;

// The values that a setting may take. All must be finite as float32.
enum class Range : uint8_t { kAny, kNonNegative, kPositive, kBelowOne };

// Optimizers have the settings and defaults of PyTorch's.

struct SGD {
  double lr = 1e-3;

  static constexpr std::string_view kName = "sgd";
  static void Fields(auto& self, auto&& visit) { visit("lr", self.lr, Range::kNonNegative); }
  bool operator==(const SGD&) const = default;
};

// State column: "sum", the squared gradients of each weight.
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;

  static constexpr std::string_view kName = "adagrad";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("lr_decay", self.lr_decay, Range::kNonNegative);
    visit("initial_accumulator_value", self.initial_accumulator_value, Range::kNonNegative);
    visit("eps", self.eps, Range::kPositive);
  }
  bool operator==(const Adagrad&) const = default;
};

// Adagrad with one "sum" per row, which grows by the mean squared gradient. Sparse variables only.
struct RowwiseAdagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;

  static constexpr std::string_view kName = "rowwise_adagrad";
  static void Fields(auto& self, auto&& visit) { Adagrad::Fields(self, visit); }
  bool operator==(const RowwiseAdagrad&) const = default;
};

// PyTorch's SparseAdam on a sparse variable, and its Adam on a dense one.
// State columns: "exp_avg" and "exp_avg_sq".
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;

  static constexpr std::string_view kName = "adam";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("beta1", self.beta1, Range::kBelowOne);
    visit("beta2", self.beta2, Range::kBelowOne);
    visit("eps", self.eps, Range::kPositive);
  }
  bool operator==(const Adam&) const = default;
};

using Optimizer = std::variant<SGD, Adagrad, RowwiseAdagrad, Adam>;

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

using Shape = std::vector<uint64_t>;

struct VariableSpec {
  uint32_t dim = 0;  // Weights in a row.
  Optimizer optimizer = Adagrad{};
  Initializer initializer = Uniform{};
  // A row's first value depends only on this, its key, and the variable's name at creation.
  uint64_t seed = 0;
  // Set for a dense variable, whose rows are blocks of `dim` elements.
  std::optional<Shape> shape = std::nullopt;

  bool operator==(const VariableSpec&) const = default;
};

inline constexpr std::string_view kWeights = "weights";

enum class ColumnType : uint8_t { kFloat32 };

// A named part of every row.
struct Column {
  std::string name;
  ColumnType type = ColumnType::kFloat32;
  uint32_t width = 0;

  size_t row_bytes() const { return width * sizeof(float); }
  bool operator==(const Column&) const = default;
};

absl::Status Validate(const VariableSpec& spec);

// "weights", then the optimizer's state.
std::vector<Column> ColumnsOf(const VariableSpec& spec);

// The form that saves and the protocol use. SpecFromJson validates, and fills in defaults.
std::string ToJson(const VariableSpec& spec);
absl::StatusOr<VariableSpec> SpecFromJson(std::string_view json);

}  // namespace sparsekv
