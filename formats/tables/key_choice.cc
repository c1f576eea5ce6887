#include "formats/tables/key_choice.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

namespace sparsekv {
namespace {

using Indexes = std::vector<size_t>;

// Fewer rows than this may count up by chance.
constexpr size_t kTellingRows = 10;

template <typename Test>
Indexes Select(size_t count, const Test& test) {
  Indexes selected;
  for (size_t i = 0; i < count; ++i) {
    if (test(i)) selected.push_back(i);
  }
  return selected;
}

template <typename Label>
std::string List(const Indexes& indexes, const Label& label) {
  std::vector<std::string> labels(indexes.size());
  std::ranges::transform(indexes, labels.begin(), label);
  return labels.empty() ? "none" : ListSome(labels);
}

bool IsPlainKeyName(std::string_view name) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"key", "keys", "id", "token", "word", "feasign"});
  return std::ranges::count(kNames, LowerCase(name)) != 0;
}

// What most of a column's sample is.
enum class Holds : uint8_t {
  kIntegers,
  kWholeFloats,  // Such as 12.0. They may be ids or weights.
  kFractions,
  kTexts,
  kVectors,
};

Holds Examine(std::span<const std::string> values, bool last_of_several) {
  size_t vectors = 0;
  size_t texts = 0;
  size_t fractions = 0;
  size_t nonzero_wholes = 0;
  bool digits_only = true;
  for (const std::string& value : values) {
    const std::optional<double> number = ParseNumber(value);
    if (!number) {
      ++(IsVector(value, last_of_several) ? vectors : texts);
      continue;
    }
    digits_only = digits_only && value.find_first_of(".,eE") == std::string::npos;
    if (*number != 0) ++(*number == std::floor(*number) ? nonzero_wholes : fractions);
  }
  if (2 * vectors > values.size()) return Holds::kVectors;
  if (2 * texts >= std::max<size_t>(values.size(), 1)) return Holds::kTexts;
  if (fractions > nonzero_wholes) return Holds::kFractions;
  return digits_only ? Holds::kIntegers : Holds::kWholeFloats;
}

// Whether the column has words, such as titles, and never a number. Damaged weights must not pass
// for words, nor must vectors that we cannot read, such as "tensor([0.5, 1.5])".
bool IsProse(std::span<const std::string> values) {
  const auto has_word = [](const std::string& value) {
    // Any character beyond ASCII counts as a letter, up to the block of full-width digits.
    const auto is_letter = [](unsigned char c) {
      return std::isalpha(c) != 0 || (c >= 0xc0 && c < 0xef);
    };
    return std::ranges::count_if(value, is_letter) > 2;
  };
  const auto has_numbers = [](const std::string& value) {
    const size_t open = value.find('[');
    const size_t close = value.find(']', open);
    if (close == std::string::npos) return ParseFloat(value).has_value();
    const std::string_view inside = std::string_view(value).substr(open, close - open);
    return std::ranges::adjacent_find(inside, [](char digit, char point) {
             return digit >= '0' && digit <= '9' && point == '.';
           }) != inside.end();
  };
  return std::ranges::any_of(values, has_word) && std::ranges::none_of(values, has_numbers);
}

bool CountsRows(std::span<const std::string> values) {
  const uint64_t first = !values.empty() && values[0] == "1" ? 1 : 0;
  return Select(values.size(), [&](size_t i) { return ParseCount(values[i]) != first + i; })
      .empty();
}

size_t CountDistinct(std::span<const std::string> values) {
  return std::set<std::string_view>(values.begin(), values.end()).size();
}

class ColumnChooser {
 public:
  ColumnChooser(std::span<const ColumnSample> columns, bool named, const FileOptions& options)
      : columns_(columns), named_(named), options_(options) {
    for (size_t i = 0; i < columns.size(); ++i) {
      holds_.push_back(Examine(columns[i].values, i != 0 && i + 1 == columns.size()));
      // A data frame's index comes first in text, and last in Parquet.
      is_index_.push_back(named && IsIndexName(columns[i].name) &&
                          (i == 0 || is_index_[i - 1] || columns[i].name.starts_with("__")));
    }
    vectors_ = Where([&](size_t i) { return holds_[i] == Holds::kVectors; });
  }

