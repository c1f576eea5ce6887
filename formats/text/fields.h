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

// Turns "12.0" into "12", since a data frame writes ids that way once their column has had a gap.
// Returns any other text as it is.
std::string_view WithoutZeroFraction(std::string_view text);
// Accepts a signed or unsigned 64-bit integer. A short one may end in ".0".
std::optional<Key> ParseId(std::string_view text);
// Respells an id that has full-width digits, or an exponent and so many digits that none was lost.
std::optional<std::string> InPlainDigits(std::string_view text);
// Whether the text looks like 1.23457E+17. Spreadsheets round long ids to that form, so different
// ids become the same.
bool RoundedBySpreadsheet(std::string_view text);

enum class KeyKind : uint8_t { kId, kText };
StatusOr<Key> ParseKey(std::string_view text, KeyKind kind);

// Whether data frames give this name to their row numbers.
bool IsIndexName(std::string_view name);

// Splits a field such as "[0.1, 0.2]", "{0.1,0.2}" or "0.1 0.2". Replaces the contents of `values`.
void SplitVector(std::string_view field, std::vector<std::string_view>& values);
// The bracket that closes the text's first character, or 0 if that is no opening bracket.
char ClosingBracket(std::string_view text);
// Whether the field is a list of numbers in brackets. With `bare`, two or more need no brackets.
bool IsVector(std::string_view field, bool bare);

// Whether a spreadsheet would run the text, were it not for any apostrophes before it. A table
// that we write has one more apostrophe before such a key, which the reader removes.
bool IsFormula(std::string_view text);
// Appends the text in CSV's quotes.
void AppendQuoted(std::string_view text, std::string& out);

// Appends the shortest text that reads back as the same bits, with ".0" after a whole number.
void AppendFloat(float value, std::string& out);

std::string LowerCase(std::string_view text);

// Quotes a user's text for an error message. Shortens it, and replaces control characters.
std::string Excerpt(std::string_view text);
// Joins the first few items with commas, and counts the rest.
std::string ListSome(std::span<const std::string> items);
// As ListSome, with an Excerpt of each text.
std::string ListExcerpts(std::vector<std::string> texts);

}  // namespace sparsekv
