#include "rpc/wire/security.h"

#include <grpc/grpc_security.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/pem.h>

#include <algorithm>

#include "rpc/wire/addresses.h"
#include "rpc/wire/wire.h"

// In newer gRPC, the C credentials have a header of their own, and the constructor of
// grpc::ServerCredentials takes a pointer to them.
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#define SPARSEKV_CORE_CREDENTIALS nullptr
#else
#define SPARSEKV_CORE_CREDENTIALS
#endif

namespace sparsekv {
namespace {

template <typename T, auto kFree>
using Handle = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree>>;

// Reads the file into `text`, and returns its first certificate.
StatusOr<Handle<X509, X509_free>> ReadCertificates(const std::string& path, std::string& text) {
  ASSIGN_OR_RETURN(text, ReadSecretFile(path));
  const Handle<BIO, BIO_free> in(BIO_new_mem_buf(text.data(), text.size()));
  Handle<X509, X509_free> first(PEM_read_bio_X509(in.get(), nullptr, nullptr, nullptr));
  if (first) return first;
  return InvalidArgument("{} has no PEM certificate", path);
}

// Checks the files, since gRPC would only log a bad one and then fail every connection.
StatusOr<TlsFiles> ReadTlsFiles(const std::string& ca_path, const std::string& cert_path,
                                const std::string& key_path) {
  if (cert_path.empty() != key_path.empty())
    return InvalidArgument("a TLS certificate and its key must be given together");
  TlsFiles files;
  if (!ca_path.empty()) RETURN_IF_ERROR(ReadCertificates(ca_path, files.authorities).status());
  if (cert_path.empty()) return files;
  ASSIGN_OR_RETURN(const auto certificate, ReadCertificates(cert_path, files.chain));
  ASSIGN_OR_RETURN(files.key, ReadSecretFile(key_path));
  const Handle<BIO, BIO_free> in(BIO_new_mem_buf(files.key.data(), files.key.size()));
  char no_password = '\0';
  const Handle<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(in.get(), nullptr, nullptr, &no_password));
  if (key && X509_check_private_key(certificate.get(), key.get()) == 1) return files;
  return InvalidArgument("{} is not the unencrypted PEM key of {}", key_path, cert_path);
}

std::string_view TextOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

bool OnlyReadsStore(std::string_view path) {
  // Exchange checks each of its frames, and Hello that it is not asked to change a role.
  constexpr std::array<std::string_view, 7> kReading{"Hello",    "Stats", "Read",    "Show",
                                                     "Prefetch", "Scan",  "Exchange"};
  if (!path.starts_with(kMethodPrefix)) return path.starts_with("/grpc.reflection.");
  return std::ranges::count(kReading, path.substr(kMethodPrefix.size())) != 0;
}

// The state of one set of gRPC's credentials, which own it.
struct Guard {
  // Accepts or refuses a call by its headers.
  Status Check(std::span<const grpc_metadata> headers) const {
    const auto header = [&](std::string_view name) {
      const auto found = std::ranges::find_if(
          headers, [&](const grpc_metadata& each) { return TextOf(each.key) == name; });
      return found == headers.end() ? std::string_view() : TextOf(found->value);
    };
    const std::string_view path = header(":path");
    if (path.starts_with("/grpc.health.v1.Health/")) return refusal;
    const Access access = secrets.tokens.AccessOf(TokenIn(header(kTokenHeader)));
    if (access == Access::kNone) {
      return absl::UnauthenticatedError(header(kTokenHeader).empty() ? "it needs a token"
                                                                     : "the token is wrong");
    }
    return access == Access::kAll || OnlyReadsStore(path) ? refusal : OnlyReads();
  }

