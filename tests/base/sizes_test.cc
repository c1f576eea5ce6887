// Parsing and formatting of sizes and counts.
#include "base/sizes.h"

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(Sizes, ParsesWhatPeopleWrite) {
  EXPECT_EQ(Must(ParseSize("12345")), 12345);
  EXPECT_EQ(Must(ParseSize("256MiB")), 256 * kMiB);
  EXPECT_EQ(Must(ParseSize("1.5 gib")), 1536 * kMiB);
  EXPECT_EQ(Must(ParseSize("8G")), 8 * kGiB);
  EXPECT_EQ(Must(ParseSize("2GB")), 2'000'000'000);
  for (const char* bad : {"", "GiB", "-1GiB", "0", "8 gigs", "1iB", "nan", "inf", "99999PiB"}) {
    EXPECT_ERROR(ParseSize(bad), kInvalidArgument, "not a size") << bad;
  }
}

TEST(Sizes, Formats) {
  EXPECT_EQ(FormatSize(1023), "1023 B");
  EXPECT_EQ(FormatSize(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(FormatCount(999), "999");
  EXPECT_EQ(FormatCount(1234567), "1,234,567");
}

}  // namespace
}  // namespace sparsekv