  StatusOr<KeyChoice> Choose() const {
    KeyChoice choice;
    ASSIGN_OR_RETURN(choice.key, ChooseKey());
    if (choice.key && options_.key_column.empty()) RETURN_IF_ERROR(CheckGuess(*choice.key));
    ASSIGN_OR_RETURN(choice.weights, ChooseWeights(choice.key));
    choice.one_vector = choice.weights.size() == 1 && holds_[choice.weights[0]] == Holds::kVectors;
    const Indexes unused = Where([&](size_t i) {
      return i != choice.key && !std::ranges::binary_search(choice.weights, i);
    });
    if (!named_ && !unused.empty()) {
      return InvalidArgument("it has {} columns beside its vectors; add a header that names them",
                             columns_.size() - 1);
    }
    choice.description = choice.key ? "keys from column " + Label(*choice.key) : "no key column";
    if (choice.one_vector)
      choice.description += ", vectors from column " + Label(choice.weights[0]);
    if (!unused.empty())
      choice.description +=
          fmt::format(", leaving out column{} {}", unused.size() > 1 ? "s" : "", Labels(unused));
    if (named_ && OrderByNumber(choice.weights))
      choice.description += ", weights in the order " + Labels(choice.weights);
    return choice;
  }

 private:
  using Column = std::optional<size_t>;

  template <typename Test>
  Indexes Where(const Test& test) const {
    return Select(columns_.size(), test);
  }
  std::string Label(size_t i) const {
    return named_ && !columns_[i].name.empty() ? Excerpt(columns_[i].name) : std::to_string(i);
  }
  std::string Labels(const Indexes& indexes) const {
    return List(indexes, [&](size_t i) { return Label(i); });
  }

  // Whether the column's name is like "e0" or "0", as those of weights are.
  bool IsNumbered(size_t i) const {
    const std::string& name = columns_[i].name;
    return name.find_last_of("0123456789") + 1 == name.size();
  }
  // Sorts columns whose names differ only in a final number by that number, since sorting a frame's
  // columns by name puts e10 before e2. Returns whether the order changed.
  bool OrderByNumber(Indexes& weights) const {
    std::set<std::string_view> stems;
    std::map<std::optional<uint64_t>, size_t> by_number;
    for (const size_t i : weights) {
      const std::string_view name = Trim(columns_[i].name);
      const size_t digits = name.find_last_not_of("0123456789") + 1;
      stems.insert(name.substr(0, digits));
      by_number[ParseCount(name.substr(digits))] = i;
    }
    if (stems.size() != 1 || by_number.size() != weights.size() || !by_number.begin()->first)
      return false;
    std::ranges::transform(by_number, weights.begin(), [](auto& entry) { return entry.second; });
    return !std::ranges::is_sorted(weights);
  }
  bool HasRepeats(size_t i) const {
    return CountDistinct(columns_[i].values) < columns_[i].values.size();
  }

  // Finds a column by its name, or by its number from 0. A data frame names its weights 0, 1, 2...,
  // and those names must not hide the numbers of the columns before them.
  StatusOr<size_t> Find(const std::string& wanted) const {
    const Indexes same = Where([&](size_t i) {
      return named_ && LowerCase(Trim(columns_[i].name)) == LowerCase(wanted) &&
             !(ParseCount(wanted) && holds_[i] == Holds::kFractions);
    });
    const size_t index = same.empty() ? ParseCount(wanted).value_or(SIZE_MAX) : same[0];
    if (index < columns_.size()) return index;
    return InvalidArgument("there is no column {}; the columns are {}", Excerpt(wanted),
                           Labels(Where([](size_t) { return true; })));
  }

  StatusOr<Column> ChooseKey() const {
    if (options_.key_column == kNoKeyColumn) return Column();
    if (!options_.key_column.empty()) return Find(options_.key_column);
    Indexes keys;
    // Beside a vector, other ids cannot be taken for weights, so the plainest name is enough.
    if (!vectors_.empty())
      keys = Where([&](size_t i) { return named_ && IsPlainKeyName(columns_[i].name); });
    if (keys.empty()) keys = Where([&](size_t i) { return named_ && IsKeyName(columns_[i].name); });
    if (keys.empty()) {
      // "userid" is a key, and "centroid" is not.
      keys = Where([&](size_t i) {
        return named_ && LowerCase(columns_[i].name).ends_with("id") &&
               holds_[i] != Holds::kFractions && holds_[i] != Holds::kVectors;
      });
    }
    if (keys.empty()) return ChooseKeyByContent();
    if (keys.size() == 1) return keys[0];
    return InvalidArgument(
        "more than one column has the name of a key: {}; choose one, as in "
        "--key-column {}",
        Labels(keys), Label(keys[0]));
  }

