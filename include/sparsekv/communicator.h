// Trains one store from several trainers, in the mode sync, async, half_async or geo. Link
// sparsekv::rpc.
#pragma once

#include <map>

#include "sparsekv/group.h"

namespace sparsekv {

// One trainer's view of the shared store.
//
// Call Start before pushing. The mode decides when pushes reach the store. Other writes, scans,
// saves and loads go straight to the store, and first flush this trainer's pending pushes, except
// in kSync, where those wait for Step. Pushes with different learning rates are never merged. Once
// a send or the group of trainers has failed, every later call returns that error until Stop.
class Communicator : public Store {
 public:
  enum class Mode : uint8_t {
    kSync,       // Step has the servers average all trainers' gradients, and apply them once.
    kAsync,      // Pushes are summed by key, and sent in the background.
    kHalfAsync,  // Step sends the sum of this trainer's threads, and waits for no other trainer.
    kGeo,  // Pushes train a local copy. Every few steps the servers get the trainers' mean change.
  };

  struct Options {
    Mode mode = Mode::kSync;
    // These three default to the values that Role::FromEnvironment finds.
    std::optional<uint32_t> rank = std::nullopt;
    std::optional<uint32_t> world_size = std::nullopt;
    std::optional<std::string> job = std::nullopt;
    // The longest wait for another trainer or thread. It defaults to the client's timeout, or to a
    // minute for a store in this process.
    std::optional<std::chrono::milliseconds> timeout = std::nullopt;
    // kSync and kHalfAsync: how many of this trainer's threads call Step for each step.
    uint32_t threads = 1;
    // kAsync: how many pushes to one variable may wait before the next one blocks.
    uint32_t queue_size = 4;
    // kGeo: how many steps pass between exchanges with the servers, and the size of the local copy
    // that forces an early exchange.
    uint32_t geo_steps = 8;
    uint64_t geo_memory_bytes = uint64_t{256} << 20;
  };

  using DenseValues = std::map<std::string, std::vector<float>>;

  // `store` is a LargeScaleKV or a Client. It must outlive the communicator, which never closes it.
  static absl::StatusOr<std::unique_ptr<Communicator>> Open(Store& store, const Options& options);

  // Joins the group of trainers, without waiting for the others. If that replaces an earlier group,
  // the store refuses the earlier group's writes from then on.
  virtual absl::Status Start() = 0;
  // Flushes and leaves the group. The other trainers continue. It returns an earlier failure only
  // if no other call has returned it.
  virtual absl::Status Stop() = 0;
  // Stops without flushing, and gives the other trainers an error with this reason.
  virtual void Abort(std::string_view reason) = 0;
  virtual bool IsRunning() const = 0;

  // Call it after each batch's pushes. Mode says what it does.
  virtual absl::Status Step() = 0;
  // For a thread that has run out of data: Step waits for one thread fewer.
  virtual absl::Status FinishThread() = 0;
  // Returns once the pushes so far are applied. In kSync, flushing pending pushes takes a step
  // together with the other trainers.
  virtual absl::Status Flush() = 0;

  // The group of trainers, for messages and collectives. To leave it, call the communicator's Stop
  // or Abort rather than the group's Leave or Abort.
  virtual absl::StatusOr<std::shared_ptr<Group>> Trainers() = 0;
  // With the defaults filled in.
  virtual const Options& options() const = 0;

  // Every trainer calls it. Rank 0 assigns its values to these dense variables, and all get them.
  absl::Status InitParams(DenseValues& values);
  // Both return every dense variable as this trainer sees it. Recv flushes first, so in kGeo its
  // result includes the other trainers' changes.
  absl::StatusOr<DenseValues> PullDense();
  absl::StatusOr<DenseValues> Recv();
  // Assigns the rows of `matrix` to the keys 0, 1, 2...
  absl::Status PushSparseParam(std::string_view name, std::span<const float> matrix);
};

}  // namespace sparsekv
