// Parses and formats single fields of users' text files.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "sparsekv/spec.h"

namespace sparsekv {

using Fields = std::span<const std::string_view>;

// Removes spaces, tabs and no-break spaces from both ends.
std::string_view Trim(std::string_view text);
// Splits `line` at runs of spaces and tabs. Replaces the contents of `words`.
void SplitWords(std::string_view line, std::vector<std::string_view>& words);

// Both accept a decimal point or a decimal comma. ParseNumber rejects infinities and NaN.
std::optional<double> ParseNumber(std::string_view text);
std::optional<float> ParseFloat(std::string_view text);
// Accepts only digits, with no sign or spaces.
std::optional<uint64_t> ParseCount(std::string_view text);

// Accepts a signed or unsigned 64-bit integer. A short one may end in ".0".
std::optional<Key> ParseId(std::string_view text);
// Whether the text looks like 1.23457E+17. Spreadsheets round long ids to that form, so different
// ids become the same.
bool RoundedBySpreadsheet(std::string_view text);

enum class KeyKind : uint8_t { kId, kText };
StatusOr<Key> ParseKey(std::string_view text, KeyKind kind);

// Appends the shortest text that reads back as the same bits, with ".0" after a whole number.
void AppendFloat(float value, std::string& out);

std::string LowerCase(std::string_view text);

// Quotes a user's text for an error message. Shortens it, and replaces control characters.
std::string Excerpt(std::string_view text);

}  // namespace sparsekv
