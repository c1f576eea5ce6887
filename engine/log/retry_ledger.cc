#include "engine/log/retry_ledger.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/hash.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxRuns = 4096;

}  // namespace

void RetryLedger::Note(Receipt receipt, const Origin& origin) {
  const MutexLock lock(mutex_);
  if (runs_.empty() || runs_.back().run != receipt.run) runs_.emplace_back();
  runs_.back() = receipt;
  if (runs_.size() > kMaxRuns) runs_.pop_front();

  if (origin.writer == 0) return;
  writers_[origin.writer] = {origin.sequence, receipt.position};
  if (writers_.size() <= kMaxWriters) return;
  // Forget the half of the writers that have been idle longest.
  std::vector<uint64_t> positions;
  positions.reserve(writers_.size());
  for (const auto& [writer, last] : writers_) positions.push_back(last.position);
  std::nth_element(positions.begin(), positions.begin() + kMaxWriters / 2, positions.end());
  forgotten_through_ = positions[kMaxWriters / 2];
  std::erase_if(writers_, [limit = forgotten_through_](const auto& entry) {
    return entry.second.position <= limit;
  });
}

Receipt RetryLedger::Latest() const {
  const MutexLock lock(mutex_);
  return runs_.empty() ? Receipt() : runs_.back();
}

StatusOr<bool> RetryLedger::Applied(const Origin& origin) const {
  if (origin.writer == 0) return false;
  const MutexLock lock(mutex_);
  if (const auto found = writers_.find(origin.writer); found != writers_.end()) {
    return origin.sequence <= found->second.sequence;
  }
  if (!origin.retry || forgotten_through_ <= origin.known_position) return false;
  return Aborted("this writer has expired, so the server cannot tell whether it applied the write");
}

Status RetryLedger::CheckReceipt(Receipt receipt) const {
  if (receipt.position == 0) return OkStatus();
  const MutexLock lock(mutex_);
  const auto run = std::find_if(runs_.rbegin(), runs_.rend(),
                                [&](Receipt last) { return last.run == receipt.run; });
  if (run != runs_.rend() && receipt.position <= run->position) return OkStatus();
  return DataLoss(
      "it has lost writes that it acknowledged: it restarted without its data directory, crashed "
      "with durability none, or lost power. Load a save of all variables, or connect again to "
      "accept the loss");
}

uint64_t RetryLedger::LastSequence(uint64_t writer) const {
  const MutexLock lock(mutex_);
  const auto found = writers_.find(writer);
  return found == writers_.end() ? 0 : found->second.sequence;
}

void RetryLedger::SetGroup(const std::string& name, const std::string& json) {
  const MutexLock lock(mutex_);
  groups_[name] = json;
}

RetryLedger::Groups RetryLedger::groups() const {
  const MutexLock lock(mutex_);
  return groups_;
}

Json RetryLedger::Export() const {
  const MutexLock lock(mutex_);
  Json runs = Json::array();
  for (const Receipt& last : runs_) runs.push_back({Hex(last.run), last.position});
  Json writers = Json::array();
  for (const auto& [writer, last] : writers_)
    writers.push_back({Hex(writer), last.sequence, last.position});
  return {{"runs", std::move(runs)},
          {"writers", std::move(writers)},
          {"forgotten_through", forgotten_through_},
          {"groups", groups_}};
}

void RetryLedger::Import(const Json& json) {
  const MutexLock lock(mutex_);
  for (const Json& run : json.at("runs")) runs_.push_back({FromHex(run.at(0)), run.at(1)});
  for (const Json& writer : json.at("writers"))
    writers_[FromHex(writer.at(0))] = {writer.at(1), writer.at(2)};
  forgotten_through_ = json.at("forgotten_through");
  groups_ = json.value("groups", Groups());
}

}  // namespace sparsekv
