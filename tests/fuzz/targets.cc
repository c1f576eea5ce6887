#include "tests/fuzz/targets.h"

#include <zip.h>
#include <nlohmann/json.hpp>

#include "accessor/vectors.h"
#include "base/scratch_directory.h"
#include "engine/log/log_format.h"
#include "engine/log/log_reader.h"
#include "engine/save/part_file.h"
#include "engine/state/store_state.h"
#include "formats/examples/examples.h"
#include "formats/file_kinds.h"
#include "sparsekv/large_scale_kv.h"

namespace sparsekv {
namespace {

using Seeds = std::vector<std::string>;

const Path& Scratch() {
  static const auto directory = ScratchDirectory::In("").value();
  return directory->path();
}

Path Put(const Path& name, std::string_view data) {
  std::filesystem::create_directories((Scratch() / name).parent_path());
  if (!Files().Create(Scratch() / name).value()->Append(AsBytes(data)).ok()) std::abort();
  return Scratch() / name;
}

std::string Get(const Path& path) { return Files().ReadAll(path, kMiB).value(); }

// Takes the first byte off `data`, and uses it to choose one of `variants`, such as a file format.
size_t Choose(std::string_view& data, size_t variants) {
  if (data.empty()) return 0;
  return static_cast<unsigned char>(std::exchange(data, data.substr(1))[0]) % variants;
}

Status ReadTable(const Path& path, FileOptions options) {
  options.scratch = Scratch();
  ASSIGN_OR_RETURN(const auto reader, OpenReader(path, options));
  const std::vector<Column>& columns = reader->contents().columns;
  for (FileRows rows;;) {
    rows.Clear(columns.size());
    RETURN_IF_ERROR(reader->Read(rows));
    if (rows.keys.empty()) return OkStatus();
    if (rows.places.size() != rows.keys.size() || reader->Where(rows.places.back()).empty())
      std::abort();
    for (size_t i = 0; i < columns.size(); ++i) {
      if (rows.columns[i].size() != rows.keys.size() * columns[i].row_bytes()) std::abort();
    }
  }
}

// Some variants need two files. A form feed separates them.
std::pair<std::string_view, std::string_view> SplitFiles(std::string_view data) {
  const size_t split = std::min(data.find('\f'), data.size());
  return {data.substr(0, split), data.substr(std::min(split + 1, data.size()))};
}

Seeds Prefixed(const std::vector<std::pair<char, std::string>>& seeds) {
  Seeds all;
  all.reserve(seeds.size());
  for (const auto& [variant, text] : seeds) all.push_back(variant + text);
  return all;
}

Status Text(std::string_view data) {
  const size_t variant = Choose(data, 13);
  const auto [first, second] = SplitFiles(data);
  if (variant < 4)
    return ReadTable(Put("rows", data), {.kind = variant < 2    ? FileKind::kDetect
                                                 : variant == 2 ? FileKind::kCsv
                                                                : FileKind::kGlove,
                                         .keys = static_cast<KeyKind>(variant % 2)});
  if (variant < 7)
    return ReadTable(Put("rows", data),
                     {.kind = std::array{FileKind::kPaddle, FileKind::kPaddleDouble,
                                         FileKind::kPaddleDense}[variant - 4]});
  if (variant == 7)
    return ReadTable(Put("rows", data),
                     {.kind = FileKind::kPaddle, .rule = PaddleAdam(), .embed_rule = SGD()});
  if (variant == 8) {
    Put("emb.block0.meta", first);
    return ReadTable(Put("emb.block0.txt", second), {});
  }
  if (variant == 9) return ReadTable(Put("rows", first), {.names = Put("names", second)});
  if (variant == 10) return ReadTable(Put("rows", data), {.key_column = "1", .source = "v"});
  const bool spark = variant == 11;
  Put("spark/_SUCCESS", "");
  Put(spark ? "spark/part-00000" : "paddle/part-000-00000", first);
  return ReadTable(Put(spark ? "spark/part-00001" : "paddle/part-001-00001", second).parent_path(),
                   {});
}

Seeds TextSeeds() {
  return Prefixed({{0, "Title\n\nKey;w0;w1\r\n1;0,5;\"2\"\r\n-7;1e-45;3\r\n"},
                   {0, ",id,0,1\n0,5,1,2\n"},
                   {1, "2 2\nthe 0.1 0.2\n. . . 1 2\n"},
                   {0, "movieId,title,v\n1,a,\"[0.1 0.2\n 0.3]\"\n2,b,{1,2,3}\n"},
                   {0, "0.5 1.5\n2.5 3.5\n"},
                   {1, "2 1\nRoute 66 0.5\n'=a 1\n"},
                   {1, "\"the\t0.5 1\nend\"\t1 2\n\"a\"\t3 4\n"},
                   {2, "1,0.5\n"},
                   {3, "a 1 2\n"},
                   {4, "42 1 0 1.1 2 1 -0.01 0.04\n7 0 0 4 8 4 1 2 3 4 5 6 7\n"},
                   {5, "7 0 4.4 8 4 -0.04 0.6 0 0 1 2\n"},
                   {6, "0.1 0.2 0.3\n"},
                   {7, "1 0 0 0 2 1 0.5 1 2 3 0.9 0.99\n"},
                   {8, "row_names=Param,Moment1,Moment2\nrow_dims=1,1,1\n\f5\t2\t0\t1\t1,2,3\n"},
                   {9, "0.5\t1.5\n2.5\t3.5\n\fcat\ndog\n"},
                   {10, "u,item,v\n[1],7,[0.5]\n"},
                   {11, "id,a\n1,0.5\n\fid,a\n2,1.5\n"},
                   {12, "42 1 0 1.1 2 1 -0.01 0.04\n\f7 0 0 4 8 4 1 2 3 4 5 6 7\n"}});
}

Status Examples(std::string_view data) {
  std::array<DataOptions, 9> variants{
      {{},
       {.format = DataFormat::kMultiSlot},
       {.label = "2", .positive_from = 4, .numeric = {"1"}},
       {.columns = {"user", "label"}},
       {.format = DataFormat::kLibSvm},
       {.format = DataFormat::kLibFfm, .ignored = {"1"}},
       {.format = DataFormat::kSlots, .id_column = "1", .watched_column = "2"},
       {.format = DataFormat::kMultiSlot, .numeric = {"1"}}}};
  const size_t variant = Choose(data, variants.size());
  DataOptions& options = variants.at(variant);
  const auto [first, second] = SplitFiles(data);
  if (variant == 8) options.slots = Put("slots", first);
  options.files = {Put("rows", variant == 8 ? second : data)};
  return ForEachExample(options, [](Example& example, uint64_t) {
    if (example.values.size() > example.features.size() ||
        example.watched.second > example.features.size() || !AllFinite(example.values))
      std::abort();
    return OkStatus();
  });
}

Seeds ExampleSeeds() {
  std::string criteo = "1\t5";
  for (int i = 2; i < 40; ++i) criteo += '\t';
  return Prefixed(
      {{0, "label,a\n1,\"x\ny\"\n0,a|12.0\n"},
       {0, "label\ta\n1\t\"the\n0\tend\"\n"},
       {0, criteo},
       {0, "+1 qid:2 3:0.5 7:1 # why\n-1 2:40\n"},
       {0, "click:1 dense:0.5 dense:0 3:77 user:ann\n"},
       {1, "1 1 2 7 8 0\n1 0 1 9 1 4\n"},
       {2, "1::19.5::5::9783\n1::661::3::9783\n"},
       {3, "7\t1\n8\t0\n"},
       {4, "1 3:500\n"},
       {5, "1 0:3:1 1:7:0.5\n"},
       {6, "1 2:5 1:7 3:0.5 2:6\n"},
       {7, "1 0 2 0.5 7\n"},
       {8, "slots { name: \"click\" }\nslots { name: \"a\" type: \"float\" }\f1 0 1 0.5\n"}});
}

Status Binary(std::string_view data) {
  const size_t variant = Choose(data, 6);
  const std::array kinds{FileKind::kDetect,      FileKind::kWord2VecBinary, FileKind::kNpy,
                         FileKind::kSafetensors, FileKind::kPaddleKv,       FileKind::kNpz};
  return ReadTable(Put("rows", data), {.kind = kinds.at(variant),
                                       .keys = variant == 1 ? KeyKind::kText : KeyKind::kId});
}

std::string NpzOf(const std::map<std::string, std::string>& arrays) {
  const Path path = Scratch() / "seed.npz";
  zip_t* archive = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  for (const auto& [name, bytes] : arrays) {
    const int64_t index = zip_file_add(
        archive, name.c_str(), zip_source_buffer(archive, bytes.data(), bytes.size(), 0), 0);
    zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
  }
  if (zip_close(archive) != 0) std::abort();
  return Get(path);
}

// Packs two arrays, since a mutant of a whole archive seldom gets past its checksums.
Status Arrays(std::string_view data) {
  const size_t split = Choose(data, 256);
  const std::string npz =
      NpzOf({{"words.npy", std::string(data.substr(0, split))},
             {"value.npy", std::string(data.substr(std::min(split, data.size())))}});
  return ReadTable(Put("rows", npz), {.keys = KeyKind::kText});
}

Seeds ArraySeeds() {
  const auto npy = [](std::string_view type, std::string_view shape, const std::string& values) {
    const std::string header =
        fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}", type, shape);
    return fmt::format("{}\1{}{}{}{}{}", kNpyMagic, '\0', static_cast<char>(header.size()), '\0',
                       header, values);
  };
  Seeds seeds;
  for (const char* type : {"<U1", "|S4"}) {
    const std::string words = npy(type, "2,", std::string("a\0\0\0b\0\0\0", 8));
    seeds.push_back(static_cast<char>(words.size()) + words +
                    npy("<f4", "2, 1", std::string(8, '\0')));
  }
  return seeds;
}

Seeds BinarySeeds() {
  using std::string_literals::operator""s;
  Seeds seeds{
      "\4\0\0\0\0\1\0\0\0\0\0\0\0\5\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0\0\0\0\0\6\0\0\0\10\5\20\1\20\1\0\0\0>"s};
  for (char variant = 0; const char* name : {"seed.bin", "seed.npy", "seed.safetensors"}) {
    const auto writer = OpenWriter(Scratch() / name, {2}, {.scratch = Scratch()}).value();
    if (!writer->Write({{5, 6}, {std::vector<std::byte>(16)}}).ok() || !writer->Finish().ok())
      std::abort();
    seeds.push_back(++variant + Get(Scratch() / name));
    seeds.push_back('\0' + Get(Scratch() / name));
  }
  seeds.push_back('\5' + NpzOf({{"key.npy", Get(Scratch() / "seed.keys.npy")},
                                {"value.npy", Get(Scratch() / "seed.npy")}}));
  return seeds;
}

VariableSpec RichSpec() {
  return {.dim = 3,
          .optimizer = Adam(),
          .dtype = DType::kFloat16,
          .admission = MinCount{2},
          .expiry = Idle{2},
          .accessor = ClickThrough{.embedx_threshold = 0.3, .embed_optimizer = FTRL()}};
}

// Returns a directory with a sample save in "save", and the log of the same store in "log".
const Path& Sample() {
  static const Path root = [] {
    Path root = Scratch() / "example";
    const auto store = LargeScaleKV::Open({root / "data", 64 * kMiB}).value();
    const SparseVariable emb = store->CreateSparse("emb", RichSpec()).value();
    const std::vector<Key> keys{1, 2, 2, 3, 3, 3, 3, 4, 4};
    Status status = store->CreateDense("w", {2}, std::array{1.0F, 2.0F}, SGD()).status();
    status.Update(emb.Push(keys, std::vector<float>(27, 1)));
    status.Update(store->SaveAll(root / "save", {.attachment = "attached"}).status());
    status.Update(emb.Erase(std::span(keys).last(1)));
    status.Update(store->SaveAll(root / "save", {.incremental = true}).status());
    status.Update(emb.Shrink().status());
    status.Update(store->Configure("emb", {Adagrad()}));
    status.Update(store->Drop("w"));
    if (!status.ok()) std::abort();
    copy(root / "data/log", root / "log");
    return root;
  }();
  return root;
}

// Adds a correct checksum, or no mutated input would get past that check.
Status ManifestFile(std::string_view data) {
  const std::string rest = fmt::format("\"format\": \"sparsekv-save\", {}", data);
  Put(Sample() / "save" / kManifestFile,
      fmt::format("{{\"checksum\": \"{}\",\n{}", Hex(HashBytes(AsBytes(rest))), rest));
  ASSIGN_OR_RETURN(const auto store, LargeScaleKV::Open({.memory_bytes = 64 * kMiB}));
  return store->LoadAll(Sample() / "save").status();
}

const Manifest& SampleManifest() {
  static const Manifest manifest = ReadManifest(Files(), Sample() / "save" / kManifestFile).value();
  return manifest;
}

Seeds ManifestSeeds() {
  Json json = Json::parse(SealManifest(SampleManifest()));
  json.erase("checksum");
  json.erase("format");
  return {json.dump().substr(1)};
}

constexpr std::array kRowKinds{RowKind::kFull, RowKind::kShort, RowKind::kWaiting,
                               RowKind::kAbsent};

Status PartFile(std::string_view data) {
  Part part{.row_kind = kRowKinds.at(Choose(data, kRowKinds.size()))};
  part.rows = Choose(data, 256);
  part.file = {"part", data.size(), HashBytes(AsBytes(data))};
  const Layout layout(RichSpec());
  PartReader reader;
  RETURN_IF_ERROR(reader.Read(Files(), Put("part", data), part, layout));
  reader.Select(0, {0, kPartitions / 2});
  std::vector<std::byte> payload(layout.payload_bytes);
  for (size_t row = 0; row < reader.keys().size(); ++row) reader.Fill(row, payload.data());
  return OkStatus();
}

Seeds PartSeeds() {
  Seeds seeds;
  for (const Layer& layer : SampleManifest().variables.at("emb").layers) {
    for (const Part& part : layer.parts) {
      const std::string start{
          static_cast<char>(std::ranges::find(kRowKinds, part.row_kind) - kRowKinds.begin()),
          static_cast<char>(part.rows)};
      seeds.push_back(start + Get(Sample() / "save" / part.file.name));
    }
  }
  return seeds;
}

// Recomputes a segment's checksums, following its log records' lengths as far as they lead.
void Reseal(std::string& segment) {
  auto* bytes = reinterpret_cast<std::byte*>(segment.data());
  if (segment.size() < sizeof(SegmentHeader)) return;
  auto header = LoadUnaligned<SegmentHeader>(bytes);
  header.checksum = header.Expected();
  StoreUnaligned(bytes, header);
  for (size_t at = sizeof header; at + sizeof(RecordHeader) <= segment.size();) {
    auto record = LoadUnaligned<RecordHeader>(bytes + at);
    const Bytes body =
        AsBytes(std::string_view(segment).substr(at + sizeof record, record.body_bytes));
    record.body_checksum = HashBytes(body);
    record.checksum = record.Expected({header.run, header.first_position++});
    StoreUnaligned(bytes + at, record);
    at += sizeof record + body.size();
  }
}

Status LogFile(std::string_view data) {
  const bool reseal = Choose(data, 4) != 0;
  std::string segment(data);
  if (reseal) Reseal(segment);
  Put(Path("log") / kSyncedFile, Seal(kLogFormat, {{"position", 0}}));
  const Path directory = Put(Path("log") / SegmentName(1), segment).parent_path();
  ASSIGN_OR_RETURN(auto tiers, Tiers::Open({.memory_bytes = 64 * kMiB, .files = Files()}));
  StoreState state(std::move(tiers));
  const auto replay = [&](Receipt place, const LogRecord& record) {
    return state.Replay(place, record, Files(), Scratch(), [](uint64_t) { return OkStatus(); });
  };
  ASSIGN_OR_RETURN(const LogContents contents, ReadLog(Files(), directory, 0, replay));
  return contents.last_position != 0 ? OkStatus() : DataLoss("it has no record");
}

Seeds LogSeeds() { return {'\1' + Get(Sample() / "log" / SegmentName(1))}; }

}  // namespace

const std::map<std::string, FuzzTarget>& FuzzTargets() {
  static const std::map<std::string, FuzzTarget> targets{
      {"text", {Text, TextSeeds}},
      {"examples", {Examples, ExampleSeeds}},
      {"npz", {Arrays, ArraySeeds}},
      {"binary", {Binary, BinarySeeds}},
      {"manifest", {ManifestFile, ManifestSeeds}},
      {"part", {PartFile, PartSeeds}},
      {"log", {LogFile, LogSeeds}}};
  return targets;
}

}  // namespace sparsekv
