// Finds the endpoint, the region and the credentials where AWS's own tools do. docs/s3.md lists the
// places.
#pragma once

#include "base/s3/http.h"

namespace sparsekv {

struct S3Settings {
  static StatusOr<S3Settings> FromEnvironment();

  // Reads the credentials' files again, or asks STS for new ones.
  StatusOr<AwsCredentials> FetchCredentials(HttpClient& client) const;
  // The domain of AWS's endpoints in the region.
  std::string Domain() const;

  std::string region;
  std::string endpoint;  // Empty for AWS itself.
  HttpClient::Options http;

  // The sources of credentials, in the order in which they count.
  AwsCredentials given;
  struct WebIdentity {
    std::string token_file;
    std::string role;
  } web_identity;
  struct Profile {
    std::string name;
    std::string credentials_file;
    std::string config_file;
  } profile;

  std::string sts_endpoint;
  std::string session_name;
};

}  // namespace sparsekv
