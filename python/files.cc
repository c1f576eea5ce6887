// Binds dumps and loads of other systems' file formats, and the rules that the package's own
// readers share with the library's.
#include "formats/tables/key_choice.h"
#include "formats/tables/names.h"
#include "formats/tables/part_folder.h"
#include "formats/transfer.h"
#include "python/bindings.h"
#include "tools/common/progress_bar.h"

namespace sparsekv::python {
namespace {

using Direction = decltype(&Export);

// Returns the rows, the repeats that a load left out, and how it read the file.
std::tuple<uint64_t, uint64_t, nb::bytes> DumpOrLoad(Direction direction, const StoreHandle& self,
                                                     const std::string& name, const nb::bytes& path,
                                                     const FileOptions& file) {
  const std::string where = FromBytes(path);
  std::string description;
  const Transfer done = self.With([&](Store& store) {
    ProgressBar bar(direction == Export ? "dumping" : "loading", "rows", 0);
    return direction(
        store, name, where,
        {.file = file,
         .describe = [&](const std::string& how) { description = how; },
         .progress = [&bar](uint64_t rows, double share) { bar.UpdateShare(share, rows); }});
  });
  return {done.rows, done.repeats, ToBytes(description)};
}

nb::tuple ToTuple(const KeyChoice& choice) {
  return nb::make_tuple(choice.key, choice.weights, ToBytes(choice.description));
}

nb::list ToList(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(ToBytes(text));
  return list;
}

StatusOr<std::vector<std::string>> ReadNames(const std::string& path) {
  ASSIGN_OR_RETURN(NameReader reader, NameReader::Open(path));
  for (std::vector<std::string> names;;) {
    std::string_view name;
    ASSIGN_OR_RETURN(const bool more, reader.Next(name));
    if (!more) return names;
    names.emplace_back(name);
  }
}

// `first` is the index of the first text in its file, for messages.
StatusOr<std::vector<Key>> ParseKeys(const std::vector<std::string>& texts, uint64_t first,
                                     KeyKind kind) {
  std::vector<Key> keys;
  for (const std::string& text : texts) {
    const StatusOr<Key> key = ParseKey(text, kind);
    if (!key.ok()) return WithContext(key.status(), fmt::format("index {}", first + keys.size()));
    keys.push_back(*key);
  }
  return keys;
}

void BindRules(nb::module_& module) {
  module.def(
      "choose_columns",
      [](const std::vector<std::pair<std::string, std::vector<std::string>>>& samples,
         const FileOptions& options) {
        std::vector<ColumnSample> columns;
        columns.reserve(samples.size());
        for (const auto& [name, values] : samples) columns.push_back({name, values});
        return ToTuple(Call([&] { return ChooseColumns(columns, /*named=*/true, options); }));
      });
  module.def("choose_arrays", [](const std::vector<std::tuple<std::string, Shape, bool>>& listed,
                                 const FileOptions& options) {
    std::vector<ArrayInfo> arrays;
    arrays.reserve(listed.size());
    for (const auto& [name, shape, floats] : listed) arrays.push_back({name, shape, floats});
    return ToTuple(Call([&] { return ChooseArrays(arrays, options); }));
  });
  module.def("parse_keys", [](const std::vector<nb::bytes>& given, uint64_t first,
                              const FileOptions& options) {
    std::vector<std::string> texts(given.size());
    std::ranges::transform(given, texts.begin(), FromBytes);
    return ToArray<int64_t>(Call([&] { return ParseKeys(texts, first, options.key_kind()); }));
  });
  module.def("list_parts", [](const nb::bytes& path) {
    return ToList(Call([folder = FromBytes(path)] { return ListParts(folder); }));
  });
  module.def("read_names", [](const nb::bytes& path) {
    return ToList(Call([file = FromBytes(path)] { return ReadNames(file); }));
  });
}

}  // namespace

void BindFiles(nb::module_& module, nb::class_<StoreHandle>& store) {
  nb::list formats;
  for (const auto& entry : FileKinds()) formats.append(entry.first);
  module.attr("file_formats") = formats;
  // An empty text, or 0 shards, leaves that option unset.
  nb::class_<FileOptions>(module, "FileOptions")
      .def("__init__", [](FileOptions* self, const std::string& format, const std::string& keys,
                          const std::string& key_column, const std::string& source, bool keep_first,
                          const nb::bytes& names, const nb::bytes& scratch, uint32_t shards) {
        new (self) FileOptions{.kind = format.empty() ? FileKind::kDetect : FileKinds().at(format),
                               .scratch = FromBytes(scratch),
                               .key_column = key_column,
                               .source = source,
                               .keep_first = keep_first,
                               .names = FromBytes(names)};
        if (!keys.empty()) self->keys = keys == "text" ? KeyKind::kText : KeyKind::kId;
        if (shards != 0) self->paddle_shards = shards;
      });
  BindRules(module);
  store
      .def("dump",
           [](const StoreHandle& self, const std::string& name, const nb::bytes& path,
              const FileOptions& file) {
             return std::get<0>(DumpOrLoad(Export, self, name, path, file));
           })
      .def("load_file",
           [](const StoreHandle& self, const std::string& name, const nb::bytes& path,
              const FileOptions& file) { return DumpOrLoad(Import, self, name, path, file); });
}

}  // namespace sparsekv::python
