// One server's rules for taking part in a share: when it may take over, whom a primary waits for,
// and when a primary may answer. It has no threads, clock, sockets or files, so that a simulator
// can run it through very many histories. docs/architecture.md says why the rules are safe.
#pragma once

#include <chrono>

#include "rpc/replica/placement.h"

namespace sparsekv {

// Not thread-safe.
class Membership {
 public:
  // Since any fixed instant. The servers' clocks need only run at about the same rate.
  using Time = std::chrono::nanoseconds;

  static constexpr std::chrono::milliseconds kPingInterval{100};
  // A primary may answer for this long after it sent a ping that its backups have accepted.
  static constexpr std::chrono::milliseconds kLease{300};
  // A server that has been silent for this long counts as lost.
  static constexpr std::chrono::milliseconds kSilence{2000};
  // A primary that has heard from neither etcd nor a server outside its share for this long stops
  // answering, since a user may have given its share to a stand-in.
  static constexpr std::chrono::milliseconds kIsolation{5000};

  // The simulator turns each off in turn, to prove that it would notice.
  struct Rules {
    bool refuse_older_terms = true;
    bool record_removal_first = true;
    bool promote_only_in_sync = true;
    bool wait_out_lease = true;
    bool await_before_admitting = true;
    bool distrust_after_reboot = true;
    bool sync_before_dropping = true;
  };

  // What the server's data directory had when the server started.
  struct Start {
    std::optional<uint32_t> rows_of;
    bool intact = false;
  };

  // `map` is the one that registered this start of the server.
  Membership(ServerId self, ClusterMap map, Start start, Time now, Rules rules);

  // Call it several times a second, so that the server can tell its own pauses from others'.
  void Tick(Time now);

  // The map.

  // Takes a map that etcd has had. It ignores one that is not newer.
  void Learn(ClusterMap map, Time now);
  const ClusterMap& map() const { return map_; }
  // map() was etcd's at some time after this.
  void NoteEtcdRead(Time asked_at) { etcd_read_at_ = asked_at; }
  bool LacksEtcd(Time now) const { return now >= etcd_read_at_ + kIsolation; }
  // A primary asks these servers, which are outside its share, for their maps. Any one will do.
  std::vector<ServerId> Witnesses() const;
  void NoteWitness(const ClusterMap& its_map, Time asked_at);
  // A change to make in etcd, on condition that map() is still the latest there.
  std::optional<ClusterMap> Propose(Time now) const;

  ServerId self() const { return self_; }
  std::optional<uint32_t> share() const { return share_; }
  bool is_in_sync() const { return share_ && Contains(own().in_sync, self_); }
  bool intact() const { return intact_; }
  // Whether the server does all that its role asks, so that another may be stopped next.
  bool IsReady() const;
  // For a client that wants to load a save. The wish lapses after a few seconds.
  void AskToStandIn(uint32_t share, Time now);

  // Resizes. A primary has the map drop any resize but that of the job which it is running.

  // Returns false if another job is running.
  bool BeginResizeJob(uint64_t job);
  void EndResizeJob() { resize_job_ = 0; }
  // From now on the primary must answer nothing, since the new shares will lack its later writes.
  // That lasts until the map no longer has the job's resize. Returns false if it already does not.
  bool Seal();
  // The job whose resize has sealed this primary, or 0.
  uint64_t sealed_for() const { return sealed_for_; }
  // After the map has got a new layout, no store counts until this call. `built` is the share whose
  // store the server has built and opened, and `end` its log's end.
  void NoteSwitched(uint64_t layout, std::optional<uint32_t> built, uint64_t end);

  // Pings.

  std::vector<ServerId> PeersToPing() const;
  // Whether this is a primary that waits for its peers' answers, so that pings should come sooner.
  bool IsEagerForPings(Time now) const;
  ServerReport Report() const;
  ServerReport Answer(const ServerReport& ping, Time now);
  void NoteReply(const ServerReport& reply, Time sent_at, Time now);
  // Nothing listens at the peer's address, or another server does.
  void NoteGone(ServerId peer);

  // The local store.

  // The share whose store should be opened as a backup now.
  std::optional<uint32_t> ShareToOpen() const;
  // Whether the server may start that share with no rows.
  bool MayStartBlank() const;
  // `has_rows` is false only for the blank store of a stand-in.
  void NoteOpened(uint32_t share, uint64_t end, bool has_rows = true);
  bool is_open() const { return open_; }
  // The share has dropped this copy only because it has enough others, so its rows can go.
  bool is_surplus() const { return surplus_ && !share_ && rows_of_; }
  void NoteClosed();
  // Call it before any of the log is deleted.
  void NoteDiscarding();
  // Whether the log should be synced now. A write that two copies have acknowledged must not be
  // left to one copy's page cache, so a primary drops a copy only once those writes are on its own
  // disk.
  bool WantsSync() const { return open_ && dropping_ && synced_ < end_; }
  void NoteSynced(uint64_t position);
  void NoteLagging(bool lagging) { lagging_ = lagging; }

