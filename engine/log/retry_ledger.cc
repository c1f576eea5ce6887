#include "engine/log/retry_ledger.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/hash.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxRuns = 4096;

}  // namespace

Json Encode(const SharedWrite& write) { return {Hex(write.writer), write.sequence, write.servers}; }

SharedWrite DecodeSharedWrite(const Json& json) {
  return {FromHex(json.at(0)), json.at(1), json.at(2)};
}

void RetryLedger::Note(Receipt receipt, const Origin& origin) {
  const MutexLock lock(mutex_);
  if (runs_.empty() || runs_.back().run != receipt.run) runs_.emplace_back();
  runs_.back() = receipt;
  if (runs_.size() > kMaxRuns) runs_.pop_front();

  if (origin.writer == 0) return;
  writers_[origin.writer] = {origin.sequence, receipt.position};
  if (const auto earlier = open_writes_.find(origin.writer); earlier != open_writes_.end()) {
    if (earlier->second.servers >= witness_.servers) witness_ = earlier->second;
    if (origin.servers <= 1) open_writes_.erase(earlier);
  }
  if (origin.servers > 1)
    open_writes_[origin.writer] = {origin.writer, origin.sequence, origin.servers};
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
  std::erase_if(open_writes_, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !writers_.contains(entry.first);
  });
}

Receipt RetryLedger::Latest() const {
  const MutexLock lock(mutex_);
  return runs_.empty() ? Receipt() : runs_.back();
}

std::vector<Receipt> RetryLedger::Runs() const {
  const MutexLock lock(mutex_);
  return {runs_.begin(), runs_.end()};
}

// Only one store ever makes changes in a run, so two that have the same receipt have the same past.
uint64_t RetryLedger::SharedPrefix(std::span<const Receipt> runs) const {
  const MutexLock lock(mutex_);
  for (auto other = runs.rbegin(); other != runs.rend(); ++other) {
    const auto own = std::ranges::find(runs_, other->run, &Receipt::run);
    if (own != runs_.end()) return std::min(own->position, other->position);
  }
  return 0;
}

StatusOr<bool> RetryLedger::Applied(const Origin& origin) const {
  if (origin.writer == 0) return false;
  const MutexLock lock(mutex_);
  const auto last = writers_.find(origin.writer);
  if (last != writers_.end()) return origin.sequence <= last->second.sequence;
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
      "with durability none, or lost power. Call load_all, or accept_loss to go on without them");
}

uint64_t RetryLedger::LastSequence(uint64_t writer) const {
  const MutexLock lock(mutex_);
  const auto found = writers_.find(writer);
  return found == writers_.end() ? 0 : found->second.sequence;
}

std::vector<SharedWrite> RetryLedger::OpenWrites() const {
  const MutexLock lock(mutex_);
  std::vector<SharedWrite> writes;
  writes.reserve(open_writes_.size());
  for (const auto& [writer, write] : open_writes_) writes.push_back(write);
  return writes;
}

void RetryLedger::ForgetOpenWrites() {
  const MutexLock lock(mutex_);
  open_writes_.clear();
}

void RetryLedger::Overtake(const Sequences& writes, const std::string& variable) {
  const MutexLock lock(mutex_);
  if (overtaken_.size() > kMaxWriters) overtaken_.clear();
  for (const auto& [writer, sequence] : writes) overtaken_.emplace(writer, sequence, variable);
}

bool RetryLedger::IsOvertaken(const Origin& origin, std::string_view variable) const {
  const MutexLock lock(mutex_);
  return !overtaken_.empty() &&
         overtaken_.contains({origin.writer, origin.sequence, std::string(variable)});
}

SharedWrite RetryLedger::Witness() const {
  const MutexLock lock(mutex_);
  return witness_;
}

void RetryLedger::ForgetWitness() {
  const MutexLock lock(mutex_);
  witness_ = {};
}

bool RetryLedger::Lacks(uint64_t writer, uint64_t sequence) const {
  const MutexLock lock(mutex_);
  const auto last = writers_.find(writer);
  return last == writers_.end() ? forgotten_through_ == 0 : last->second.sequence < sequence;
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
  Json open_writes = Json::array();
  for (const auto& [writer, write] : open_writes_) open_writes.push_back(Encode(write));
  return {{"runs", std::move(runs)},
          {"writers", std::move(writers)},
          {"open_writes", std::move(open_writes)},
          {"witness", Encode(witness_)},
          {"forgotten_through", forgotten_through_},
          {"groups", groups_}};
}

void RetryLedger::Import(const Json& json) {
  const MutexLock lock(mutex_);
  for (const Json& run : json.at("runs")) runs_.push_back({FromHex(run.at(0)), run.at(1)});
  for (const Json& writer : json.at("writers"))
    writers_[FromHex(writer.at(0))] = {writer.at(1), writer.at(2)};
  for (const Json& entry : json.value("open_writes", Json::array())) {
    const SharedWrite write = DecodeSharedWrite(entry);
    open_writes_[write.writer] = write;
  }
  if (json.contains("witness")) witness_ = DecodeSharedWrite(json["witness"]);
  forgotten_through_ = json.at("forgotten_through");
  groups_ = json.value("groups", Groups());
}

}  // namespace sparsekv
