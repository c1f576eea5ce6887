#include "tools/train/batches.h"

#include <algorithm>

#include "base/prefetch.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxShuffledFeatures = size_t{1} << 26;

}  // namespace

Status ShuffleBuffer::Add(Example& example, Sink sink) {
  if (held_.size() < capacity_ && features_ < kMaxShuffledFeatures) {
    features_ += held_.emplace_back(example).features.size();
    return OkStatus();
  }
  if (held_.empty()) return sink(example);
  std::swap(example, held_[next_ ? *next_ : random_() % held_.size()]);
  // Choose one step ahead, so that the cache miss overlaps with reading the next line.
  next_ = random_() % held_.size();
  PrefetchBytes(&held_[*next_], sizeof(Example));
  return sink(example);
}

Status ShuffleBuffer::Drain(Sink sink) {
  std::ranges::shuffle(held_, random_);
  for (Example& example : held_) RETURN_IF_ERROR(sink(example));
  return OkStatus();
}

Status Batcher::Add(Example& example) {
  std::swap(batch_[filled_++], example);
  return filled_ == batch_.size() ? Flush() : OkStatus();
}

Status Batcher::Flush() {
  return filled_ == 0 ? OkStatus() : use_(std::span(batch_).first(std::exchange(filled_, 0)));
}

BatchWorkers::BatchWorkers(size_t count, std::function<Status(size_t, Batch)> work,
                           std::function<Status(const Status&)> done)
    : work_(std::move(work)), done_(std::move(done)) {
  for (size_t worker = 0; count > 1 && worker < count; ++worker)
    threads_.emplace_back([this, worker] { Work(worker); });
}

Status BatchWorkers::Add(Batch batch) {
  if (threads_.empty()) return work_(0, batch);
  MutexLock lock(mutex_);
  std::vector<Example> copy;
  if (!spent_.empty()) {
    copy = std::move(spent_.back());
    spent_.pop_back();
  }
  lock.unlock();
  copy.assign(batch.begin(), batch.end());
  lock.lock();
  while (queue_.size() >= 2 * threads_.size() && failure_.ok()) changed_.wait(lock);
  queue_.push_back(std::move(copy));
  changed_.notify_all();
  return failure_;
}

void BatchWorkers::Work(size_t worker) {
  MutexLock lock(mutex_);
  for (;;) {
    while (queue_.empty() && !finished_ && failure_.ok()) changed_.wait(lock);
    if (queue_.empty() || !failure_.ok()) break;
    std::vector<Example> batch = std::move(queue_.front());
    queue_.pop_front();
    changed_.notify_all();
    lock.unlock();
    const Status worked = work_(worker, batch);
    lock.lock();
    failure_.Update(worked);
    changed_.notify_all();
    spent_.push_back(std::move(batch));
  }
  const Status failure = failure_;
  lock.unlock();
  const Status ended = done_(failure);
  lock.lock();
  failure_.Update(ended);
  changed_.notify_all();
}

Status BatchWorkers::Finish(const Status& feeding) {
  {
    const MutexLock lock(mutex_);
    finished_ = true;
    failure_.Update(feeding);
    changed_.notify_all();
  }
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  const MutexLock lock(mutex_);
  return failure_;
}

}  // namespace sparsekv
