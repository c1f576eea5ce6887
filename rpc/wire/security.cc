#include "rpc/wire/security.h"

#include <grpc/grpc_security.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/crypto.h>
#include <openssl/pem.h>

#include <algorithm>
#include <fstream>

#include "base/bytes.h"
#include "rpc/wire/addresses.h"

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

constexpr size_t kMaxTokenBytes = 1024;
constexpr size_t kMaxFileBytes = 4 * kMiB;

// Secrets often come through pipes, whose size is not known beforehand.
StatusOr<std::string> ReadSmallFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes, '\0');
  text.resize(file.read(text.data(), kMaxFileBytes).gcount());
  if (file.eof()) return text;
  if (file) return InvalidArgument("{} is larger than {} MiB", path, kMaxFileBytes / kMiB);
  return IoError("cannot read {}: {}", path, std::generic_category().message(errno));
}

template <typename T, auto kFree>
using Handle = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree>>;

// The text of the PEM files. Read checks them, since gRPC would only log a bad file and then fail
// every connection.
struct TlsFiles {
  std::string authorities;
  std::string chain;
  std::string key;

  static StatusOr<TlsFiles> Read(const std::string& ca_path, const std::string& cert_path,
                                 const std::string& key_path) {
    if (cert_path.empty() != key_path.empty())
      return InvalidArgument("a TLS certificate and its key must be given together");
    TlsFiles files;
    if (!ca_path.empty()) RETURN_IF_ERROR(ReadCertificates(ca_path, files.authorities).status());
    if (cert_path.empty()) return files;
    ASSIGN_OR_RETURN(const auto certificate, ReadCertificates(cert_path, files.chain));
    ASSIGN_OR_RETURN(files.key, ReadSmallFile(key_path));
    const Handle<BIO, BIO_free> in(BIO_new_mem_buf(files.key.data(), files.key.size()));
    char no_password = '\0';
    const Handle<EVP_PKEY, EVP_PKEY_free> key(
        PEM_read_bio_PrivateKey(in.get(), nullptr, nullptr, &no_password));
    if (key && X509_check_private_key(certificate.get(), key.get()) == 1) return files;
    return InvalidArgument("{} is not the unencrypted PEM key of {}", key_path, cert_path);
  }

  // Reads the file into `text`, and returns its first certificate.
  static StatusOr<Handle<X509, X509_free>> ReadCertificates(const std::string& path,
                                                            std::string& text) {
    ASSIGN_OR_RETURN(text, ReadSmallFile(path));
    const Handle<BIO, BIO_free> in(BIO_new_mem_buf(text.data(), text.size()));
    Handle<X509, X509_free> first(PEM_read_bio_X509(in.get(), nullptr, nullptr, nullptr));
    if (first) return first;
    return InvalidArgument("{} has no PEM certificate", path);
  }
};

std::string_view TextOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

// Accepts or refuses a call by its headers.
struct Guard {
  std::string authorization;  // The value that the token's header must have, or empty.
  Status refusal;             // The outcome for calls whose token is right. Usually OK.

  Status Check(std::span<const grpc_metadata> headers) const {
    if (authorization.empty()) return refusal;
    const auto header = std::ranges::find_if(
        headers, [](const grpc_metadata& each) { return TextOf(each.key) == kTokenHeader; });
    if (header == headers.end()) return absl::UnauthenticatedError("it needs a token");
    if (SameSecret(TextOf(header->value), authorization)) return refusal;
    return absl::UnauthenticatedError("the token is wrong");
  }
};

void CheckCall(void* guard, grpc_auth_context* /*context*/, const grpc_metadata* headers,
               size_t count, grpc_process_auth_metadata_done_cb done, void* call) {
  const Status status = static_cast<const Guard*>(guard)->Check({headers, count});
  const std::string message(MessageOf(status));
  done(call, nullptr, 0, nullptr, 0, static_cast<grpc_status_code>(status.code()),
       status.ok() ? nullptr : message.c_str());
}

