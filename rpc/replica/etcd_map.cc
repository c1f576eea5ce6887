#include "rpc/replica/etcd_map.h"

#include <absl/strings/str_replace.h>

#include "rpc/wire/addresses.h"
#include "rpc/wire/security.h"
#include "sparsekv/etcd.pb.h"

namespace sparsekv {
namespace {

constexpr std::chrono::seconds kCallTimeout{1};

}  // namespace

StatusOr<EtcdMap> EtcdMap::Open(const EtcdOptions& options, std::string_view cluster) {
  RETURN_IF_ERROR(WithContext(CheckName(cluster), "--cluster"));
  const bool has_tls = !options.tls_ca.empty();
  if (options.addresses.find(has_tls ? "http://" : "https://") != std::string::npos)
    return InvalidArgument("--etcd-ca goes with https:// addresses, and they need it");
  const std::string bare =
      absl::StrReplaceAll(options.addresses, {{"http://", ""}, {"https://", ""}});
  const StatusOr<std::vector<std::string>> addresses = SplitAddresses(bare);
  RETURN_IF_ERROR(WithContext(addresses.status(), "--etcd"));
  ASSIGN_OR_RETURN(const ClientSecrets secrets, ClientSecrets::Of({.tls_ca = options.tls_ca,
                                                                   .tls_cert = options.tls_cert,
                                                                   .tls_key = options.tls_key}));
  EtcdMap etcd;
  etcd.key_ = fmt::format("/sparsekv/{}/map", cluster);
  // The servers' token is not for etcd.
  const Dialer dial{secrets};
  for (const std::string& address : *addresses) etcd.members_.push_back(dial(address));
  return etcd;
}

Status EtcdMap::Call(const std::string& path, const google::protobuf::MessageLite& request,
                     google::protobuf::MessageLite& reply) {
  Status failure;
  for (size_t tries = 0; tries < members_.size(); ++tries) {
    Connection& member = *members_[current_];
    const Status status = member.CallOnce(path, request, reply, kCallTimeout);
    if (status.ok()) return status;
    failure = Unavailable("etcd at {}: {}", member.address(), MessageOf(status));
    current_ = (current_ + 1) % members_.size();
  }
  return failure;
}

StatusOr<std::optional<ClusterMap>> EtcdMap::Read() {
  etcd::RangeRequest request;
  request.set_key(key_);
  request.set_min_mod_revision(revision_ + 1);
  etcd::RangeResponse reply;
  RETURN_IF_ERROR(Call("/etcdserverpb.KV/Range", request, reply));
  if (reply.count() == 0) return NotFound("etcd has no key {}", key_);
  if (reply.kvs().empty()) return std::nullopt;
  StatusOr<ClusterMap> map = ClusterMap::Decode(reply.kvs(0).value());
  RETURN_IF_ERROR(WithContext(map.status(), key_));
  revision_ = reply.kvs(0).mod_revision();
  return *std::move(map);
}

// Sending it to a second member is safe: if the first has written it, the comparison fails.
StatusOr<bool> EtcdMap::Replace(const ClusterMap& map) {
  etcd::TxnRequest request;
  etcd::TxnRequest::Compare& unchanged = *request.add_compare();
  unchanged.set_target(etcd::TxnRequest::Compare::MOD);
  unchanged.set_key(key_);
  unchanged.set_mod_revision(revision_);
  etcd::TxnRequest::Put& put = *request.add_success()->mutable_put();
  put.set_key(key_);
  put.set_value(map.Encode());
  etcd::TxnResponse reply;
  RETURN_IF_ERROR(Call("/etcdserverpb.KV/Txn", request, reply));
  if (reply.succeeded()) revision_ = reply.header().revision();
  return reply.succeeded();
}

}  // namespace sparsekv
