// Tokens and TLS, for both clients and servers.
#pragma once

#include <memory>

#include "base/status.h"
#include "sparsekv/client.h"
#include "sparsekv/server.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace sparsekv {

inline constexpr const char* kTokenHeader = "authorization";
inline std::string TokenHeaderValue(std::string_view token) {
  return "Bearer " + std::string(token);
}

// Compares in constant time, so that the timing does not reveal where the strings differ.
bool SameSecret(std::string_view a, std::string_view b);

// The errors of these two never include the token.
Status CheckToken(std::string_view token);
StatusOr<std::string> ReadTokenFile(const std::string& path);

// Refuses an address that other machines can reach, unless `options` has a token or `insecure`.
Status CheckExposure(std::string_view address, const Server::Options& options);
// Whether the server must keep out this machine's other users: it asks for neither a token nor a
// certificate, and is not `insecure`.
bool AdmitsOnlyOwnUser(const Server::Options& options);

StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(const Client::Options& options);
// If `options` has a token, the credentials refuse every call that lacks it, before reading the
// call's message. If `refusal` is an error, they refuse all other calls with that error.
StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(
    const Server::Options& options, const Status& refusal = OkStatus());

}  // namespace sparsekv
