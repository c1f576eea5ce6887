#include "table/fence_cutter.h"

#include <rocksdb/options.h>
#include <rocksdb/sst_partitioner.h>

namespace sparsekv {
namespace {

// Serves one compaction, on one thread. It sees the keys in order.
class Partitioner final : public rocksdb::SstPartitioner {
 public:
  explicit Partitioner(std::vector<DiskPosition> fences) : fences_(std::move(fences)) {}
  const char* Name() const override { return "SparsekvFenceCutter"; }

  rocksdb::PartitionerResult ShouldPartition(const rocksdb::PartitionerRequest& request) override {
    const DiskPosition position = DiskKey::PositionOf(request.current_user_key->data());
    const size_t passed_before = passed_;
    while (passed_ < fences_.size() && fences_[passed_] <= position) ++passed_;
    const bool crossed = passed_ != passed_before && !request.prev_user_key->empty() &&
                         DiskKey::PositionOf(request.prev_user_key->data()) < fences_[passed_ - 1];
    return crossed ? rocksdb::kRequired : rocksdb::kNotRequired;
  }
  bool CanDoTrivialMove(const rocksdb::Slice& /*first*/, const rocksdb::Slice& /*last*/) override {
    return true;
  }

 private:
  const std::vector<DiskPosition> fences_;
  size_t passed_ = 0;
};

class Factory final : public rocksdb::SstPartitionerFactory {
 public:
  explicit Factory(const FenceCutter& cutter) : cutter_(cutter) {}
  const char* Name() const override { return "SparsekvFenceCutterFactory"; }

  std::unique_ptr<rocksdb::SstPartitioner> CreatePartitioner(
      const rocksdb::SstPartitioner::Context& /*context*/) const override {
    return std::make_unique<Partitioner>(cutter_.fences());
  }

 private:
  const FenceCutter& cutter_;
};

}  // namespace

void FenceCutter::Install(rocksdb::Options& options) const {
  options.sst_partitioner_factory = std::make_shared<Factory>(*this);
}

void FenceCutter::Set(std::vector<DiskPosition> fences) {
  const MutexLock lock(mutex_);
  fences_ = std::move(fences);
}

std::vector<DiskPosition> FenceCutter::fences() const {
  const MutexLock lock(mutex_);
  return fences_;
}

}  // namespace sparsekv
