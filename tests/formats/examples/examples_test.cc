#include "formats/examples/examples.h"

#include <set>

#include "formats/text/line_reader.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

using Parsed = std::vector<std::pair<bool, std::multiset<Key>>>;

StatusOr<Parsed> Parse(std::string_view text, DataOptions options = {}) {
  const TempDir dir;
  WriteFile(options.files.emplace_back(dir / "data.csv"), text);
  Parsed parsed;
  RETURN_IF_ERROR(ForEachExample(options, [&](Example& example, uint64_t) {
    parsed.emplace_back(example.positive,
                        std::multiset(example.features.begin(), example.features.end()));
    return OkStatus();
  }));
  return parsed;
}

std::string Utf16(std::string_view ascii) {
  std::string text = "\xff\xfe";
  for (const char c : ascii) text += {c, '\0'};
  return text;
}

TEST(Csv, ReadsAFileHoweverItWasSaved) {
  const std::string plain = "label,user,item\n1,a,a\n0,b,\n";
  const Parsed expected = Must(Parse(plain));
  ASSERT_THAT(expected, testing::ElementsAre(testing::Pair(true, testing::SizeIs(2)),
                                             testing::Pair(false, testing::SizeIs(1))));
  EXPECT_NE(*expected[0].second.begin(), *expected[0].second.rbegin());
  for (const std::string& text : std::vector<std::string>{
           "\xef\xbb\xbf" + plain, Utf16(plain), "label,user,item\r\n1,a,a\r\n0,b,",
           "label,user,item\r1,a,a\r0,b,\r",
           "Clicks, May\n\nLABEL,User,ITEM\n\n1,a,a\n,,\n0,b,\n\n",
           "sep=;\nlabel;user;item\n1,0;a;a\n0,0;b;\n",
           "item\tlabel\tuser\na\tTRUE\ta\n\tfalse\tb\n",
           "\"label\", \"user\" ,item,\n\"1\",\"a\", a ,\n0,b,\"\",\n",
           ",label,user,item\n0,1,a,a\n1,0,b,\n"}) {
    EXPECT_EQ(Must(Parse(text)), expected) << text;
  }
}

TEST(Csv, QuotesProtectDelimitersQuotesAndLines) {
  EXPECT_EQ(Must(Parse("label,x\n1,\"a,\"\"b\"\n")), Must(Parse("label;x\n1;a,\"b\n")));
  EXPECT_THAT(Must(Parse("label,x\n1,\"a\nb\"\n0,c\n")), testing::SizeIs(2));
}

