#include "formats/examples/multislot.h"

#include <algorithm>
#include <map>
#include <set>

#include "formats/examples/features.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxSlots = 65536;

Status CutSlots(Fields words, std::vector<Fields>& slots) {
  slots.clear();
  while (!words.empty()) {
    const std::optional<uint64_t> count = ParseCount(words[0]);
    if (!count)
      return InvalidArgument("slot {} starts with {}, which is not a count", slots.size(),
                             Excerpt(words[0]));
    if (*count >= words.size())
      return InvalidArgument("slot {} promises {} values, and the line has {} left", slots.size(),
                             *count, words.size() - 1);
    slots.push_back(words.subspan(1, *count));
    words = words.subspan(1 + *count);
  }
  return OkStatus();
}

// For each line that parses as two or more slots, returns one string for each slot: its value if it
// has exactly one, and "" otherwise.
std::vector<std::vector<std::string_view>> LoneValues(std::span<const std::string> lines) {
  std::vector<std::vector<std::string_view>> values;
  std::vector<std::string_view> words;
  for (const std::string& line : lines) {
    SplitWords(line, words);
    std::vector<Fields> slots;
    if (!CutSlots(words, slots).ok() || slots.size() < 2) continue;
    values.emplace_back();
    for (const Fields slot : slots) values.back().push_back(slot.size() == 1 ? slot[0] : "");
  }
  return values;
}

struct SlotName {
  std::string name;
  bool floats = false;
};

// Reads the slots' names and types from the text form of Paddle's DataFeedDesc.
StatusOr<std::vector<SlotName>> ReadNames(const std::string& path) {
  ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(path));
  std::vector<SlotName> names;
  std::vector<std::string_view> words;
  std::string before;
  for (std::string_view line; names.size() <= kMaxSlots;) {
    ASSIGN_OR_RETURN(const bool more, lines.Next(line));
    if (!more) break;
    std::string plain(line.substr(0, line.find('#')));
    std::ranges::replace_if(
        plain, [](char c) { return std::string_view("{}:\"',").find(c) != std::string_view::npos; },
        ' ');
    SplitWords(plain, words);
    for (const std::string_view word : words) {
      if (word == "slots" && before != "name") names.emplace_back();
      if (!names.empty() && before == "name") names.back().name = LowerCase(word);
      if (!names.empty() && before == "type") names.back().floats = word.starts_with('f');
      before = before == "name" ? "" : word;
    }
  }
  if (names.size() >= 2 && names.size() <= kMaxSlots) return names;
  return InvalidArgument("{} must describe 2 to {} slots, as Paddle's data feed file does", path,
                         kMaxSlots);
}

// The label is the only slot that has a single 0 or 1 on every line. A slot that is always 1
// probably counts shows, so it is chosen only if there is no other candidate.
std::optional<size_t> GuessLabel(const std::vector<std::vector<std::string_view>>& lines,
                                 size_t count) {
  std::vector<size_t> labels;
  std::vector<size_t> ones;
  for (size_t slot = 0; slot < count; ++slot) {
    std::set<double> seen;
    for (const auto& line : lines) {
      if (line.size() == count) seen.insert(ParseNumber(line[slot]).value_or(-1));
    }
    if (seen.count(0) + seen.count(1) == seen.size())
      (seen.contains(0) ? labels : ones).push_back(slot);
  }
  if (labels.empty()) labels = ones;
  return labels.size() == 1 ? std::optional(labels[0]) : std::nullopt;
}

}  // namespace

bool LooksLikeMultiSlot(std::span<const std::string> first_lines) {
  const auto delimited = [](const std::string& line) {
    return Trim(line).find_first_of("\t,;|") != std::string::npos;
  };
  const size_t filled = std::ranges::count_if(
      first_lines, [](const std::string& line) { return !Trim(line).empty(); });
  return 2 * LoneValues(first_lines).size() >= std::max<size_t>(filled, 1) &&
         std::ranges::none_of(first_lines, delimited);
}

