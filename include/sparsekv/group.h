// Collectives and messages among processes or threads that share a store. Link sparsekv::rpc.
#pragma once

#include <chrono>
#include <memory>

#include "sparsekv/store.h"

namespace sparsekv {

inline constexpr uint32_t kMaxGroupSize = 4096;
inline constexpr size_t kMaxGroupMessageBytes = size_t{16} << 20;

struct Message {
  uint32_t sender = 0;
  int64_t tag = 0;
  std::string data;
};

enum class Reduction : uint8_t { kSum, kMin, kMax };

// One member's handle to a group. The members communicate through the store's first server.
//
// A member that leaves is no longer waited for. If a member aborts, stops sending heartbeats, or
// keeps the others waiting past the timeout, the group fails, and every later call returns an error
// that names the member. A store has one group of each name, so a new group replaces the old.
// Thread-safe.
class Group {
 public:
  struct Options {
    // The library uses "trainers", "workers", "servers", "all", "train", "federation" and names
    // that begin with "pipeline". It may come to use any that begins with "sparsekv.".
    std::string name = "group";
    // Members of different jobs are never in one group. Among members with the same job name, a new
    // group begins when someone joins a group that is full or has failed.
    std::string job = {};
    uint32_t rank = 0;
    uint32_t size = 1;
    std::chrono::milliseconds timeout = std::chrono::seconds(60);
  };
  // Replaces the group's timeout for one call.
  using Timeout = std::optional<std::chrono::milliseconds>;

  // Does not wait for the others. `store` is a LargeScaleKV or a Client, and must outlive the
  // group.
  static absl::StatusOr<std::unique_ptr<Group>> Join(Store& store, const Options& options);

  // Calls Leave.
  virtual ~Group() = default;

  // Every member makes these calls in the same order. AllGather returns each rank's data, or
  // nothing for one that has left. AllReduce works in rank order, so all get the same bits.
  virtual absl::StatusOr<std::vector<std::optional<std::string>>> AllGather(std::string_view data,
                                                                            Timeout timeout) = 0;
  absl::Status Barrier(Timeout timeout = {}) { return AllGather("", timeout).status(); }
  absl::Status AllReduce(std::span<double> values, Reduction reduction, Timeout timeout = {});

  // One sender's messages arrive once and in order. They wait in the server's memory, so those not
  // yet received are lost if it restarts. A timeout in either call does not fail the group.
  virtual absl::Status Send(uint32_t rank, int64_t tag, std::string_view data) = 0;
  virtual absl::StatusOr<Message> Receive(Timeout timeout) = 0;

  virtual absl::Status Leave() = 0;
  // Leaves, and fails the group with this reason.
  virtual void Abort(std::string_view reason) = 0;
  // Why the group has failed, if this member has heard that it has.
  virtual absl::Status failure() const = 0;
};

}  // namespace sparsekv
