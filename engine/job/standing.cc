#include "engine/job/standing.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/hash.h"

namespace sparsekv {
namespace {

// How many of a server's runs we keep a receipt for. One is not enough, since a reply from before a
// restart can arrive after a reply from the new run.
constexpr size_t kKeptRuns = 3;

}  // namespace

bool Standing::unsynced() const {
  return std::ranges::count(changes.open, cluster().last_change) != 0;
}

Standing StandingOf(StoreState& state, const OpenChanges& changes, const Evidence& evidence) {
  const RetryLedger& ledger = state.commit_order().ledger();
  // The stamp is read first. Should a change come in between, the client's view is stale at once.
  Standing standing{.run = state.commit_order().run(),
                    .position = ledger.Latest().position,
                    .catalog_stamp = state.catalog().stamp(),
                    .variables = state.catalog().size(),
                    .changes = changes.Describe(),
                    .witness = ledger.Witness()};
  standing.changes.cluster.shares.clear();
  for (const Receipt receipt : evidence.receipts)
    standing.lacks_receipt |= !ledger.CheckReceipt(receipt).ok();
  for (const auto& [writer, sequence] : evidence.witnesses)
    standing.lacks_witness |= ledger.Lacks(writer, sequence);
  return standing;
}

bool InStep(std::span<const Standing> servers) {
  return std::ranges::all_of(servers, [&](const Standing& server) {
    return server.cluster().HasSameHistory(servers[0].cluster()) && !server.unsynced();
  });
}

Json Encode(const Standing& standing) {
  return {{"run", standing.run},
          {"position", standing.position},
          {"catalog_stamp", standing.catalog_stamp},
          {"variables", standing.variables},
          {"exempt", standing.exempt},
          {"began_blank", standing.began_blank},
          {"cluster", Encode(standing.cluster())},
          {"open", standing.changes.open},
          {"promised", standing.changes.promised},
          {"witness", Encode(standing.witness)},
          {"lacks_receipt", standing.lacks_receipt},
          {"lacks_witness", standing.lacks_witness},
          {"stands_in", standing.stands_in}};
}

Standing DecodeStanding(const Json& json) {
  return {json.at("run"),
          json.at("position"),
          json.at("catalog_stamp"),
          json.at("variables"),
          json.at("exempt"),
          json.at("began_blank"),
          {DecodeCluster(json.at("cluster")), json.at("open"), json.at("promised")},
          DecodeSharedWrite(json.at("witness")),
          json.at("lacks_receipt"),
          json.at("lacks_witness"),
          json.at("stands_in")};
}

StatusOr<Standing> ParseStanding(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  Standing standing;
  RETURN_IF_ERROR(CatchBadJson([&] {
    standing = DecodeStanding(json);
    return OkStatus();
  }));
  return standing;
}

void Receipts::Keep(Receipt receipt, std::optional<bool> without_etcd) {
  const MutexLock lock(mutex_);
  if (without_etcd && (*without_etcd || receipt.position >= known_position_))
    latest_without_etcd_ = *without_etcd;
  known_position_ = std::max(known_position_, receipt.position);
  if (const auto kept = std::ranges::find(receipts_, receipt.run, &Receipt::run);
      kept != receipts_.end()) {
    kept->position = std::max(kept->position, receipt.position);
    return;
  }
  receipts_.push_back(receipt);
  if (receipts_.size() > kKeptRuns) receipts_.erase(receipts_.begin());
}

std::vector<Receipt> Receipts::All() const {
  const MutexLock lock(mutex_);
  return receipts_;
}

uint64_t Receipts::known_position() const {
  const MutexLock lock(mutex_);
  return known_position_;
}

bool Receipts::MayPostdate(uint64_t epoch) {
  const MutexLock lock(mutex_);
  if (!missed_in_epoch_) missed_in_epoch_ = epoch;
  return latest_without_etcd_ && missed_in_epoch_ == epoch;
}

std::shared_ptr<const KnownSchema> View::FindSchema(std::string_view name) const {
  const MutexLock lock(mutex_);
  const auto found = schemas_.find(name);
  return found == schemas_.end() ? nullptr : found->second;
}

void View::KeepSchema(std::string_view name, std::shared_ptr<const KnownSchema> schema) const {
  const MutexLock lock(mutex_);
  schemas_[std::string(name)] = std::move(schema);
}

}  // namespace sparsekv
