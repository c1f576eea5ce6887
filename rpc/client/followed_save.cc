#include "rpc/client/followed_save.h"

#include <algorithm>

namespace sparsekv {

Status SavesDiffer() {
  return Stale(
      "the followers show different saves; one is slow or fails to load the latest, or they follow "
      "different directories");
}

StatusOr<uint64_t> AgreeOnSave(const Cluster& cluster, const View& view) {
  v1::ShowRequest request;
  // This keeps the save on offer, also on the servers that this client's reads leave out.
  request.set_save(cluster.agreed_save);
  std::vector<v1::ShowReply> replies(cluster.count());
  std::vector<Call> calls;
  calls.reserve(replies.size());
  for (size_t i = 0; i < replies.size(); ++i)
    calls.push_back(cluster.PlainCall(i, &view, "Show", request, replies[i]));
  RETURN_IF_ERROR(cluster.Run(calls));
  for (const uint64_t save : {replies[0].latest_save(), replies[0].previous_save()}) {
    const auto offers_it = [&](const v1::ShowReply& reply) {
      return reply.latest_save() == save || (save != 0 && reply.previous_save() == save);
    };
    if (std::ranges::all_of(replies, offers_it)) return cluster.agreed_save = save;
  }
  return SavesDiffer();
}

StatusOr<ShownSave> FetchShownSave(const Cluster& cluster, const View& view, bool with_attachment) {
  ASSIGN_OR_RETURN(const uint64_t save, AgreeOnSave(cluster, view));
  if (!with_attachment) return ShownSave{save};
  v1::ShowRequest request;
  request.set_save(save);
  request.set_with_attachment(true);
  v1::ShowReply reply;
  Call call = cluster.PlainCall(0, &view, "Show", request, reply);
  ShownSave shown{save};
  call.take_reply = [&](const grpc::ByteBuffer& message) -> Status {
    ASSIGN_OR_RETURN(Payload payload, Unpack(message, reply));
    if (!reply.has_attachment()) return OkStatus();
    std::string& attachment = shown.attachment.emplace(payload.values.size(), '\0');
    payload.values.Read(attachment.data(), attachment.size());
    return OkStatus();
  };
  RETURN_IF_ERROR(cluster.Run({&call, 1}));
  if (reply.save() != save) return SavesDiffer();
  return shown;
}

}  // namespace sparsekv
