// The rules by which a store applies pushes. Saves, the protocol and the command line all derive
// from these definitions, through each struct's kName and Fields.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

namespace sparsekv {

// The values that a setting may take. kBelowOne is [0, 1), and kUpToOne is [0, 1]. Every setting
// must be finite as float32.
enum class Range : uint8_t { kAny, kNonNegative, kPositive, kBelowOne, kUpToOne };

// Each push ends by clamping its rows' weights to these.
struct Bounds {
  double low = 0;
  double high = 0;

  bool operator==(const Bounds&) const = default;
};

// PyTorch's optimizers, with its settings and defaults. Momentum and weight decay act on pushed
// rows only.

// State column, if there is momentum: "momentum_buffer".
struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "sgd";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("momentum", self.momentum, Range::kNonNegative);
    visit("dampening", self.dampening, Range::kUpToOne);
    visit("weight_decay", self.weight_decay, Range::kNonNegative);
    visit("nesterov", self.nesterov, Range::kAny);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const SGD&) const = default;
};

// State column: "sum", the squared gradients of each weight.
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  double weight_decay = 0;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "adagrad";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("lr_decay", self.lr_decay, Range::kNonNegative);
    visit("initial_accumulator_value", self.initial_accumulator_value, Range::kNonNegative);
    visit("eps", self.eps, Range::kPositive);
    visit("weight_decay", self.weight_decay, Range::kNonNegative);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const Adagrad&) const = default;
};

// Adagrad with one "sum" per row, which grows by the mean squared gradient. Sparse variables only.
struct RowwiseAdagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  double weight_decay = 0;
  std::optional<Bounds> weight_bounds = std::nullopt;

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
  double weight_decay = 0;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "adam";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("beta1", self.beta1, Range::kBelowOne);
    visit("beta2", self.beta2, Range::kBelowOne);
    visit("eps", self.eps, Range::kPositive);
    visit("weight_decay", self.weight_decay, Range::kNonNegative);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const Adam&) const = default;
};

// Adam whose weight decay bypasses the moments.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "adamw";
  static void Fields(auto& self, auto&& visit) { Adam::Fields(self, visit); }
  bool operator==(const AdamW&) const = default;
};

// FTRL-Proximal, whose `l1` drives weights to exactly zero. A push at rate zero changes no weight.
// State columns: "linear", which is the usual z times the rate, and "sum".
struct FTRL {
  double lr = 1e-2;
  double l1 = 0;
  double l2 = 0;
  double beta = 0;
  double initial_accumulator_value = 0.1;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "ftrl";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("l1", self.l1, Range::kNonNegative);
    visit("l2", self.l2, Range::kNonNegative);
    visit("beta", self.beta, Range::kNonNegative);
    visit("initial_accumulator_value", self.initial_accumulator_value, Range::kNonNegative);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const FTRL&) const = default;
};

// PaddlePaddle's rules for sparse variables. docs/optimizers.md has the formulas.

// State column: "g2sum", one for the row.
struct PaddleAdagrad {
  double lr = 0.05;
  double initial_g2sum = 3;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "paddle_adagrad";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("initial_g2sum", self.initial_g2sum, Range::kPositive);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const PaddleAdagrad&) const = default;
};

// State column: "g2sum", one for each weight.
struct PaddleStdAdagrad {
  double lr = 0.05;
  double initial_g2sum = 3;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "paddle_std_adagrad";
  static void Fields(auto& self, auto&& visit) { PaddleAdagrad::Fields(self, visit); }
  bool operator==(const PaddleStdAdagrad&) const = default;
};

// State column: "g2sum", one for the row.
struct PaddleAdagradV2 {
  double lr = 0.05;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "paddle_adagrad_v2";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const PaddleAdagradV2&) const = default;
};

// Adam that corrects each row by its own number of pushes.
// State columns: "exp_avg", "exp_avg_sq", "beta1_pow" and "beta2_pow".
struct PaddleAdam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "paddle_adam";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("beta1", self.beta1, Range::kBelowOne);
    visit("beta2", self.beta2, Range::kBelowOne);
    visit("eps", self.eps, Range::kPositive);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const PaddleAdam&) const = default;
};

// PaddleAdam with one pair of moments for the row.
struct PaddleSharedAdam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "paddle_shared_adam";
  static void Fields(auto& self, auto&& visit) { PaddleAdam::Fields(self, visit); }
  bool operator==(const PaddleSharedAdam&) const = default;
};

// PaddlePaddle's rules for dense variables.

// A decaying sum of what is pushed, for running statistics. It has no rate.
struct Summary {
  double decay = 0.999999;

  static constexpr std::string_view kName = "summary";
  static void Fields(auto& self, auto&& visit) { visit("decay", self.decay, Range::kUpToOne); }
  bool operator==(const Summary&) const = default;
};

// State columns: "d2sum", "g2sum" and "moment".
struct AdamD2Sum {
  double lr = 5e-6;
  double ada_decay = 0.9999;
  double mom_decay = 0.99;
  double eps = 1e-8;
  std::optional<Bounds> weight_bounds = std::nullopt;

  static constexpr std::string_view kName = "adam_d2sum";
  static void Fields(auto& self, auto&& visit) {
    visit("lr", self.lr, Range::kNonNegative);
    visit("ada_decay", self.ada_decay, Range::kUpToOne);
    visit("mom_decay", self.mom_decay, Range::kBelowOne);
    visit("eps", self.eps, Range::kPositive);
    visit("weight_bounds", self.weight_bounds, Range::kAny);
  }
  bool operator==(const AdamD2Sum&) const = default;
};

using Optimizer =
    std::variant<SGD, Adagrad, RowwiseAdagrad, Adam, AdamW, FTRL, PaddleAdagrad, PaddleStdAdagrad,
                 PaddleAdagradV2, PaddleAdam, PaddleSharedAdam, Summary, AdamD2Sum>;

}  // namespace sparsekv