  // As a backup.

  bool Follows(ServerId primary, uint64_t term) const;
  // Records may be appended between these two calls, if the first returns true.
  bool BeginAppend(ServerId primary, uint64_t term);
  void EndAppend(uint64_t end);

  // As a primary. A reign lasts from Begin until the server loses the role, and its number is never
  // 0. After a reign, the store must be opened again.

  bool MayBegin(Time now) const;
  void Begin();
  uint64_t reign() const { return reign_; }
  uint64_t term() const { return share_ ? own().term : 0; }
  // The servers to send the log to.
  std::vector<ServerId> Followers() const;
  bool Awaits(ServerId follower) const;
  // Call it before a record is sent or acknowledged.
  void NoteLogged(uint64_t end);
  // The follower's log is the start of this server's, and reaches this position.
  void NoteCopied(ServerId follower, uint64_t position);
  // The follower is close enough behind that writes can wait for it.
  void NoteCaughtUp(ServerId follower);
  void NoteUnfit(ServerId follower, std::string why);
  // A write may be acknowledged once it is within copied(), while the server has the lease.
  uint64_t copied() const { return copied_; }
  bool HasLease(Time now) const;
  // How many records the furthest follower lacks.
  uint64_t FollowersLag() const;

  bool standing_in() const { return reign_ != 0 && own().stand_in == self_; }
  void AskToClaim(uint64_t catalog_version) { claim_at_ = catalog_version; }
  // The blank store of a stand-in counts as the share's rows only after the claim, and this call.
  void NoteRowsRecorded() { rows_of_ = switching_ ? std::nullopt : share_; }
  bool has_rows() const { return share_ && rows_of_ == share_; }

 private:
  using Share = ClusterMap::Share;
  using Stage = ServerReport::Stage;

  // What is known of another server, within one term.
  struct Peer {
    std::string address;
    Time useful_at;  // When it last showed that it does its part, or when we began to wait.
    std::optional<ServerReport> report;
    Time reported_at{};
    bool gone = false;
    std::string unfit;
    Time lease_end{};
    uint64_t copied = 0;
    bool admitting = false;  // It is syncing, and writes already wait for it.
  };

  const Share& own() const { return map_.shares[*share_]; }
  bool is_primary() const { return share_ && own().primary == self_; }
  // Another process has since started on a copy of this server's directory.
  bool is_superseded() const;
  void EnterLayout(Time now);
  void EnterTerm(Time now);
  bool IsIsolated(Time now) const;
  void UpdatePeers(Time now);
  void Hear(const ServerReport& report, Time now);
  // Null unless the peer has reported with an open store in this term.
  const ServerReport* OpenReport(ServerId peer) const;
  // Why the peer counts as lost, or empty.
  std::string Complaint(ServerId peer, Time now) const;
  void InferIntact();
  void Advance();

  bool WantsToDrop(Time now) const;
  bool ShouldTakeOver(Time now) const;
  // Whether the share's copies can neither serve nor agree on a primary. Nothing while unknown.
  std::optional<bool> IsLost(uint32_t share, Time now) const;
  bool ProposeAsPrimary(ClusterMap& next, Time now) const;
  bool ProposeAsStandIn(ClusterMap& next, Time now) const;
  bool ProposeAsSpare(ClusterMap& next, Time now) const;

  const ServerId self_;
  const Rules rules_;
  ClusterMap map_;
  ClusterMap::Server entry_;  // To put back, should the map forget this server.
  std::optional<uint32_t> share_;
  std::map<ServerId, Peer> peers_;
  Time ticked_at_;
  Time etcd_read_at_;
  std::optional<Time> witnessed_at_;
  // The epoch of a witness's map in which this share has another primary, or a stand-in.
  uint64_t challenged_in_ = 0;

  uint64_t resize_job_ = 0;
  uint64_t sealed_for_ = 0;
  bool switching_ = false;  // See NoteSwitched.
  bool surplus_ = false;

  std::optional<uint32_t> rows_of_;
  bool open_ = false;
  bool lagging_ = false;
  bool intact_ = false;
  uint64_t end_ = 0;
  uint64_t synced_ = 0;
  // This primary may have asked etcd to drop a copy in sync. Until the map changes, it acknowledges
  // only what is synced.
  bool dropping_ = false;

  // The log is intact once it reaches this position.
  std::optional<uint64_t> intact_at_;
  std::optional<uint64_t> appending_term_;
  bool appended_in_term_ = false;
  // When the last lease was granted. An earlier run of this server may have granted one just before
  // this one started.
  Time granted_at_;

  uint64_t reign_ = 0;
  uint64_t reigns_ = 0;
  uint64_t end_at_begin_ = 0;
  uint64_t copied_ = 0;
  std::optional<uint64_t> claim_at_;
  Time stand_in_since_{};

  std::optional<uint32_t> asked_share_;
  Time asked_at_{};
  // A server that keeps losing its place waits longer and longer, which gives other spares a turn.
  Time dropped_at_{};
  Time rest_{};
};

}  // namespace sparsekv
