// `sparsekv get`, which prints some keys' rows, or a dense variable.
#include "accessor/dense.h"
#include "accessor/layout.h"
#include "table/partition.h"
#include "tools/common/column_values.h"
#include "tools/offline/commands.h"

namespace sparsekv {
namespace {

// Up to this many keys, a save is opened once for each key, to read only the parts that may hold
// it.
constexpr size_t kFewKeys = 8;

struct Pulled {
  std::vector<Column> columns;
  std::vector<std::vector<std::byte>> values;
  std::vector<uint8_t> found;
};

StatusOr<Pulled> Pull(Store& store, const GetArguments& arguments, const VariableSpec& spec,
                      std::span<const Key> keys) {
  const std::vector<Column> all = ColumnsOf(spec);
  Pulled pulled{.found = std::vector<uint8_t>(keys.size())};
  ReadOp op{.variable = arguments.variable, .keys = keys, .found = pulled.found};
  for (const std::string& name : arguments.columns) {
    ASSIGN_OR_RETURN(const ColumnPlace place, FindColumn(all, name));
    pulled.columns.push_back(all[place.index]);
    op.columns.push_back({name, pulled.values.emplace_back(keys.size() * place.bytes)});
  }
  RETURN_IF_ERROR(store.Read({&op, 1}));
  return pulled;
}

// Prints one line for each run of values along the last axis.
Status PrintDense(Store& store, const GetArguments& arguments, const VariableSpec& spec,
                  const Shape& shape) {
  const uint64_t count = ElementCount(shape);
  const std::vector<Key> blocks = DenseBlocks(shape).KeysOf(arguments.variable);
  ASSIGN_OR_RETURN(const Pulled pulled, Pull(store, arguments, spec, blocks));
  for (size_t column = 0; column < pulled.columns.size(); ++column) {
    for (size_t i = 0; i < count; ++i)
      fmt::print("{}{}", TextAt(pulled.columns[column], pulled.values[column], i),
                 shape.empty() || (i + 1) % shape.back() == 0 ? '\n' : '\t');
  }
  return OkStatus();
}

// Returns how many of the keys have no row. `texts` has the keys as the user typed them.
StatusOr<size_t> PrintRows(const GetArguments& arguments, std::span<const std::string> texts,
                           std::span<const Key> keys, std::pair<uint32_t, uint32_t> share) {
  ASSIGN_OR_RETURN(const auto store, OpenToRead(arguments.store, arguments.variable, share));
  ASSIGN_OR_RETURN(const VariableSpec spec, store->Spec(arguments.variable));
  if (spec.shape.has_value() != keys.empty())
    return InvalidArgument("variable \"{}\" is {}", arguments.variable,
                           spec.shape ? "dense, so it takes no keys" : "sparse, so it needs keys");
  if (spec.shape) {
    RETURN_IF_ERROR(PrintDense(*store, arguments, spec, *spec.shape));
    return 0;
  }
  ASSIGN_OR_RETURN(const Pulled pulled, Pull(*store, arguments, spec, keys));
  for (size_t row = 0; row < keys.size(); ++row) {
    if (pulled.found[row] == 0) {
      fmt::print(stderr, "the key {} has no row\n", Excerpt(texts[row]));
      continue;
    }
    std::string line = texts[row];
    for (size_t column = 0; column < pulled.columns.size(); ++column) {
      const size_t width = pulled.columns[column].width;
      for (size_t i = row * width; i < (row + 1) * width; ++i)
        line += '\t' + TextAt(pulled.columns[column], pulled.values[column], i);
    }
    fmt::print("{}\n", line);
  }
  return std::ranges::count(pulled.found, 0);
}

}  // namespace

Status Get(const GetArguments& arguments) {
  std::vector<Key> keys;
  for (const std::string& text : arguments.keys) {
    ASSIGN_OR_RETURN(keys.emplace_back(), ParseKey(text, arguments.key_kind));
  }
  size_t missing = 0;
  if (arguments.store.IsSave() && !keys.empty() && keys.size() <= kFewKeys) {
    for (size_t i = 0; i < keys.size(); ++i) {
      ASSIGN_OR_RETURN(const size_t absent,
                       PrintRows(arguments, {&arguments.keys[i], 1}, {&keys[i], 1},
                                 {PartitionOfHash(HashKey(keys[i])), kPartitions}));
      missing += absent;
    }
  } else {
    ASSIGN_OR_RETURN(missing, PrintRows(arguments, arguments.keys, keys, {0, 1}));
  }
  return missing == 0 ? OkStatus() : NotFound("{} of {} keys have no row", missing, keys.size());
}

}  // namespace sparsekv
