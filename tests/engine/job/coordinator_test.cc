// The coordinator, with servers that misbehave at a chosen moment.
#include "engine/job/coordinator.h"
#include "engine/save/save_names.h"

#include "engine/engine.h"
#include "engine/save/save_directory.h"
#include "tests/support/testing.h"

namespace sparsekv {
namespace {

// Two servers. Server 1 writes one more part just as it is told to end a save, and does not remove
// it, as if it were killed at that moment.
class WithALatePart final : public Participants {
 public:
  explicit WithALatePart(Path save) : save_(std::move(save)) {
    for (uint32_t i = 0; i < 2; ++i) {
      engines_[i] = Must(Engine::Open({.server_index = i, .server_count = 2}, {}));
      jobs_[i] = engines_[i]->NewJobs({});
    }
  }

  size_t count() const override { return 2; }
  std::string name(size_t server) const override { return std::to_string(server); }
  std::chrono::milliseconds timeout() const override { return {}; }
  std::chrono::milliseconds lease() const override { return kLongestLease; }
  StatusOr<std::vector<Standing>> Greet(std::span<const Evidence> evidence) override {
    return std::vector{Must(engines_[0]->DescribeStanding(evidence[0])),
                       Must(engines_[1]->DescribeStanding(evidence[1]))};
  }
  StatusOr<std::vector<PhaseReply>> RunPhase(const View& /*view*/,
                                             std::vector<PhaseRequest> requests) override {
    std::vector<PhaseReply> replies(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      const size_t server = requests[i].server;
      if (server == 1 && requests[i].action == PhaseRequest::Action::kEnd &&
          !std::filesystem::is_empty(save_)) {
        WriteFile(save_ / (PartPrefix(requests[i].job, 1) + "-00000.safetensors"), "");
        ++late_parts;
      }
      ASSIGN_OR_RETURN(replies[i], jobs_[server]->RunPhase(std::move(requests[i])));
    }
    return replies;
  }

  int late_parts = 0;

 private:
  const Path save_;
  std::array<std::unique_ptr<Engine>, 2> engines_;
  std::array<std::unique_ptr<Jobs>, 2> jobs_;
};

TEST(Coordinator, ACancelledSaveClearsUpAfterAServerThatCouldNot) {
  const TempDir dir;
  WithALatePart servers(dir.path());
  Coordinator coordinator(servers);
  // The second report comes once both servers have begun.
  const auto until_begun = [reports = 0](uint64_t) mutable { return ++reports < 2; };
  EXPECT_ERROR(coordinator.StartSave(std::nullopt, dir.path(), {.progress = until_begun}),
               kCancelled, "cancelled");
  EXPECT_EQ(servers.late_parts, 1);
  EXPECT_THAT(Must(Files().List(dir.path())), testing::IsEmpty());
}

}  // namespace
}  // namespace sparsekv
