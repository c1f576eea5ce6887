// Tokens and TLS, for both ends.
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

// Its time does not depend on where they differ.
bool SameSecret(std::string_view a, std::string_view b);

// No error shows the token.
Status CheckToken(std::string_view token);
StatusOr<std::string> ReadTokenFile(const std::string& path);

// Refuses an address that others can reach, unless there is a token or the user insists.
Status CheckExposure(std::string_view address, const Server::Options& options);
// True unless clients prove themselves with a token or a certificate, or the user lets everyone in.
bool AdmitsOnlyOwnUser(const Server::Options& options);

StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(const Client::Options& options);
// With a token, they refuse every call that lacks it, before its message is read. If `refusal` is
// an error, they refuse all other calls with that.
StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(
    const Server::Options& options, const Status& refusal = OkStatus());

}  // namespace sparsekv
