#pragma once

#include <map>

#include "sparsekv/group.h"

namespace sparsekv {

// One trainer's view of a store that several train. Link sparsekv::rpc.
//
// Pushes follow the mode, and need Start. Other writes, scans, saves and loads go straight to the
// store, after this trainer's waiting pushes; in kSync those keep waiting for their step. Pushes
// with different rates are never merged. A failure to send, or of the group of trainers, is the
// error of every later call until Stop.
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
    // These default to the environment's. See Role.
    std::optional<uint32_t> rank = std::nullopt;
    std::optional<uint32_t> world_size = std::nullopt;
    std::optional<std::string> job = std::nullopt;
    // The longest wait for another trainer or thread. It defaults to a client's own, or a minute.
    std::optional<std::chrono::milliseconds> timeout = std::nullopt;
    // kSync and kHalfAsync: how many threads meet in Step.
    uint32_t threads = 1;
    // kAsync: how many pushes to one variable may wait before the next one blocks.
    uint32_t queue_size = 4;
    // kGeo: the steps between exchanges, and the size of the copy that forces an early one.
    uint32_t geo_steps = 8;
    uint64_t geo_memory_bytes = uint64_t{256} << 20;
  };

  using DenseValues = std::map<std::string, std::vector<float>>;

  // `store` is a LargeScaleKV or a Client. It must outlive the communicator, which never closes it.
  static absl::StatusOr<std::unique_ptr<Communicator>> Open(Store& store, const Options& options);

  // Joins the trainers, without waiting for them. The old group's writes are refused from then on.
  virtual absl::Status Start() = 0;
  // Flushes and leaves, and the other trainers go on. Reports a failure that no call has reported.
  virtual absl::Status Stop() = 0;
  // Stops without flushing, and gives the other trainers an error with this reason.
  virtual void Abort(std::string_view reason) = 0;
  virtual bool IsRunning() const = 0;

  // Ends a batch.
  virtual absl::Status Step() = 0;
  // For a thread that has run out of data: Step waits for one thread fewer.
  virtual absl::Status FinishThread() = 0;
  // Returns once the pushes so far are applied. In kSync, if there are any, that is a step.
  virtual absl::Status Flush() = 0;

  // The trainers, for messages and collectives. Use Stop and Abort here, and not its own.
  virtual absl::StatusOr<std::shared_ptr<Group>> Trainers() = 0;
  // With the defaults filled in.
  virtual const Options& options() const = 0;

  // Every trainer calls it. Rank 0 assigns its values to these dense variables, and all get them.
  absl::Status InitParams(DenseValues& values);
  // Every dense variable, as this trainer sees it. Recv flushes first, so that in kGeo it has the
  // other trainers' changes too.
  absl::StatusOr<DenseValues> PullDense();
  absl::StatusOr<DenseValues> Recv();
  // Assigns the rows of `matrix` to the keys 0, 1, 2...
  absl::Status PushSparseParam(std::string_view name, std::span<const float> matrix);
};

}  // namespace sparsekv