// Credentials that run a Guard on every call. They use gRPC's C API, which checks headers on any
// port, and for the health and reflection services too. The C++ API checks them only over TLS.
class GuardedCredentials final : public grpc::ServerCredentials {
 public:
  GuardedCredentials(Guard guard, TlsFiles tls)
      : ServerCredentials(SPARSEKV_CORE_CREDENTIALS),
        guard_(std::move(guard)),
        tls_(std::move(tls)) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const Handle<grpc_server_credentials, grpc_server_credentials_release> credentials(Create());
    if (!guard_.authorization.empty() || !guard_.refusal.ok()) {
      grpc_server_credentials_set_auth_metadata_processor(
          credentials.get(),
          {CheckCall, [](void* guard) { delete static_cast<Guard*>(guard); }, new Guard(guard_)});
    }
    return grpc_server_add_http2_port(server, address.c_str(), credentials.get());
  }

  grpc_server_credentials* Create() const {
    if (tls_.chain.empty()) return grpc_insecure_server_credentials_create();
    grpc_ssl_pem_key_cert_pair pair{tls_.key.c_str(), tls_.chain.c_str()};
    const bool mutual = !tls_.authorities.empty();
    return grpc_ssl_server_credentials_create_ex(
        mutual ? tls_.authorities.c_str() : nullptr, &pair, 1,
        mutual ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
               : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
        nullptr);
  }

  const Guard guard_;
  const TlsFiles tls_;
};

}  // namespace

bool SameSecret(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

Status CheckToken(std::string_view token) {
  const auto visible = [](char c) { return c > ' ' && c <= '~'; };
  if (token.size() <= kMaxTokenBytes && std::ranges::all_of(token, visible)) return OkStatus();
  return InvalidArgument("a token must be one word of at most {} ASCII characters", kMaxTokenBytes);
}

StatusOr<std::string> ReadTokenFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string token, ReadSmallFile(path));
  // Accept files in UTF-16. A token is ASCII, so UTF-16 adds only a byte-order mark and zero bytes.
  if (token.starts_with("\xFF\xFE") || token.starts_with("\xFE\xFF")) {
    token.erase(0, 2);
    std::erase(token, '\0');
  }
  if (token.starts_with("\xEF\xBB\xBF")) token.erase(0, 3);
  token.erase(0, token.find_first_not_of(" \t\r\n"));
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  if (token.empty()) return InvalidArgument("{} has no token", path);
  RETURN_IF_ERROR(WithContext(CheckToken(token), path));
  return token;
}

Status CheckExposure(std::string_view address, const Server::Options& options) {
  RETURN_IF_ERROR(WithContext(CheckAddress(address), "cannot listen"));
  if (options.insecure || !options.token.empty() || IsLoopback(address)) return OkStatus();
  return InvalidArgument(
      "anyone who can reach {} could read and change the store; give a token (--token-file), or "
      "allow that with --insecure",
      address);
}

bool AdmitsOnlyOwnUser(const Server::Options& options) {
  return options.token.empty() && options.tls_ca.empty() && !options.insecure;
}

StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(const Client::Options& options) {
  RETURN_IF_ERROR(CheckToken(options.token));
  ASSIGN_OR_RETURN(const TlsFiles tls,
                   TlsFiles::Read(options.tls_ca, options.tls_cert, options.tls_key));
  if (!tls.authorities.empty()) return grpc::SslCredentials({tls.authorities, tls.key, tls.chain});
  if (tls.chain.empty()) return grpc::InsecureChannelCredentials();
  return InvalidArgument("a client's certificate needs the authority of the servers' too");
}

StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const Server::Options& options,
                                                                  const Status& refusal) {
  RETURN_IF_ERROR(CheckToken(options.token));
  ASSIGN_OR_RETURN(TlsFiles tls, TlsFiles::Read(options.tls_ca, options.tls_cert, options.tls_key));
  if (tls.chain.empty() && !tls.authorities.empty())
    return InvalidArgument("to check clients' certificates, a server needs one of its own");
  Guard guard{options.token.empty() ? "" : TokenHeaderValue(options.token), refusal};
  return std::make_shared<GuardedCredentials>(std::move(guard), std::move(tls));
}

}  // namespace sparsekv
