#include "formats/examples/pairs.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/hash.h"
#include "formats/examples/features.h"

namespace sparsekv {
namespace {

// Whole values above this are more often ids than counts.
constexpr uint64_t kLargeCount = 100;

// libsvm's comments run from a word that starts with "#" to the end of the line.
void SplitLine(std::string_view line, std::vector<std::string_view>& words) {
  SplitWords(Trim(line), words);
  words.erase(std::ranges::find_if(words, [](auto word) { return word.starts_with('#'); }),
              words.end());
}

// Splits at the first colon. Without one, the second part is empty.
std::pair<std::string_view, std::string_view> SplitPair(std::string_view word) {
  const size_t colon = std::min(word.find(':'), word.size());
  return {word.substr(0, colon), word.substr(std::min(colon + 1, word.size()))};
}

// Counts over the first lines that are made of pairs.
struct Survey {
  size_t lines = 0;  // All lines that have words.
  size_t lines_of_pairs = 0;
  size_t bare_labels = 0;
  size_t pairs = 0;
  size_t triples = 0;
  size_t named = 0;  // Pairs whose first part is not a number.
  size_t large_ids = 0;
  bool fractions = false;
  bool repeated_names = false;

  void Add(Fields words) {
    if (words.empty()) return;
    ++lines;
    const auto is_pair = [](auto word) { return !SplitPair(word).second.empty(); };
    const bool bare_label = LabelValue(words[0]).has_value();
    if (words.size() == 1 && bare_label) --lines;  // An example with no features proves nothing.
    if (words.size() < 2 || !std::ranges::all_of(words.subspan(1), is_pair)) return;
    if (!bare_label && words[0].find_first_of(",;|") != std::string_view::npos) return;
    ++lines_of_pairs;
    bare_labels += bare_label ? 1 : 0;
    std::set<std::string_view> names;
    for (const std::string_view word : words.subspan(1)) {
      const auto [name, rest] = SplitPair(word);
      if (name == "qid") continue;
      ++pairs;
      triples += is_pair(rest) ? 1 : 0;
      named += ParseCount(name) ? 0 : 1;
      large_ids += ParseCount(rest).value_or(0) > kLargeCount ? 1 : 0;
      fractions = fractions || !ParseCount(rest);
      repeated_names = repeated_names || !names.insert(name).second;
    }
  }
};

// Values up to 1 stay as they are. Larger ones grow as their logarithm, since one large value,
// squared by the model's interactions, would swamp every other feature.
float Compress(double value) {
  return static_cast<float>(
      std::abs(value) <= 1 ? value : std::copysign(1 + std::log(std::abs(value)), value));
}

}  // namespace

StatusOr<DataFormat> DetectPairs(std::span<const std::string> first_lines, const std::string& path,
                                 const DataOptions& options) {
  Survey survey;
  std::vector<std::string_view> words;
  for (const std::string& line : first_lines) {
    SplitLine(line, words);
    // The header of a TSV file whose other columns hold times or URLs.
    if (survey.lines == 0 && line.find('\t') != std::string::npos &&
        line.find(':') == std::string::npos && words.size() > 1)
      return DataFormat::kDetect;
    survey.Add(words);
  }
  if (2 * survey.lines_of_pairs <= survey.lines) return DataFormat::kDetect;
  if (2 * survey.bare_labels < survey.lines_of_pairs) return DataFormat::kSlots;
  if (options.label != DataOptions().label && first_lines[0].find('\t') != std::string::npos)
    return DataFormat::kDetect;
  if (2 * survey.triples > survey.pairs) return DataFormat::kLibFfm;
  if (survey.named != 0) return DataFormat::kSlots;
  if (survey.fractions || (!survey.repeated_names && 2 * survey.large_ids <= survey.pairs))
    return DataFormat::kLibSvm;
  return InvalidArgument(
      "{}: its words may be SLOT:ID or INDEX:VALUE; for ids use --format slots, and for values "
      "--format libsvm",
      path);
}

StatusOr<PairExamples> PairExamples::Find(DataFormat format, const DataOptions& options,
                                          std::span<const std::string> first_lines,
                                          const std::string& path) {
  PairExamples pairs(format, options);
  if (format == DataFormat::kSlots) {
    RETURN_IF_ERROR(WithContext(pairs.FindSlots(first_lines), path));
  } else if (options.label != DataOptions().label || !options.numeric.empty()) {
    return InvalidArgument(
        "{} has its label first, and a value for each feature, so {} does not apply", path,
        options.numeric.empty() ? "--label" : "--numeric");
  } else if (std::ranges::any_of(first_lines,
                                 [](auto& line) { return line.find("qid:") != line.npos; })) {
    pairs.slots_["qid"].role = Role::kIgnored;
  }
  std::vector<std::string> given = options.ignored;
  given.insert(given.end(), options.numeric.begin(), options.numeric.end());
  for (const std::string* name : {&options.id_column, &options.watched_column}) {
    if (!name->empty()) given.push_back(*name);
  }
  for (const std::string& name : given) {
    // A numbered slot may be rare, and so absent from the first lines.
    const bool occurs =
        ParseCount(name) || std::ranges::any_of(first_lines, [&](const std::string& line) {
          return line.find(name + ":") != std::string::npos;
        });
    if (!occurs || name == pairs.label_)
      return InvalidArgument("{}: its first lines have no feature {}", path, Excerpt(name));
  }
  for (const std::string& name : options.numeric) pairs.slots_[name].role = Role::kNumber;
  for (const std::string& name : options.ignored) pairs.slots_[name].role = Role::kIgnored;
  if (!options.id_column.empty()) pairs.slots_[options.id_column].gives_id = true;
  if (!options.watched_column.empty()) pairs.slots_[options.watched_column].watched = true;
  return pairs;
}

Status PairExamples::FindSlots(std::span<const std::string> first_lines) {
  std::set<std::string_view> names;
  bool bare_label = false;
  for (const std::string& line : first_lines) {
    SplitLine(line, words_);
    bare_label = bare_label || (!words_.empty() && LabelValue(words_[0]));
    for (const std::string_view word : words_) {
      const auto [name, text] = SplitPair(word);
      if (!text.empty()) names.insert(name);
      if (ParseNumber(text) && text.find('.') != std::string_view::npos && !ParseId(text))
        slots_[std::string(name)].role = Role::kNumber;
    }
  }
  if (names.contains("show")) slots_["show"].role = Role::kIgnored;
  const bool chosen = options_->label != DataOptions().label;
  label_ = chosen || names.contains("label") ? options_->label
           : names.contains("click")         ? "click"
                                             : "";
  if (label_.empty() && bare_label) return OkStatus();
  slots_[label_].role = Role::kLabel;
  if (names.contains(label_)) return OkStatus();
  return InvalidArgument("it has no slot {}; say with --label which is the label, of {}",
                         Excerpt(options_->label), ListExcerpts({names.begin(), names.end()}));
}

std::string PairExamples::description() const {
  std::string text = format_ == DataFormat::kLibSvm   ? "libsvm (INDEX:VALUE)"
                     : format_ == DataFormat::kLibFfm ? "libffm (FIELD:INDEX:VALUE)"
                                                      : "slots (SLOT:ID)";
  text += "; label: " + (label_.empty() ? "the first word" : Excerpt(label_));
  for (const auto& [role, title] :
       {std::pair(Role::kNumber, "numbers"), {Role::kIgnored, "ignored"}}) {
    std::vector<std::string> names;
    for (const auto& [name, slot] : slots_) {
      if (slot.role == role) names.push_back(Excerpt(name));
    }
    if (!names.empty()) text += fmt::format("; {}: {}", title, ListSome(names));
  }
  text += "; every other pair is a feature";
  return format_ == DataFormat::kSlots ? text : text + "; a value v above 1 counts as 1 + ln v";
}

StatusOr<bool> PairExamples::Next(LineReader& lines, Example& example) {
  for (words_.clear(); words_.empty();) {
    std::string_view line;
    ASSIGN_OR_RETURN(const bool more, lines.Next(line));
    if (!more) return false;
    SplitLine(line, words_);
  }
  if (const Status taken = TakeLine(example); !taken.ok()) return lines.ErrorHere(MessageOf(taken));
  return true;
}

Status PairExamples::TakeLine(Example& example) {
  labels_ = 0;
  example.id.clear();
  example.watched = {0, 0};
  for (auto& [name, slot] : slots_) slot.numbers = 0;
  if (label_.empty()) RETURN_IF_ERROR(TakeLabel(words_[0], example));
  // Beside a label's slot, a first word with no colon is the line's own id, as in Paddle's logs.
  const bool skip_first = label_.empty() || words_[0].find(':') == std::string_view::npos;
  for (const std::string_view word : Fields(words_).subspan(skip_first ? 1 : 0)) {
    const auto [name, text] = SplitPair(word);
    if (name.empty() || text.empty())
      return InvalidArgument("{} is not two parts around a colon", Excerpt(word));
    Slot plain;
    const auto found = slots_.find(name);
    Slot& slot = found != slots_.end() ? found->second : plain;
    const size_t before = example.features.size();
    RETURN_IF_ERROR(TakeSlot(name, text, slot, example));
    if (slot.gives_id && example.id.empty()) example.id = text;
    if (!slot.watched) continue;
    // Keep the watched features together, since a slot's words need not be neighbours.
    if (example.watched.first == example.watched.second) example.watched = {before, before};
    example.values.resize(example.features.size(), 1);
    for (size_t i = before; i < example.features.size(); ++i, ++example.watched.second) {
      std::swap(example.features[i], example.features[example.watched.second]);
      std::swap(example.values[i], example.values[example.watched.second]);
    }
  }
  if (labels_ == 1) return OkStatus();
  return InvalidArgument("the label {} occurs {} times, and must occur once", Excerpt(label_),
                         labels_);
}

Status PairExamples::TakeLabel(std::string_view text, Example& example) {
  ++labels_;
  ASSIGN_OR_RETURN(example.positive,
                   ParseLabel(text, options_->positive_from, /*may_be_signed=*/true));
  return OkStatus();
}

Status PairExamples::TakeSlot(std::string_view name, std::string_view text, Slot& slot,
                              Example& example) {
  if (slot.role == Role::kIgnored) return OkStatus();
  if (slot.role == Role::kLabel) return TakeLabel(text, example);
  if (format_ != DataFormat::kSlots) return TakeValue(name, text, example);
  if (const std::optional<Key> id = ParseId(text); id && slot.role == Role::kId) {
    example.features.push_back(*id);
    return OkStatus();
  }
  const std::optional<double> number = ParseNumber(text);
  if (slot.role == Role::kNumber) {
    if (!number)
      return InvalidArgument("{} in slot {} is not a number", Excerpt(text), Excerpt(name));
    // A dense slot lists different quantities, so each position has its own features.
    AddNumber(*number, SeedOf(name) + slot.numbers++, example);
    return OkStatus();
  }
  if (number && text.find('.') != std::string_view::npos) {
    return InvalidArgument(
        "{0} in slot {1} is not an id; if the slot has numbers, use --numeric {1}", Excerpt(text),
        Excerpt(name));
  }
  example.features.push_back(HashBytes(AsBytes(text), SeedOf(name)));
  return OkStatus();
}

Status PairExamples::TakeValue(std::string_view name, std::string_view text,
                               Example& example) const {
  const bool has_field = format_ == DataFormat::kLibFfm;
  const auto [index, value_text] = has_field ? SplitPair(text) : std::pair(name, text);
  const std::optional<Key> id = ParseId(index);
  const std::optional<double> value = ParseNumber(value_text);
  if (!id || !value) {
    return InvalidArgument("{} is not {}INDEX:VALUE", Excerpt(fmt::format("{}:{}", name, text)),
                           has_field ? "FIELD:" : "");
  }
  // Some files count each field's indexes from 0, so the field is part of the key.
  if (*value != 0)
    AddValue(has_field ? HashBytes(BytesOf(*id), SeedOf(name)) : *id, Compress(*value), example);
  return OkStatus();
}

}  // namespace sparsekv
