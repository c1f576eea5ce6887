// Single fields of users' text files.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

using Fields = std::span<const std::string_view>;

// Without spaces, tabs and no-break spaces at either end.
std::string_view Trim(std::string_view text);
// At runs of spaces and tabs.
void SplitWords(std::string_view line, std::vector<std::string_view>& words);

// These take a decimal point or comma. ParseNumber takes only finite numbers.
std::optional<double> ParseNumber(std::string_view text);
std::optional<float> ParseFloat(std::string_view text);
// Digits alone.
std::optional<uint64_t> ParseCount(std::string_view text);

// A signed or unsigned 64-bit integer.
std::optional<Key> ParseId(std::string_view text);
// Such as 1.23457E+17, which many different ids become.
bool RoundedBySpreadsheet(std::string_view text);

enum class KeyKind : uint8_t { kId, kText };
StatusOr<Key> ParseKey(std::string_view text, KeyKind kind);

// The shortest text that reads back as the same bits.
void AppendFloat(float value, std::string& out);

std::string LowerCase(std::string_view text);

// Users' text for an error message: short, and harmless to a terminal.
std::string Excerpt(std::string_view text);

}  // namespace sparsekv
