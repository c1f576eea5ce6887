// Flags that several subcommands share, and helpers for declaring flags. This includes CLI11, which
// is slow to compile, so only one file of each family should include it.
#pragma once

#include <CLI/CLI.hpp>

#include <cmath>

#include "base/sizes.h"
#include "tools/common/action.h"
#include "tools/common/open_store.h"
#include "tools/common/table_options.h"

namespace sparsekv {

template <typename Value>
void AddChoice(CLI::App& command, const std::string& flag, Value& value,
               const std::map<std::string, Value>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  command
      .add_option_function<std::string>(
          flag, [&value, choices](const std::string& name) { value = choices.at(name); }, help)
      ->check(CLI::IsMember(names));
}

inline void AddSize(CLI::App& command, const std::string& flag, uint64_t& bytes,
                    const std::string& help) {
  const auto parse = [flag, &bytes](const std::string& text) {
    const StatusOr<uint64_t> size = ParseSize(text);
    if (!size.ok()) throw CLI::ValidationError(flag, std::string(MessageOf(size.status())));
    bytes = *size;
  };
  command.add_option_function<std::string>(flag, parse, help)->type_name("SIZE");
}

inline void AddMemory(CLI::App& command, uint64_t& bytes) {
  AddSize(command, "--memory", bytes,
          "Memory budget, such as 8GiB (default: half of the machine's, or three quarters without "
          "a directory)");
}

// Checks that a number is in [low, high]. Unlike CLI::Range, it rejects NaN.
inline CLI::Validator Between(double low, double high) {
  return {[=](const std::string& text) {
            double value = NAN;
            const bool good =
                CLI::detail::lexical_cast(text, value) && value >= low && value <= high;
            return good ? "" : fmt::format("{} is not a number from {} to {}", text, low, high);
          },
          ""};
}

template <typename Options>
void AddSecurity(CLI::App& command, Options& options, const std::string& ca_help) {
  command.add_option("--token-file", options.token_file,
                     "Holds the token (default: SPARSEKV_TOKEN)");
  command.add_option("--tls-cert", options.tls_cert, "This side's PEM certificate");
  command.add_option("--tls-key", options.tls_key, "Its key");
  command.add_option("--tls-ca", options.tls_ca, ca_help);
}

inline void AddConnection(CLI::App& command, StoreArgument& store) {
  command.add_option("--timeout", store.timeout_seconds, "Seconds to wait for a server")
      ->check(Between(0.001, 80000))
      ->capture_default_str();
  AddSecurity(command, store.client,
              "Use TLS, and trust servers' certificates from this authority");
}

template <typename Value>
void AddDType(CLI::App& command, const std::string& flag, Value& value, const std::string& help) {
  AddChoice<Value>(
      command, flag, value,
      {{"float32", DType::kFloat32}, {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}},
      help);
}

inline void AddWireDType(CLI::App& command, StoreArgument& store) {
  AddDType(command, "--wire-dtype", store.client.wire_dtype,
           "How weights and gradients travel to servers (default: float32)");
}

inline CLI::Option* AddMinScore(CLI::App& command, std::optional<double>& score) {
  return command.add_option("--min-score", score, "Leave out click-through rows that score less")
      ->check(Between(0, 1e300));
}

inline CLI::Option* AddMinNorm(CLI::App& command, double& norm) {
  return command.add_option("--min-norm", norm, "Also drop rows whose weights have a smaller norm")
      ->check(Between(0, 1e38));
}

// The flags that set a sparse variable's spec.
inline void AddTable(CLI::App& command, TableOptions& table) {
  command.add_option("--optimizer", table.optimizer,
                     "NAME[,SETTING=VALUE...], such as ftrl,l1=0.5 (default: adagrad)");
  command.add_option("--lr", table.lr, "The optimizer's rate")->check(Between(0, 1e6));
  command.add_option("--weight-decay", table.weight_decay, "Of the rows that are pushed");
  command.add_option("--weight-bounds", table.weight_bounds, "LOW,HIGH to clamp the weights to")
      ->delimiter(',');
  AddDType(command, "--dtype", table.dtype, "How weights are stored (default: float32)");
  auto* count =
      command
          .add_option("--min-count", table.min_count, "Admit a key once it has occurred this often")
          ->check(Between(1, 1e18));
  command
      .add_option("--admit-probability", table.admit_probability,
                  "The chance that a step admits a new key")
      ->check(Between(0, 1))
      ->excludes(count);
  command
      .add_option("--expire-after", table.expire_after, "Drop keys unseen for this many shrinks")
      ->check(Between(1, 1e18));
  command.add_option("--accessor", table.accessor,
                     "click_through[,SETTING=VALUE...] counts shows and clicks");
  command.add_option("--embed-optimizer", table.embed_optimizer,
                     "For the accessor's first weight (default: as --optimizer)");
}

}  // namespace sparsekv
