// Who may call a server, and TLS for both sides. Tokens and certificates follow their files.
#pragma once

#include "rpc/wire/tokens.h"
#include "sparsekv/client.h"
#include "sparsekv/server.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace sparsekv {

// What a client shows to servers. Thread-safe, and cheap to copy.
struct ClientSecrets {
  static StatusOr<ClientSecrets> Of(const Client::Options& options);

  std::shared_ptr<Reloading<std::shared_ptr<grpc::ChannelCredentials>>> credentials;
  std::shared_ptr<Tokens> tokens;
};

// The text of the PEM files.
struct TlsFiles {
  std::string authorities;
  std::string chain;
  std::string key;
};

// What a server shows to clients, and accepts from them. Thread-safe, and cheap to copy.
struct ServerSecrets {
  static StatusOr<ServerSecrets> Of(const Server::Options& options);

  // They refuse every call that its token does not allow, before reading the call's message. If
  // `refusal` is an error, they refuse all other calls with that error.
  std::shared_ptr<grpc::ServerCredentials> Credentials(const Status& refusal) const;

  TokenRules tokens;
  std::shared_ptr<Reloading<TlsFiles>> tls;
};

// Takes the value of kTokenHeader.
std::string_view TokenIn(std::string_view header);

// Refuses an address that other machines can reach, unless `options` has a token or `insecure`.
Status CheckExposure(std::string_view address, const Server::Options& options);
// Whether the server must keep out this machine's other users: it asks for neither a token nor a
// certificate, and is not `insecure`.
bool AdmitsOnlyOwnUser(const Server::Options& options);

}  // namespace sparsekv
