#include "tests/rpc/replica/simulator.h"

#include <functional>
#include <random>
#include <set>

namespace sparsekv {
namespace {

using Time = Membership::Time;
using std::chrono::milliseconds;

constexpr milliseconds kFaultyTime{9'000};
constexpr milliseconds kHealingTime{30'000};

// A write's id, and the random id of the reign that logged it.
using Record = std::pair<uint64_t, uint64_t>;
using Records = std::vector<Record>;

bool Has(const Records& log, uint64_t write) {
  return std::ranges::find(log, write, &Record::first) != log.end();
}

struct Machine {
  std::string address;
  double clock_rate = 1;
  Time paused_until{};

  // On the disk.
  ServerId id = 0;
  bool has_store = false;
  Records log;
  size_t synced = 0;
  bool intact = false;

  // In the process. Its events carry its number, and die with it.
  uint64_t process = 0;
  std::optional<Membership> rules;
  uint64_t run = 0;
  bool busy = false;                      // It is opening its store, appending or syncing.
  std::map<uint64_t, size_t> unanswered;  // Writes, and the positions that they wait for.
};

class Simulation {
 public:
  Simulation(uint64_t seed, Membership::Rules rules) : random_(seed), rules_(rules) {
    etcd_ = {.id = 1, .copies = 2 + static_cast<uint32_t>(Below(2)), .shares = {{}}};
    machines_.resize(etcd_.copies + Below(2));
    for (size_t i = 0; i < machines_.size(); ++i) {
      machines_[i].address = fmt::format("h{}:1", i);
      machines_[i].clock_rate = 0.97 + 0.01 * static_cast<double>(Below(7));
      Start(machines_[i]);
    }
    for (size_t faults = 2 + Below(10); faults > 0; --faults)
      At(milliseconds(1000) + UpTo(kFaultyTime - milliseconds(1000)), [this] { Fault(); });
    Write();
  }

  History Run() {
    while (history_.violation.empty() && now_ < kFaultyTime + kHealingTime && !history_.healed) {
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
      CheckOnePrimary();
    }
    history_.terms = share().term;
    const auto survives = [&](ServerId id) { return Find(id) != nullptr; };
    history_.could_heal = std::ranges::all_of(share().in_sync, survives) ||
                          std::ranges::any_of(share().in_sync, [&](ServerId id) {
                            return survives(id) && Find(id)->intact;
                          });
    return history_;
  }

 private:
  // Events.

  uint64_t Below(uint64_t limit) { return random_() % limit; }
  Time UpTo(Time limit) { return Time(Below(limit.count())); }
  bool faulty() const { return now_ < kFaultyTime; }
  const ClusterMap::Share& share() const { return etcd_.shares[0]; }
  Time ClockOf(const Machine& machine) const {
    return std::chrono::duration_cast<Time>(now_ * machine.clock_rate);
  }
  Machine* Find(ServerId id) {
    const auto found = std::ranges::find(machines_, id, &Machine::id);
    return found == machines_.end() ? nullptr : &*found;
  }
  Machine& AtAddress(const std::string& address) {
    return *std::ranges::find(machines_, address, &Machine::address);
  }

  void At(Time delay, std::function<void()> event) {
    events_.emplace(now_ + delay, std::move(event));
  }

  // Runs the event in that process of the machine, once it is not paused.
  void In(Machine& machine, uint64_t process, Time delay, std::function<void()> event) {
    At(delay, [this, &machine, process, event = std::move(event)] {
      if (machine.process != process) return;
      if (now_ < machine.paused_until)
        return In(machine, process, machine.paused_until - now_ + UpTo(milliseconds(5)), event);
      event();
      if (machine.rules) React(machine);
    });
  }

  // A null machine is etcd. The message may be lost, late or repeated.
  void Send(const Machine* from, const Machine* to, const std::function<void()>& deliver) {
    if (faulty() && (now_ < blocked_until_[{from, to}] || Below(50) == 0)) return;
    const auto delay = [&] { return UpTo(milliseconds(faulty() && Below(40) == 0 ? 3000 : 10)); };
    At(delay(), deliver);
    if (faulty() && Below(50) == 0) At(delay(), deliver);
  }
  // A reply reaches only the process that asked.
  void Reply(const Machine* from, Machine& to, uint64_t process,
             const std::function<void()>& event) {
    Send(from, &to, [=, this, &to] { In(to, process, {}, event); });
  }

  // Faults.

  void Fault() {
    Machine* primary = Find(share().primary);
    Machine& victim =
        primary != nullptr && Below(2) == 0 ? *primary : machines_[Below(machines_.size())];
    const Machine* other = &machines_[Below(machines_.size())];
    const Time until = now_ + UpTo(milliseconds(5000));
    switch (Below(9)) {
      case 0:
        return Crash(victim);
      case 1:
        return Reboot(victim);
      case 2:
        for (Machine& machine : machines_) Reboot(machine);
        return;
      case 3:
        Crash(victim);
        victim.id = victim.synced = 0;
        victim.has_store = victim.intact = false;
        victim.log.clear();
        return;
      case 4:
        victim.paused_until = until;
        return;
      case 5:
        blocked_until_[{&victim, other}] = until;
        return;
      case 6:
        for (const Machine& each : machines_)
          blocked_until_[{&victim, &each}] = blocked_until_[{&each, &victim}] = until;
        [[fallthrough]];
      case 7:
        blocked_until_[{nullptr, &victim}] = until;
        return;
      default:
        for (const Machine& each : machines_) blocked_until_[{&each, nullptr}] = until;
    }
  }

  void Crash(Machine& machine) {
    machine.rules.reset();
    machine.busy = false;
    machine.unanswered.clear();
    machine.paused_until = {};
    In(machine, ++machine.process, UpTo(milliseconds(Below(2) == 0 ? 200 : 3000)),
       [this, &machine] { Start(machine); });
  }

  // No rule can keep a write that power cuts have taken from every copy in sync.
  void Reboot(Machine& machine) {
    Crash(machine);
    machine.intact = false;
    const size_t kept = machine.synced + Below(machine.log.size() - machine.synced + 1);
    const Records lost(machine.log.begin() + kept, machine.log.end());
    machine.log.resize(kept);
    for (const auto& [write, run] : lost) {
      const auto has_it = [&, id = write](ServerId server) {
        return Find(server) != nullptr && Has(Find(server)->log, id);
      };
      if (Contains(share().in_sync, machine.id) && std::ranges::none_of(share().in_sync, has_it))
        promised_.erase(write);
    }
  }

  // A server, as rpc/replica/replica.cc drives it.

  void Start(Machine& machine) {
    const bool is_blank = machine.id == 0;
    if (is_blank) machine.id = ++last_id_;
    Register(etcd_, machine.id, {.address = machine.address, .joined = ++etcd_.epoch}, is_blank)
        .IgnoreError();
    const std::optional<uint32_t> rows_of = machine.has_store ? std::optional(0U) : std::nullopt;
    if (!etcd_.ShareOf(machine.id)) TakePlace(etcd_, machine.id, rows_of);
    machine.rules.emplace(machine.id, etcd_, Membership::Start{rows_of, machine.intact},
                          ClockOf(machine), rules_);
    Tick(machine);
  }

  void Tick(Machine& machine) {
    Membership& rules = *machine.rules;
    rules.Tick(ClockOf(machine));
    // No user loads a save here, so the rule against isolation must not hide a fault in the others.
    rules.NoteEtcdRead(ClockOf(machine));
    if (Below(10) == 0) machine.synced = machine.log.size();
    for (const ServerId peer : rules.PeersToPing()) Ping(machine, peer);
    for (const ServerId follower : rules.Followers()) Ship(machine, follower);
    // The real primary finds a backup slow by the time that its records take.
    if (faulty() && !rules.Followers().empty() && Below(100) == 0)
      rules.NoteUnfit(rules.Followers()[0], "slow");
    AskEtcd(machine);
    In(machine, machine.process, Membership::kPingInterval, [this, &machine] { Tick(machine); });
  }

  void AskEtcd(Machine& machine) {
    const std::optional<ClusterMap> proposal = machine.rules->Propose(ClockOf(machine));
    if (!proposal && (machine.rules->map().epoch == etcd_.epoch || Below(3) != 0)) return;
    Send(&machine, nullptr, [this, &machine, process = machine.process, proposal] {
      if (proposal && proposal->epoch == etcd_.epoch + 1) etcd_ = *proposal;
      Reply(nullptr, machine, process,
            [this, &machine, map = etcd_] { machine.rules->Learn(map, ClockOf(machine)); });
    });
  }

  void Ping(Machine& from, ServerId id) {
    Machine& to = AtAddress(from.rules->map().servers.at(id).address);
    // A firewall may refuse connections to a server that is alive.
    if (faulty() && Below(200) == 0) return from.rules->NoteGone(id);
    Send(&from, &to,
         [this, &from, &to, id, process = from.process, ping = from.rules->Report(),
          sent_at = ClockOf(from)] {
           if (!to.rules || to.id != id)
             return Reply(&to, from, process, [&from, id] { from.rules->NoteGone(id); });
           In(to, to.process, {}, [=, this, &from, &to] {
             const ServerReport reply = to.rules->Answer(ping, ClockOf(to));
             Reply(&to, from, process,
                   [=, this, &from] { from.rules->NoteReply(reply, sent_at, ClockOf(from)); });
           });
         });
  }

  // The message has the primary's whole log, which stands for both its files and its records.
  void Ship(Machine& from, ServerId id) {
    Machine& to = AtAddress(from.rules->map().servers.at(id).address);
    const bool may_discard = !from.rules->Awaits(id);
    const auto answer = [this, &from, &to, id, process = from.process, run = from.run,
                         size = from.log.size()](bool fits) {
      Reply(&to, from, process, [=, &from] {
        if (from.run != run || from.rules->reign() == 0) return;
        if (!fits) return from.rules->NoteUnfit(id, "its log differs");
        from.rules->NoteCopied(id, size);
        from.rules->NoteCaughtUp(id);
      });
    };
    Send(&from, &to, [=, this, &to, primary = from.id, term = from.rules->term(), log = from.log] {
      In(to, to.process, {}, [=, this, &to] {
        if (!to.rules || to.id != id || to.busy || !to.rules->Follows(primary, term)) return;
        const auto [own, given] = std::ranges::mismatch(to.log, log);
        const bool differs = own != to.log.end() && given != log.end();
        if (differs || !to.has_store) {
          if (!may_discard || to.rules->is_in_sync()) return answer(false);
          to.rules->NoteDiscarding();
          to.log.erase(own, to.log.end());
          to.synced = to.log.size();
          to.has_store = true;
          return;
        }
        // A backup that is ahead of this message is either wrong, or has had a later one.
        if (own != to.log.end() && own->second != RunOf(primary, term)) {
          if (!may_discard || to.rules->is_in_sync()) return;
          to.rules->NoteDiscarding();
          to.log.erase(own, to.log.end());
          to.synced = to.log.size();
          return;
        }
        if (!to.rules->BeginAppend(primary, term)) return;
        to.busy = true;
        In(to, to.process, UpTo(milliseconds(faulty() && Below(50) == 0 ? 1000 : 1)), [=, &to] {
          if (log.size() > to.log.size()) to.log = log;
          to.busy = false;
          to.rules->EndAppend(to.log.size());
          answer(true);
        });
      });
    });
  }

  static uint64_t RunOf(ServerId primary, uint64_t term) { return primary << 32 | term; }

  // What a server does at once, after any event.
  void React(Machine& machine) {
    Membership& rules = *machine.rules;
    machine.intact = rules.intact();
    if (rules.ShareToOpen() && !machine.busy && (machine.has_store || rules.MayStartBlank())) {
      machine.busy = true;
      In(machine, machine.process, UpTo(milliseconds(300)), [&machine] {
        machine.busy = false;
        machine.has_store = true;
        machine.synced = machine.log.size();
        machine.rules->NoteOpened(0, machine.log.size());
      });
    }
    if (rules.WantsSync() && !machine.busy) {
      machine.busy = true;
      In(machine, machine.process, UpTo(milliseconds(50)), [&machine, end = machine.log.size()] {
        machine.busy = false;
        machine.synced = std::max(machine.synced, end);
        machine.rules->NoteSynced(end);
      });
    }
    if (rules.MayBegin(ClockOf(machine))) {
      rules.Begin();
      machine.run = RunOf(machine.id, rules.term());
    }
    if (rules.reign() == 0) machine.unanswered.clear();
    if (!rules.HasLease(ClockOf(machine))) return;
    std::erase_if(machine.unanswered, [&](const auto& waiting) {
      const auto& [write, position] = waiting;
      if (position > rules.copied()) return false;
      promised_.insert(write);
      history_.acknowledged += pending_.erase(write);
      const auto answers = [&](ServerId id) { return Find(id) != nullptr && Find(id)->rules; };
      history_.healed |= !faulty() && share().in_sync.size() == etcd_.copies &&
                         std::ranges::all_of(share().in_sync, answers);
      return true;
    });
    CheckNothingLost(machine);
  }

  // Clients. They repeat a write until it is acknowledged, at any server that takes it.

  void Write() {
    if (pending_.size() < 3) pending_.insert(++last_write_);
    const uint64_t write = *std::next(pending_.begin(), Below(pending_.size()));
    for (Machine& machine : machines_) {
      if (!machine.rules || machine.rules->reign() == 0) continue;
      In(machine, machine.process, UpTo(milliseconds(5)), [this, &machine, write] {
        if (machine.rules->reign() == 0) return;
        // The retry ledger travels with the log.
        if (!Has(machine.log, write)) machine.log.emplace_back(write, machine.run);
        machine.rules->NoteLogged(machine.log.size());
        machine.unanswered[write] = machine.log.size();
        for (const ServerId follower : machine.rules->Followers()) Ship(machine, follower);
      });
    }
    At(UpTo(milliseconds(300)), [this] { Write(); });
  }

  // The promises.

  void CheckNothingLost(const Machine& primary) {
    std::vector<uint64_t> writes;
    writes.reserve(primary.log.size());
    for (const Record& record : primary.log) writes.push_back(record.first);
    std::ranges::sort(writes);
    if (std::ranges::adjacent_find(writes) != writes.end()) history_.violation = "a write doubled";
    if (!std::ranges::includes(writes, promised_)) history_.violation = "a write was lost";
  }

  void CheckOnePrimary() {
    const auto may_answer = [&](const Machine& machine) {
      return machine.rules && machine.rules->HasLease(ClockOf(machine));
    };
    if (std::ranges::count_if(machines_, may_answer) > 1) history_.violation = "two primaries";
  }

  std::mt19937_64 random_;
  const Membership::Rules rules_;
  Time now_{};
  std::multimap<Time, std::function<void()>> events_;
  std::map<std::pair<const Machine*, const Machine*>, Time> blocked_until_;
  ClusterMap etcd_;
  std::vector<Machine> machines_;
  ServerId last_id_ = 0;
  uint64_t last_write_ = 0;
  std::set<uint64_t> pending_;
  std::set<uint64_t> promised_;
  History history_;
};

}  // namespace

History Simulate(uint64_t seed, Membership::Rules rules) { return Simulation(seed, rules).Run(); }

}  // namespace sparsekv
