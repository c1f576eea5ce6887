// The coordinator, with servers that misbehave at a chosen moment.
#include "engine/job/coordinator.h"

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
      jobs_[i] = engines_[i]->NewJobs(std::nullopt);
    }
  }

  size_t count() const override { return 2; }
  StatusOr<std::vector<PhaseReply>> RunPhase(std::vector<PhaseRequest> requests,
                                             bool /*accept_loss*/) override {
    std::vector<PhaseReply> replies(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      if (i == 1 && requests[i].action == PhaseRequest::Action::kEnd) {
        WriteFile(save_ / (SaveDirectory::PartPrefix(requests[i].job, 1) + "-00000.safetensors"),
                  "");
        ++late_parts;
      }
      ASSIGN_OR_RETURN(replies[i], jobs_[i]->RunPhase(std::move(requests[i])));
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
  const auto until_begun = [&](uint64_t) { return std::filesystem::is_empty(dir.path()); };
  EXPECT_ERROR(coordinator.StartSave(std::nullopt, dir.path(), {.progress = until_begun}),
               kCancelled, "cancelled");
  EXPECT_EQ(servers.late_parts, 1);
  EXPECT_THAT(Must(Files().List(dir.path())), testing::IsEmpty());
}

}  // namespace
}  // namespace sparsekv