  const ServerSecrets secrets;
  const Status refusal;  // The outcome for calls whose token is right. Usually OK.
  Mutex mutex = {};
  std::shared_ptr<const TlsFiles> tls_in_use ABSL_GUARDED_BY(mutex) = nullptr;
};

void CheckCall(void* guard, grpc_auth_context* /*context*/, const grpc_metadata* headers,
               size_t count, grpc_process_auth_metadata_done_cb done, void* call) {
  const Status status = static_cast<const Guard*>(guard)->Check({headers, count});
  const std::string message(MessageOf(status));
  done(call, nullptr, 0, nullptr, 0, static_cast<grpc_status_code>(status.code()),
       status.ok() ? nullptr : message.c_str());
}

// gRPC calls it before each handshake. Open connections keep the certificates that they began with.
grpc_ssl_certificate_config_reload_status FetchCertificates(
    void* state, grpc_ssl_server_certificate_config** config) {
  Guard& guard = *static_cast<Guard*>(state);
  const MutexLock lock(guard.mutex);
  const std::shared_ptr<const TlsFiles> tls = guard.secrets.tls->Get();
  if (std::exchange(guard.tls_in_use, tls) == tls)
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
  const grpc_ssl_pem_key_cert_pair pair{tls->key.c_str(), tls->chain.c_str()};
  // gRPC needs some authority here, even if it will not ask for clients' certificates.
  const std::string& authorities = tls->authorities.empty() ? tls->chain : tls->authorities;
  *config = grpc_ssl_server_certificate_config_create(authorities.c_str(), &pair, 1);
  return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
}

// Credentials that run a Guard on every call. They use gRPC's C API, which checks headers on any
// port, and for the reflection service too. The C++ API checks them only over TLS.
class GuardedCredentials final : public grpc::ServerCredentials {
 public:
  GuardedCredentials(ServerSecrets secrets, Status refusal)
      : ServerCredentials(SPARSEKV_CORE_CREDENTIALS),
        secrets_(std::move(secrets)),
        refusal_(std::move(refusal)) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const std::shared_ptr<const TlsFiles> tls = secrets_.tls->Get();
    auto guard = std::make_unique<Guard>(secrets_, refusal_);
    const Handle<grpc_server_credentials, grpc_server_credentials_release> credentials(
        tls->chain.empty() ? grpc_insecure_server_credentials_create() : WithTls(*tls, *guard));
    if (!tls->chain.empty() || !secrets_.tokens.for_all->Get()->empty() || !refusal_.ok()) {
      grpc_server_credentials_set_auth_metadata_processor(
          credentials.get(),
          {CheckCall, [](void* owned) { delete static_cast<Guard*>(owned); }, guard.release()});
    }
    return grpc_server_add_http2_port(server, address.c_str(), credentials.get());
  }

  static grpc_server_credentials* WithTls(const TlsFiles& tls, Guard& guard) {
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            tls.authorities.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                    : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY,
            FetchCertificates, &guard));
  }

  const ServerSecrets secrets_;
  const Status refusal_;
};

bool HasToken(const Server::Options& options) {
  return !options.token.empty() || !options.token_file.empty();
}

}  // namespace

std::string_view TokenIn(std::string_view header) {
  return header.starts_with(kTokenPrefix) ? header.substr(kTokenPrefix.size()) : "";
}

Status CheckExposure(std::string_view address, const Server::Options& options) {
  RETURN_IF_ERROR(WithContext(CheckAddress(address), "cannot listen"));
  if (options.insecure || HasToken(options) || IsLoopback(address)) return OkStatus();
  return InvalidArgument(
      "anyone who can reach {} could read and change the store; give a token (--token-file), or "
      "allow that with --insecure",
      address);
}

bool AdmitsOnlyOwnUser(const Server::Options& options) {
  return !HasToken(options) && options.tls_ca.empty() && !options.insecure;
}

StatusOr<ClientSecrets> ClientSecrets::Of(const Client::Options& options) {
  using Credentials = std::shared_ptr<grpc::ChannelCredentials>;
  const auto load = [options]() -> StatusOr<Credentials> {
    ASSIGN_OR_RETURN(const TlsFiles tls,
                     ReadTlsFiles(options.tls_ca, options.tls_cert, options.tls_key));
    if (!tls.authorities.empty())
      return grpc::SslCredentials({tls.authorities, tls.key, tls.chain});
    if (tls.chain.empty()) return grpc::InsecureChannelCredentials();
    return InvalidArgument("a client's certificate needs the authority of the servers' too");
  };
  ClientSecrets secrets;
  ASSIGN_OR_RETURN(secrets.tokens, TokensFrom(options.token, options.token_file));
  ASSIGN_OR_RETURN(
      secrets.credentials,
      Reloading<Credentials>::From({options.tls_ca, options.tls_cert, options.tls_key}, load));
  return secrets;
}

StatusOr<ServerSecrets> ServerSecrets::Of(const Server::Options& options) {
  if (!options.read_token_file.empty() && !HasToken(options))
    return InvalidArgument("a token for reading needs a token for writing too (--token-file)");
  const auto load = [options] {
    return ReadTlsFiles(options.tls_ca, options.tls_cert, options.tls_key);
  };
  ServerSecrets secrets;
  ASSIGN_OR_RETURN(secrets.tokens.for_all, TokensFrom(options.token, options.token_file));
  ASSIGN_OR_RETURN(secrets.tokens.for_reading, AnyTokensIn(options.read_token_file));
  ASSIGN_OR_RETURN(secrets.tls, Reloading<TlsFiles>::From(
                                    {options.tls_ca, options.tls_cert, options.tls_key}, load));
  if (options.tls_cert.empty() && !options.tls_ca.empty())
    return InvalidArgument("to check clients' certificates, a server needs one of its own");
  return secrets;
}

std::shared_ptr<grpc::ServerCredentials> ServerSecrets::Credentials(const Status& refusal) const {
  return std::make_shared<GuardedCredentials>(*this, refusal);
}

}  // namespace sparsekv