StatusOr<Slots> Slots::Find(const DataOptions& options, std::span<const std::string> first_lines,
                            const std::string& path) {
  const auto lines = LoneValues(first_lines);
  std::vector<SlotName> names;
  if (!options.slots.empty()) {
    ASSIGN_OR_RETURN(names, ReadNames(options.slots));
  } else {
    std::map<size_t, size_t> lines_by_slots;
    std::pair<size_t, size_t> commonest{0, 0};
    for (const auto& line : lines)
      commonest = std::max(commonest, {++lines_by_slots[line.size()], line.size()});
    if (lines.empty())
      return InvalidArgument("{}: none of its first lines has two or more whole slots", path);
    for (size_t i = 0; i < commonest.second; ++i) names.push_back({std::to_string(i)});
  }
  const auto find = [&](const std::string& name) -> std::optional<size_t> {
    const auto slot = std::ranges::find(names, LowerCase(name), &SlotName::name);
    const size_t index =
        slot != names.end() ? slot - names.begin() : ParseCount(name).value_or(SIZE_MAX);
    return index < names.size() ? std::optional(index) : std::nullopt;
  };
  std::optional<size_t> label = find(options.label);
  if (!label && options.label == DataOptions().label)
    label = find("click") ? find("click") : GuessLabel(lines, names.size());
  if (!label)
    return InvalidArgument(
        "{}: say with --label which of its {} slots is the label, by its number from 0 or its name "
        "in --slots",
        path, names.size());

  Slots slots;
  slots.label_ = *label;
  for (const auto& [name, slot] :
       {std::pair(&options.id_column, &slots.id_), {&options.watched_column, &slots.watched_}}) {
    if (name->empty()) continue;
    *slot = find(*name);
    if (!*slot) return InvalidArgument("{} has no slot {}", path, Excerpt(*name));
  }
  slots.positive_from_ = options.positive_from;
  for (const SlotName& slot : names) slots.ignored_.push_back(slot.floats || slot.name == "show");
  slots.numeric_.resize(names.size());
  for (const auto* given : {&options.numeric, &options.ignored}) {
    for (const std::string& name : *given) {
      const std::optional<size_t> slot = find(name);
      if (!slot || slot == label)
        return InvalidArgument("{}: {} is not a slot of features", path, Excerpt(name));
      slots.ignored_[*slot] = given == &options.ignored;
      slots.numeric_[*slot] = given == &options.numeric;
    }
  }
  slots.ignored_[*label] = true;
  slots.description_ =
      fmt::format("MultiSlot; label: {}; features: {} of the {} slots", Excerpt(names[*label].name),
                  std::count(slots.ignored_.begin(), slots.ignored_.end(), false), names.size());
  return slots;
}

StatusOr<bool> Slots::Next(LineReader& lines, Example& example) {
  for (words_.clear(); words_.empty();) {
    std::string_view line;
    ASSIGN_OR_RETURN(const bool more, lines.Next(line));
    if (!more) return false;
    SplitWords(Trim(line), words_);
  }
  if (const Status cut = CutSlots(words_, slots_); !cut.ok())
    return lines.ErrorHere(MessageOf(cut));
  if (slots_.size() != ignored_.size())
    return lines.ErrorHere(
        fmt::format("it has {} slots, and {} are expected", slots_.size(), ignored_.size()));
  const Fields label = slots_[label_];
  const std::optional<double> number = label.size() == 1 ? ParseNumber(label[0]) : std::nullopt;
  if (!number || (!positive_from_ && *number != 0 && *number != 1))
    return lines.ErrorHere(fmt::format(
        "slot {} is the label, and must hold one 0 or 1; see --label and --positive-from", label_));
  example.positive = *number >= positive_from_.value_or(1);
  for (size_t slot = 0; slot < ignored_.size(); ++slot) {
    if (slot == id_) example.id = slots_[slot].empty() ? "" : slots_[slot][0];
    if (ignored_[slot]) continue;
    const size_t before = example.features.size();
    if (const Status taken = TakeSlot(slot, example); !taken.ok())
      return lines.ErrorHere(MessageOf(taken));
    if (slot == watched_) example.watched = {before, example.features.size()};
  }
  return true;
}

Status Slots::TakeSlot(size_t slot, Example& example) const {
  for (uint64_t position = 0; const std::string_view word : slots_[slot]) {
    if (numeric_[slot]) {
      const std::optional<double> number = ParseNumber(word);
      if (!number) return InvalidArgument("{} in slot {} is not a number", Excerpt(word), slot);
      AddNumber(*number, SeedOf(std::to_string(slot)) + position++, example);
    } else if (const std::optional<Key> id = ParseId(word)) {
      example.features.push_back(*id);
    } else {
      return InvalidArgument(
          "{} in slot {} is not an id; for a slot of floats, use --numeric or --ignore",
          Excerpt(word), slot);
    }
  }
  return OkStatus();
}

}  // namespace sparsekv
