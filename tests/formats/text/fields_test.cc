#include "formats/text/fields.h"

#include <absl/strings/str_split.h>

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Fields, WordsOfAnyLengthSplitAsAbseilSplitsThem) {
  std::mt19937_64 random(1);
  std::vector<std::string_view> words;
  for (int round = 0; round < 500; ++round) {
    const uint64_t letters_per_blank = 1 + random() % (round % 2 == 0 ? 3 : 400);
    std::string line(random() % 1200, 'x');
    for (char& c : line) c = random() % (letters_per_blank + 1) == 0 ? " \t"[random() % 2] : c;
    SplitWords(line, words);
    const std::vector<std::string> expected =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    ASSERT_EQ(std::vector<std::string>(words.begin(), words.end()), expected);
  }
}

TEST(Fields, ACountIsDigitsThatFit64Bits) {
  EXPECT_EQ(ParseCount("007"), 7);
  EXPECT_EQ(ParseCount("9999999999999999999"), 9999999999999999999U);
  EXPECT_EQ(ParseCount("18446744073709551615"), UINT64_MAX);
  for (const char* text : {"", "18446744073709551616", "1/", "1:", "+1", "-1", " 1"})
    EXPECT_EQ(ParseCount(text), std::nullopt) << text;
}

}  // namespace
}  // namespace sparsekv