  StatusOr<Column> ChooseKeyByContent() const {
    const Indexes indexes = Where([&](size_t i) { return is_index_[i]; });
    const Indexes others =
        Where([&](size_t i) { return !is_index_[i] && holds_[i] != Holds::kVectors; });
    const Holds first = others.empty() ? Holds::kFractions : holds_[others[0]];
    const bool among_fractions =
        !vectors_.empty() || std::ranges::count(holds_, Holds::kFractions) != 0;
    // Whether the first column differs from the weights. One that is named like "e0" is a weight.
    const bool stands_out =
        first == Holds::kTexts || (first != Holds::kFractions && among_fractions &&
                                   (named_ ? !IsNumbered(others[0]) : first == Holds::kIntegers));
    if (!options_.names.empty()) return stands_out ? Column(others[0]) : Column();
    if (!indexes.empty()) {
      if (!stands_out) return indexes.back();
      // Filtering or sorting a frame leaves an index of integers that no longer counts its rows.
      const bool only_texts = first == Holds::kTexts && options_.keys == KeyKind::kText &&
                              holds_[indexes.back()] != Holds::kTexts;
      if (only_texts || CountsRows(columns_[indexes[0]].values)) return others[0];
      return InvalidArgument(
          "the keys may be the data frame's index or the column {0}; choose --key-column {1} or "
          "--key-column {0}",
          Label(others[0]), Label(indexes.back()));
    }
    // Numbers such as 1.0 may be ids, but are hardly texts.
    if (first == Holds::kWholeFloats && options_.keys == KeyKind::kText && !named_) return Column();
    if (first != Holds::kFractions) return others[0];
    for (const size_t i : others) {
      if (holds_[i] != Holds::kTexts && holds_[i] != Holds::kIntegers) continue;
      return InvalidArgument(
          "the first column has weights, and column {0} may have keys; choose --key-column {0} or "
          "--key-column none",
          Label(i));
    }
    return Column();
  }

  // Fails if another column looks more like the keys than the one that the rules chose.
  Status CheckGuess(size_t key) const {
    const Indexes rivals = Where([&](size_t i) {
      return i != key && !is_index_[i] && !columns_[i].values.empty() && !HasRepeats(i) &&
             (holds_[i] == Holds::kIntegers || holds_[i] == Holds::kTexts);
    });
    if (rivals.empty()) return OkStatus();
    if (named_ && HasRepeats(key) && !IsPlainKeyName(columns_[key].name)) {
      return InvalidArgument(
          "column {0} has repeated values, so the keys may be in column {1}; choose --key-column "
          "{1} or --key-column {0}",
          Label(key), Label(rivals[0]));
    }
    const std::vector<std::string>& keys = columns_[key].values;
    if (!named_ && rivals[0] == 1 && keys.size() >= kTellingRows && CountsRows(keys) &&
        std::ranges::count(holds_, Holds::kFractions) != 0) {
      return InvalidArgument(
          "column 0 may be a data frame's index, and column 1 the keys; if so, save the file with "
          "its header, or without the index. If column 1 has weights, use --key-column 0");
    }
    return OkStatus();
  }

  StatusOr<Indexes> ChooseWeights(Column key) const {
    if (!options_.source.empty()) {
      ASSIGN_OR_RETURN(const size_t source, Find(options_.source));
      if (holds_[source] == Holds::kVectors && source != key) return Indexes{source};
      return InvalidArgument("--source needs a column of vectors, and {} is not one",
                             Label(source));
    }
    Indexes vectors = vectors_;
    std::erase(vectors, key);
    if (vectors.size() == 1) return vectors;
    for (const size_t i : vectors) {
      if (named_ && LowerCase(columns_[i].name) == kWeights) return Indexes{i};
    }
    if (!vectors.empty()) {
      return InvalidArgument("the columns {} all have vectors; choose one, as in --source {}",
                             Labels(vectors), Label(vectors[0]));
    }
    const Indexes fractions = Where([&](size_t i) { return holds_[i] == Holds::kFractions; });
    const bool numbered =
        std::ranges::count_if(fractions, [&](size_t i) { return IsNumbered(i); }) > 1;
    return Where([&](size_t i) {
      const ColumnSample& column = columns_[i];
      // Such as "year" or "count" beside e0, e1, e2...
      const bool extra_integers = numbered && !IsNumbered(i) && CountDistinct(column.values) > 1 &&
                                  std::ranges::all_of(column.values, [](const std::string& value) {
                                    return value.empty() || ParseId(value);
                                  });
      return i != key && !is_index_[i] &&
             !(named_ && (IsKeyName(column.name) || IsProse(column.values) || extra_integers));
    });
  }

