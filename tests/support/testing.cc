#include "tests/support/testing.h"

#include <cstdlib>
#include <future>
#include <thread>

#include "base/hash.h"

namespace sparsekv {
namespace {

const char* TortureSeed() { return std::getenv("SPARSEKV_TORTURE"); }

StatusOr<Rows> ScanAll(Store& store, const VariableStats& variable) {
  std::vector<std::string> names;
  for (const Column& column : ColumnsOf(variable.spec)) names.push_back(column.name);
  Rows rows;
  for (ScanCursor cursor; !cursor.done;) {
    ASSIGN_OR_RETURN(const ScanBatch batch, store.Scan(variable.name, names, cursor));
    for (size_t i = 0; i < batch.keys.size(); ++i) {
      if (rows.contains(batch.keys[i]))
        return absl::UnknownError(fmt::format("key {} appears twice", batch.keys[i]));
      for (const auto& column : batch.columns) {
        const size_t bytes = column.size() / batch.keys.size();
        rows[batch.keys[i]] += AsText(column).substr(i * bytes, bytes);
      }
    }
  }
  if (rows.size() == variable.rows) return rows;
  return absl::UnknownError(
      fmt::format("{} has size {}, and {} rows", variable.name, variable.rows, rows.size()));
}

}  // namespace

testing::AssertionResult Fails(const Status& status, StatusCode code,
                               std::initializer_list<std::string_view> phrases) {
  if (status.code() != code)
    return testing::AssertionFailure() << "got " << status << ", not " << code;
  for (const std::string_view phrase : phrases) {
    if (MessageOf(status).find(phrase) == std::string_view::npos) {
      return testing::AssertionFailure() << status << " lacks: " << phrase;
    }
  }
  return testing::AssertionSuccess();
}

size_t Rounds(size_t quick, size_t torture) { return TortureSeed() != nullptr ? torture : quick; }

uint64_t Seed() { return TortureSeed() != nullptr ? std::strtoull(TortureSeed(), nullptr, 10) : 1; }

Keys KeyRange(Key first, size_t count, Key stride) {
  Keys keys(count);
  for (size_t i = 0; i < count; ++i) keys[i] = first + i * stride;
  return keys;
}

Floats RandomFloats(std::mt19937_64& random, size_t count) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() >> 40) * 0x1p-23F - 1;
  return values;
}

Floats Pull(Store& store, std::string_view name, const Keys& keys, Missing missing) {
  Floats rows(keys.size() * Must(store.Spec(name)).dim, -12345);
  Must(SparseVariable(store, std::string(name)).Pull(keys, rows, missing));
  return rows;
}

std::string AsRow(std::span<const float> values) {
  return std::string(AsText(std::as_bytes(values)));
}

void PrintTo(const VariableImage& image, std::ostream* out) {
  uint64_t digest = 0;
  for (const auto& [key, row] : image.rows) digest = HashBytes(AsBytes(row), digest ^ key);
  *out << ToJson(image.spec) << ", " << image.steps << " steps, " << image.rows.size() << " rows, "
       << image.waiting_keys << " waiting, clock " << image.clock << ", digest " << Hex(digest);
}

StatusOr<StoreImage> TryImage(Store& store) {
  ASSIGN_OR_RETURN(const StoreStats stats, store.Stats());
  StoreImage image;
  for (const VariableStats& variable : stats.variables) {
    ASSIGN_OR_RETURN(Rows rows, ScanAll(store, variable));
    image[variable.name] = {variable.spec, variable.steps, std::move(rows), variable.waiting_keys,
                            variable.clock};
  }
  return image;
}

StatusOr<StoreImage> TryImageOfSave(const std::string& directory) {
  ASSIGN_OR_RETURN(const auto store, LargeScaleKV::Open({}));
  RETURN_IF_ERROR(store->LoadAll(directory).status());
  return TryImage(*store);
}

void InThreads(size_t count, const std::function<void(size_t)>& body) {
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (size_t i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, body, i));
  for (std::future<void>& thread : threads) thread.get();
}

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace sparsekv
