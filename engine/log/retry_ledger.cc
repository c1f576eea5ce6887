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
  if (!partial_writes_.empty()) partial_writes_.erase(origin.writer);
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
  const auto is_forgotten = [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !writers_.contains(entry.first);
  };
  std::erase_if(open_writes_, is_forgotten);
  std::erase_if(partial_writes_, is_forgotten);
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
  if (last != writers_.end() && last->second.torn && origin.sequence == last->second.sequence)
    return Aborted("the write had reached only some servers when the cluster was resized");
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

void RetryLedger::CloseOpenWrites(const Sequences& partial) {
  const MutexLock lock(mutex_);
  for (const auto& [writer, write] : std::exchange(open_writes_, {})) {
    if (partial.contains(writer)) partial_writes_[writer] = write;
  }
}

void RetryLedger::ForgetOpenWrites() {
  const MutexLock lock(mutex_);
  partial_writes_.clear();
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
  for (const auto& [writer, last] : writers_) {
    writers.push_back({Hex(writer), last.sequence, last.position});
    if (last.torn) writers.back().push_back("torn");
  }
  const auto encode = [](const auto& writes) {
    Json list = Json::array();
    for (const auto& [writer, write] : writes) list.push_back(Encode(write));
    return list;
  };
  return {{"runs", std::move(runs)},
          {"writers", std::move(writers)},
          {"open_writes", encode(open_writes_)},
          {"partial_writes", encode(partial_writes_)},
          {"witness", Encode(witness_)},
          {"forgotten_through", forgotten_through_},
          {"groups", groups_}};
}

void RetryLedger::Import(const Json& json) {
  const MutexLock lock(mutex_);
  for (const Json& run : json.at("runs")) runs_.push_back({FromHex(run.at(0)), run.at(1)});
  for (const Json& writer : json.at("writers"))
    writers_[FromHex(writer.at(0))] = {writer.at(1), writer.at(2), writer.size() > 3};
  const auto decode = [&](const char* field, auto& writes) {
    for (const Json& entry : json.value(field, Json::array())) {
      const SharedWrite write = DecodeSharedWrite(entry);
      writes[write.writer] = write;
    }
  };
  decode("open_writes", open_writes_);
  decode("partial_writes", partial_writes_);
  if (json.contains("witness")) witness_ = DecodeSharedWrite(json["witness"]);
  forgotten_through_ = json.at("forgotten_through");
  groups_ = json.value("groups", Groups());
}

Json RetryLedger::Merge(std::span<const Json> exports) {
  struct Latest {
    uint64_t sequence = 0;
    uint32_t servers = 0;  // How many have it.
    bool torn = false;
  };
  std::map<std::string, Latest> writers;
  bool forgot_some = false;
  for (const Json& ledger : exports) {
    forgot_some |= ledger.at("forgotten_through") != 0;
    for (const Json& writer : ledger.at("writers")) {
      Latest& latest = writers[writer.at(0).get<std::string>()];
      const uint64_t sequence = writer.at(1);
      if (sequence > latest.sequence) latest = {sequence};
      if (sequence == latest.sequence) latest = {sequence, latest.servers + 1, writer.size() > 3};
    }
  }
  for (const Json& ledger : exports) {
    for (const Json& entry : ledger.at("partial_writes")) {
      const SharedWrite write = DecodeSharedWrite(entry);
      Latest& latest = writers[Hex(write.writer)];
      latest.torn |= latest.sequence == write.sequence && latest.servers < write.servers;
    }
  }
  Json list = Json::array();
  for (const auto& [writer, latest] : writers)
    list.push_back({writer, latest.sequence, latest.torn});
  // Members join server 0 first, so it knows the most.
  return {{"writers", std::move(list)},
          {"forgot_some", forgot_some},
          {"groups", exports[0].at("groups")}};
}

void RetryLedger::Adopt(const Json& merged) {
  const uint64_t position = Latest().position;
  const MutexLock lock(mutex_);
  for (const Json& writer : merged.at("writers"))
    writers_[FromHex(writer.at(0))] = {writer.at(1), position, writer.at(2)};
  if (merged.at("forgot_some")) forgotten_through_ = position;
  groups_ = merged.at("groups").get<Groups>();
}

bool RetryLedger::IsTorn(uint64_t writer) const {
  const MutexLock lock(mutex_);
  const auto found = writers_.find(writer);
  return found != writers_.end() && found->second.torn;
}

}  // namespace sparsekv