  const std::span<const ColumnSample> columns_;
  const bool named_;
  const FileOptions& options_;
  std::vector<Holds> holds_;
  std::vector<bool> is_index_;
  Indexes vectors_;
};

// Splits "user.keys" into "user." and "keys".
std::pair<std::string_view, std::string_view> SplitModule(std::string_view name) {
  const size_t start = name.rfind('.') + 1;
  return {name.substr(0, start), name.substr(start)};
}

}  // namespace

bool IsKeyName(std::string_view name) {
  name = Trim(name);
  const std::string lower = LowerCase(name);
  const bool camel_case = name.size() > 2 && (name.ends_with("Id") || name.ends_with("ID")) &&
                          std::islower(static_cast<unsigned char>(name[name.size() - 3])) != 0;
  return IsPlainKeyName(name) || camel_case || lower.ends_with("_id") || lower.ends_with(" id");
}

StatusOr<KeyChoice> ChooseColumns(std::span<const ColumnSample> columns, bool named,
                                  const FileOptions& options) {
  return ColumnChooser(columns, named, options).Choose();
}

StatusOr<KeyChoice> ChooseArrays(std::span<const ArrayInfo> arrays, const FileOptions& options) {
  const auto where = [&](const auto& test) {
    return Select(arrays.size(), [&](size_t i) { return test(arrays[i]); });
  };
  const auto named = [&](std::string_view name) {
    return where([&](const ArrayInfo& array) { return array.name == name; });
  };
  // Not an Excerpt, since the user must be able to copy a long name.
  const auto label = [&](size_t i) { return fmt::format("\"{:.200}\"", arrays[i].name); };
  const std::string all = List(where([](const ArrayInfo&) { return true; }), label);

  const Indexes matrices =
      where([](const ArrayInfo& array) { return array.floats && array.shape.size() == 2; });
  Indexes weights = named(options.source.empty() ? kWeights : options.source);
  if (weights.empty() && options.source.empty()) weights = matrices;
  if (weights.size() != 1) {
    if (matrices.empty()) return InvalidArgument("it has no matrix of floats; it has {}", all);
    // The tallest matrices come first, since one of them is most likely the embedding table.
    Indexes tallest = matrices;
    std::ranges::sort(tallest, std::greater(),
                      [&](size_t i) { return std::pair(arrays[i].shape[0], arrays.size() - i); });
    return InvalidArgument(
        "{}; choose from {}, as in --source {}",
        weights.empty() ? "it has no array " + Excerpt(options.source) : "it has several matrices",
        List(tallest, label), label(tallest[0]));
  }

  const ArrayInfo& matrix = arrays[weights[0]];
  Indexes keys;
  if (options.key_column.empty()) {
    const auto is_beside = [&](const ArrayInfo& array) {
      return &array != &matrix && SplitModule(array.name).first == SplitModule(matrix.name).first;
    };
    const auto fits = [&](const ArrayInfo& array) {
      return is_beside(array) && !matrix.shape.empty() &&
             (array.shape == Shape{matrix.shape[0]} || array.shape == Shape{matrix.shape[0], 1});
    };
    keys = where([&](const ArrayInfo& array) {
      std::string_view name = SplitModule(array.name).second;
      if (name.ends_with('s')) name.remove_suffix(1);
      // Keys that are floats, or that do not fit the only matrix, are errors for ReadTensors.
      return fits(array) ? IsKeyName(name)
                         : is_beside(array) && matrices.size() <= 1 && IsPlainKeyName(name);
    });
    const auto may_be_keys = [&](const ArrayInfo& array) { return fits(array) && !array.floats; };
    if (const Indexes maybe = keys.empty() ? where(may_be_keys) : keys;
        keys.size() != 1 && !maybe.empty()) {
      return InvalidArgument(
          "the keys may be in {}; choose one, as in --key-column {}, or --key-column none",
          List(maybe, label), label(maybe[0]));
    }
  } else if (options.key_column != kNoKeyColumn) {
    keys = named(options.key_column);
    if (keys.empty())
      return InvalidArgument("it has no array {}; it has {}", Excerpt(options.key_column), all);
  }
  return KeyChoice{
      .key = keys.empty() ? std::nullopt : std::optional(keys[0]),
      .weights = weights,
      .description =
          fmt::format("{}, weights from {}",
                      keys.empty() ? "no keys" : "keys from " + label(keys[0]), label(weights[0]))};
}

}  // namespace sparsekv