TEST(Csv, LinesMaySpanReads) {
  std::string text = "label,x\r\n";
  for (int i = 0; i < 30'000; ++i) text += fmt::format("{},{}\r\n", i % 2, i);
  EXPECT_EQ(Must(Parse(text)).size(), 30'000);
  EXPECT_EQ(Must(Parse(Utf16(text))), Must(Parse(text)));
  EXPECT_ERROR(Parse(text + "x"), kInvalidArgument, "line 30002");
}

TEST(Csv, ErrorsNameTheFileLineAndCause) {
  EXPECT_ERROR(Parse(""), kInvalidArgument, "data.csv is empty");
  EXPECT_ERROR(Parse("click;x\n1;a\n"), kInvalidArgument, "--label", "\"click\", \"x\"");
  EXPECT_ERROR(Parse("label,x\n1,a\n\n1\n"), kInvalidArgument, "data.csv, line 4",
               "1 fields, and 2");
  EXPECT_ERROR(Parse("label,x\n1,a,b\n"), kInvalidArgument, "line 2", "3 fields");
  EXPECT_ERROR(Parse("label,x\n4.5,a\n"), kInvalidArgument, "line 2", "--positive-from");
  EXPECT_ERROR(Parse("label,x\nnan,a\n"), kInvalidArgument, "line 2", "not a number");
  EXPECT_ERROR(Parse("label,x\n\"1,000\",a\n"), kInvalidArgument, "line 2", "thousands");
  EXPECT_ERROR(Parse("label,x\n1,1.23457E+17\n"), kInvalidArgument, "line 2", "spreadsheet");
  EXPECT_ERROR(Parse("label,x\n1,\"a\n0,b\n"), kInvalidArgument, "line 2", "never closed");
  EXPECT_ERROR(Parse("label,x,X\n"), kInvalidArgument, "two columns");
  EXPECT_ERROR(Parse("label,x\n1,a\n", {.ignored = {"y"}}), kInvalidArgument, "no column \"y\"");
  EXPECT_ERROR(Parse("label,x\n1,a\n", {.ignored = {"X"}}), kInvalidArgument, "no column is left");
  EXPECT_ERROR(Parse("label,x\n1," + std::string(2 * LineReader::kMaxLineBytes, 'a')),
               kInvalidArgument, "line 2", "longer than");
  EXPECT_ERROR(Parse("\x1f\x8b\x08\x08"), kInternal, "gzip data is damaged");
  EXPECT_ERROR(Parse(Utf16("label,x").substr(2)), kInvalidArgument, "byte-order mark");
  EXPECT_ERROR(Parse(Utf16("label,x") + "x"), kInvalidArgument, "broken UTF-16");
}

std::string CriteoLine(std::string_view start, char delimiter, std::string_view first_integer) {
  std::string line = fmt::format("{}{}{}", start, delimiter, first_integer);
  for (int i = 2; i <= 13; ++i) line += fmt::format("{}{}", delimiter, i % 2 == 0 ? "-1" : "");
  for (int i = 1; i <= 26; ++i) line += fmt::format("{}{}", delimiter, i == 26 ? "" : "68fd1e64");
  return line + "\n";
}

TEST(Criteo, ReadsTheOriginalAndItsCopies) {
  const Parsed expected = Must(Parse(CriteoLine("1", '\t', "100") + CriteoLine("0", '\t', "")));
  ASSERT_THAT(expected, testing::ElementsAre(testing::Pair(true, testing::SizeIs(32)),
                                             testing::Pair(false, testing::SizeIs(31))));
  std::string header = "Label";
  for (int i = 1; i < 40; ++i)
    header += i <= 13 ? fmt::format(",I{}", i) : fmt::format(",C{}", i - 13);
  for (const DataFormat format : {DataFormat::kDetect, DataFormat::kCriteo}) {
    EXPECT_EQ(Must(Parse(header + "\n" + CriteoLine("1", ',', "100.0") + CriteoLine("0", ',', ""),
                         {.format = format})),
              expected);
    EXPECT_EQ(Must(Parse("Id," + header + "\n" + CriteoLine("7,1", ',', "100") +
                             CriteoLine("8,0", ',', ""),
                         {.format = format})),
              expected);
  }
  EXPECT_ERROR(Parse("1\t2\t3\n", {.format = DataFormat::kCriteo}), kInvalidArgument, "40 fields",
               "has 3");
  EXPECT_ERROR(Parse(CriteoLine("1", '\t', "x")), kInvalidArgument, "line 1",
               "\"i1\" is not a number");
}

TEST(Criteo, SkipsATitleAndNeverADamagedFirstLine) {
  const std::string line = CriteoLine("1", '\t', "100");
  const Parsed expected = Must(Parse(line));
  EXPECT_EQ(Must(Parse("Day one\n" + line)), expected);
  EXPECT_EQ(Must(Parse(line.substr(0, line.size() - 1) + "\t\n")), expected);
  EXPECT_ERROR(Parse(CriteoLine("n/a", '\t', "100") + line), kInvalidArgument, "line 1", "n/a");
}

TEST(Criteo, BucketsIntegersByTheSquareOfTheirLogarithm) {
  const auto features = [](std::string_view integer) {
    return Must(Parse(CriteoLine("1", '\t', integer)));
  };
  EXPECT_EQ(features("98"), features("108"));
  EXPECT_NE(features("97"), features("98"));
  EXPECT_NE(features("1"), features("3"));
}

}  // namespace
}  // namespace sparsekv
