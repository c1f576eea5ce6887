#include "table/prefetcher.h"

namespace sparsekv {
namespace {

constexpr double kHeldShare = 0.25;
constexpr size_t kMaxWaitingKeys = size_t{1} << 21;

}  // namespace

Prefetcher::~Prefetcher() {
  closing_ = true;
  workers_.reset();
  ReleaseOlderThan({});
}

void Prefetcher::Add(const std::shared_ptr<Table>& table, std::span<const Key> keys) {
  if (!table->spilled()) return;
  if (waiting_keys_.fetch_add(keys.size()) + keys.size() > kMaxWaitingKeys) {
    waiting_keys_ -= keys.size();
    return;
  }
  auto task = [this, weak = std::weak_ptr(table),
               wanted = std::vector(keys.begin(), keys.end())]() mutable {
    waiting_keys_ -= wanted.size();
    const std::shared_ptr<Table> alive = weak.lock();
    // Errors are ignored: the pull that follows will meet them again and report them.
    if (alive && !closing_) Fetch(alive, std::move(wanted)).IgnoreError();
  };
  if (!workers_->TrySubmit(std::move(task))) waiting_keys_ -= keys.size();
}

Status Prefetcher::Fetch(const std::shared_ptr<Table>& table, std::vector<Key> keys) {
  const size_t most_rows = tiers_.RecordsWithin(kHeldShare, table->record_bytes() + sizeof(Entry));
  ASSIGN_OR_RETURN(KeyBatch batch, KeyBatch::Group(keys, tiers_.routes()));
  batch.MergeRepeats();
  // Grouping the distinct keys again gives a batch with no spare memory.
  keys.resize(std::min(batch.entries().size(), most_rows));
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = batch.entries()[i].key;
  if (keys.empty()) return OkStatus();
  ASSIGN_OR_RETURN(batch, KeyBatch::Group(keys, tiers_.routes()));

  const size_t portions = DivideRoundingUp(keys.size() * kPortions, most_rows);
  TakePortions(portions);
  Status status = closing_ ? absl::CancelledError("") : tiers_.WaitForRoom();
  if (status.ok()) status = table->Hold(batch, PinFor::kRead);
  const MutexLock lock(mutex_);
  if (status.ok()) {
    tiers_.pool().Charge(batch.entries().size_bytes());
    held_.push_back({table, std::move(batch), portions, Clock::now()});
  } else {
    portions_taken_ -= portions;
  }
  changed_.notify_all();
  return status;
}

void Prefetcher::TakePortions(size_t portions) {
  MutexLock lock(mutex_);
  while (portions_taken_ + portions > kPortions) {
    if (held_.empty()) {
      changed_.wait(lock);  // Other threads have the portions, and each will soon be done.
    } else {
      ReleaseOldest(lock);
    }
  }
  portions_taken_ += portions;
}

void Prefetcher::ReleaseOldest(MutexLock& lock) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const Held oldest = std::move(held_.front());
  held_.pop_front();
  lock.unlock();
  if (const std::shared_ptr<Table> table = oldest.table.lock()) table->Release(oldest.batch);
  tiers_.pool().Refund(oldest.batch.entries().size_bytes());
  lock.lock();
  portions_taken_ -= oldest.portions;
  changed_.notify_all();
}

void Prefetcher::ReleaseOlderThan(Clock::duration age) {
  MutexLock lock(mutex_);
  while (!held_.empty() && held_.front().since + age <= Clock::now()) ReleaseOldest(lock);
}

}  // namespace sparsekv
