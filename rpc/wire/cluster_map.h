// Which servers have which share, in a cluster under etcd, and what each server says about itself.
// docs/formats/cluster-map.md describes the map as etcd holds it.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "base/status.h"

namespace sparsekv {

// Random, and kept in the server's data directory. 0 stands for none.
using ServerId = uint64_t;

inline constexpr uint32_t kMaxCopies = 5;

inline bool Contains(const std::vector<ServerId>& servers, ServerId server) {
  return std::ranges::find(servers, server) != servers.end();
}

struct ClusterMap {
  enum class Drain : uint8_t {
    kNone,
    kWanted,  // It takes no new place, and a spare may join its share to replace it.
    kDue,     // The share's other copies go on without it.
  };

  struct Server {
    std::string address;
    std::string zone;
    uint64_t joined = 0;    // The map's epoch when the server last started.
    bool replaced = false;  // A server with an empty directory has since taken its address.
    std::string dropped;    // Why it last lost its place, until it is in sync again.
    Drain drain = Drain::kNone;
  };

  struct Share {
    uint64_t term = 0;  // Rises whenever a server becomes the primary.
    ServerId primary = 0;
    // The primary acknowledges only what all of these have. It is one of them.
    std::vector<ServerId> in_sync;
    std::vector<ServerId> syncing;  // They have a place, and are still catching up.
    ServerId stand_in = 0;          // See Backups::standing_in.
    // The catalog's version when a stand-in last claimed the share. Its rows count as lost until a
    // load or an accepted loss has moved the catalog on.
    std::optional<uint64_t> lost_at;

    std::vector<ServerId> members() const;
    // The server that clients should call, or 0.
    ServerId contact() const;
  };

  // A resize that is under way. `shares` stays the truth until it is committed.
  struct Resize {
    uint64_t layout = 0;  // The map's epoch when it began.
    uint64_t job = 0;
    uint32_t copies = 1;
    uint64_t terms = 0;  // The sum of the shares' terms when it began.
    // For each new share, the servers that build its store. The first will be its primary.
    std::vector<std::vector<ServerId>> builders;

    std::optional<uint32_t> ShareOf(ServerId builder) const;
  };

  uint64_t id = 0;  // Random.
  std::string name;
  uint64_t epoch = 0;  // Rises by one with each change.
  uint32_t copies = 1;
  std::string vector_target;  // Every server computes with this one, and so gets the same bits.
  // The first server brought rows. So a share's first server must too.
  bool adopted = false;
  std::vector<Share> shares;
  std::map<ServerId, Server> servers;
  // Tells one division of the keys from another. It is that of the last resize, or 0.
  uint64_t layout = 0;
  std::optional<Resize> resize;

  // The share of which the server is a member or the stand-in.
  std::optional<uint32_t> ShareOf(ServerId server) const;
  // Those of the servers that are not being drained.
  std::vector<ServerId> Staying(std::vector<ServerId> some) const;
  // Whether every copy in sync has been replaced by an empty server.
  bool IsErased(uint32_t share) const;
  // Says what a share has or lacks, for an error about a share that does not answer.
  std::string DescribeOutage(uint32_t share) const;

  std::string Encode() const;
  static StatusOr<ClusterMap> Decode(std::string_view text);
};

struct ServerReport {
  enum class Stage : uint8_t {
    kClosed,   // It cannot take the share's log records, or become its primary.
    kOpen,     // It can.
    kServing,  // It is the primary.
  };

  ServerId id = 0;
  // Of the latest map that the server knows.
  uint64_t epoch = 0;
  std::optional<uint32_t> share;
  uint64_t term = 0;  // It takes nothing more from the primaries of earlier terms.

  Stage stage = Stage::kClosed;
  std::optional<uint32_t> rows_of;  // The share whose rows its directory has, however old.
  uint64_t end = 0;                 // The position of its last log record.
  bool intact = false;              // Its log has every write that the share has acknowledged.
  bool lagging = false;             // It has many records left to apply.
  bool standing_in = false;
  std::vector<ServerId> awaited;  // Of a primary: the backups that its writes wait for.
  bool grants_lease = false;      // In the reply to a primary's ping.
  std::string problem;            // Why its store is closed, if that is due to an error.

  std::string Encode() const;
  static StatusOr<ServerReport> Decode(std::string_view text);
};

}  // namespace sparsekv
