#include "formats/repeat_finder.h"

#include "tests/support/testing.h"

namespace sparsekv {
namespace {

TEST(RepeatFinder, FindsTheEarliestAmongMoreKeysThanItHolds) {
  const TempDir dir;
  const auto find = [&](const Keys& keys) {
    RepeatFinder finder(dir.path(), /*keys_in_memory=*/20);
    Must(finder.Add(keys, KeyRange(0, keys.size())));
    const auto repeat = Must(finder.Find());
    return repeat ? std::pair(repeat->first_place, repeat->second_place) : std::pair(0UL, 0UL);
  };
  Keys keys = KeyRange(7, 3000, 13);
  EXPECT_EQ(find(keys), std::pair(0UL, 0UL));
  for (size_t place = 2000; place < 2100; ++place) keys[place] = keys[2100 - place];
  EXPECT_EQ(find(keys), std::pair(100UL, 2000UL));
  EXPECT_EQ(find(Keys(3000, 5)), std::pair(0UL, 1UL));
}

TEST(RepeatFinder, MarksEveryRepeatAmongMoreKeysThanItHolds) {
  const TempDir dir;
  Keys keys = KeyRange(7, 3000, 13);
  std::vector<bool> expected(2992);
  for (size_t place = 11; place < 3000; place += 10) {
    keys[place] = keys[place / 20 * 10];
    expected[place] = true;
  }
  RepeatFinder finder(dir.path(), /*keys_in_memory=*/20);
  Must(finder.Add(keys, KeyRange(0, keys.size())));
  EXPECT_EQ(Must(finder.MarkAll()), expected);
}

}  // namespace
}  // namespace sparsekv
