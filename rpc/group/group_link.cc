#include "rpc/group/group_link.h"

#include "base/interrupt.h"
#include "rpc/group/group_host.h"

namespace sparsekv {
namespace {

class LocalLink final : public GroupLink {
 public:
  LocalLink(const Engine& engine, std::shared_ptr<GroupHost> host)
      : engine_(engine), host_(std::move(host)) {}

  size_t server_count() const override { return 1; }
  std::chrono::milliseconds timeout() const override { return Group::Options().timeout; }

  StatusOr<std::vector<v1::GroupReply>> Ask(Servers servers, const v1::GroupRequest& request,
                                            std::chrono::milliseconds /*timeout*/,
                                            bool* refused) override {
    if (servers.begin != 0) return std::vector<v1::GroupReply>();
    if (refused != nullptr) *refused = true;
    ASSIGN_OR_RETURN(v1::GroupReply reply,
                     IsMeeting(request) ? host_->Meet(request) : Await(request));
    return std::vector{std::move(reply)};
  }

  StatusOr<bool> WriteAs(const v1::Membership& who, std::span<const WriteOp> ops) override {
    // The engine needs arrays that nobody changes during the write, and these may be the user's.
    ASSIGN_OR_RETURN(const auto written, host_->Write(who, {}, engine_.CopyOf(ops).ops()));
    return written.step_applied;
  }

 private:
  GroupHost::Reply Await(const v1::GroupRequest& request) {
    const auto promise = std::make_shared<std::promise<GroupHost::Reply>>();
    std::future<GroupHost::Reply> reply = promise->get_future();
    host_->Await(request,
                 [promise](GroupHost::Reply answer) { promise->set_value(std::move(answer)); });
    while (reply.wait_for(kInterruptInterval) != std::future_status::ready) {
      RETURN_IF_ERROR(CheckInterrupt());
      host_->EndWaits();
    }
    return reply.get();
  }

  const Engine& engine_;
  const std::shared_ptr<GroupHost> host_;
};

}  // namespace

StatusOr<std::shared_ptr<GroupLink>> GroupLink::To(Store& store) {
  if (auto* client = dynamic_cast<GroupLink*>(&store))
    return std::shared_ptr<GroupLink>(client, [](GroupLink*) {});
  auto* engine = dynamic_cast<Engine*>(&store);
  if (engine == nullptr) return InvalidArgument("a group needs a LargeScaleKV or a client");
  ASSIGN_OR_RETURN(auto host, GroupHost::Of(*engine));
  return std::make_shared<LocalLink>(*engine, std::move(host));
}

}  // namespace sparsekv
