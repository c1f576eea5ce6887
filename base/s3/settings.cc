#include "base/s3/settings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <pugixml.hpp>

#include <algorithm>
#include <map>

#include "base/files.h"

namespace sparsekv {
namespace {

using Fields = std::map<std::string, std::string>;

constexpr size_t kMaxFileBytes = 16 * kMiB;

std::string Trimmed(absl::string_view text) {
  return std::string(absl::StripAsciiWhitespace(text));
}

// Returns the first of the variables that is set and not empty, or else `fallback`.
std::string Variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return Trimmed(value);
  }
  return fallback;
}

StatusOr<int> Number(const char* name, const std::string& fallback, int most) {
  const std::string text = Variable({name}, fallback);
  if (int number = 0; absl::SimpleAtoi(text, &number) && number >= 1 && number <= most)
    return number;
  return InvalidArgument("{} must be a whole number from 1 to {}, not \"{}\"", name, most, text);
}

// Adds one section of an INI file to `fields`. The indented lines below a bare "s3 =" become
// "s3.NAME". A missing file has no sections.
Status ReadSection(const std::string& path, std::initializer_list<std::string> titles,
                   Fields& fields) {
  if (std::error_code unreadable; !std::filesystem::exists(path, unreadable)) return OkStatus();
  ASSIGN_OR_RETURN(const std::string text, Files().ReadAll(path, kMaxFileBytes));
  if (text.find('\0') != std::string::npos)
    return InvalidArgument("{} is not UTF-8 text; it may have been saved as UTF-16", path);
  bool wanted = false;
  std::string parent;
  for (const absl::string_view raw : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"),
                                                    absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
    const std::string line = Trimmed(raw);
    const size_t equals = line.find('=');
    if (line.starts_with('[')) {
      wanted = std::ranges::count(titles, Trimmed(line.substr(1, line.find(']') - 1))) != 0;
      parent.clear();
    } else if (wanted && equals != std::string::npos && line[0] != '#' && line[0] != ';') {
      const std::string name = absl::AsciiStrToLower(Trimmed(line.substr(0, equals)));
      const std::string value = Trimmed(line.substr(equals + 1));
      if (!absl::ascii_isspace(raw[0])) parent.clear();
      fields[parent + name] = value;
      if (parent.empty() && value.empty()) parent = name + ".";
    }
  }
  return OkStatus();
}

StatusOr<Fields> ReadProfile(const S3Settings::Profile& profile) {
  Fields fields;
  RETURN_IF_ERROR(
      ReadSection(profile.config_file, {profile.name, "profile " + profile.name}, fields));
  RETURN_IF_ERROR(ReadSection(profile.credentials_file, {profile.name}, fields));
  return fields;
}

StatusOr<AwsCredentials> AssumeRole(const S3Settings& settings,
                                    const S3Settings::WebIdentity& identity, HttpClient& client) {
  if (identity.role.empty()) return InvalidArgument("a web identity also needs AWS_ROLE_ARN");
  ASSIGN_OR_RETURN(const std::string token, Files().ReadAll(identity.token_file, kMaxFileBytes));
  const std::string form = fmt::format(
      "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}"
      "&WebIdentityToken={}",
      EscapeForUrl(identity.role), EscapeForUrl(settings.session_name),
      EscapeForUrl(Trimmed(token)));
  const std::string context = "cannot assume the role " + identity.role;
  const StatusOr<HttpResponse> response =
      client.Send({.method = "POST", .url = settings.sts_endpoint, .body = AsBytes(form)});
  RETURN_IF_ERROR(WithContext(response.status(), context));
  pugi::xml_document document;
  const bool parsed = document.load_buffer(response->body.data(), response->body.size());
  const pugi::xml_node found =
      document.document_element().child("AssumeRoleWithWebIdentityResult").child("Credentials");
  if (!parsed || found.empty()) return IoError("{}: {}", context, response->DescribeError());
  return AwsCredentials{found.child_value("AccessKeyId"), found.child_value("SecretAccessKey"),
                        found.child_value("SessionToken")};
}

}  // namespace

StatusOr<S3Settings> S3Settings::FromEnvironment() {
  S3Settings settings;
  const std::string home = Variable({"HOME"});
  const std::string named = Variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  settings.profile = {named.empty() ? "default" : named,
                      Variable({"AWS_SHARED_CREDENTIALS_FILE"}, home + "/.aws/credentials"),
                      Variable({"AWS_CONFIG_FILE"}, home + "/.aws/config")};
  ASSIGN_OR_RETURN(Fields fields, ReadProfile(settings.profile));
  if (!named.empty() && fields.empty()) {
    return InvalidArgument("neither {} nor {} has the profile \"{}\"",
                           settings.profile.credentials_file, settings.profile.config_file, named);
  }
  const auto field = [&](const char* name, const std::string& fallback = "") {
    return fields[name].empty() ? fallback : fields[name];
  };

  settings.region = Variable({"AWS_REGION", "AWS_DEFAULT_REGION"}, field("region", "us-east-1"));
  if (EscapeForUrl(settings.region) != settings.region)
    return InvalidArgument("\"{}\" is not the name of a region", settings.region);
  // An endpoint for each service would otherwise be ignored, and the rows would go to AWS.
  Fields services;
  if (!field("services").empty()) {
    RETURN_IF_ERROR(
        ReadSection(settings.profile.config_file, {"services " + field("services")}, services));
  }
  const auto endpoint = [&](const char* variable, const std::string& service) {
    const std::string own = field((service + ".endpoint_url").c_str(),  //
                                  services[service + ".endpoint_url"]);
    return Variable({variable, "AWS_ENDPOINT_URL"}, own.empty() ? field("endpoint_url") : own);
  };
  settings.endpoint = endpoint("AWS_ENDPOINT_URL_S3", "s3");
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  settings.sts_endpoint = endpoint("AWS_ENDPOINT_URL_STS", "sts");
  for (const std::string& url : {settings.endpoint, settings.sts_endpoint}) {
    if (!url.empty() && !url.starts_with("http://") && !url.starts_with("https://"))
      return InvalidArgument("AWS_ENDPOINT_URL must begin with https:// or http://");
  }
  if (settings.sts_endpoint.empty()) settings.sts_endpoint = "https://sts." + settings.Domain();

  ASSIGN_OR_RETURN(settings.http.attempts,
                   Number("AWS_MAX_ATTEMPTS", field("max_attempts", "10"), 100));
  ASSIGN_OR_RETURN(const int seconds, Number("SPARSEKV_S3_TIMEOUT", "30", 3600));
  settings.http.timeout = std::chrono::seconds(seconds);
  settings.http.ca_file =
      Variable({"AWS_CA_BUNDLE"}, field("ca_bundle", Variable({"SSL_CERT_FILE"})));

  settings.given = {Variable({"AWS_ACCESS_KEY_ID"}), Variable({"AWS_SECRET_ACCESS_KEY"}),
                    Variable({"AWS_SESSION_TOKEN"})};
  if (settings.given.key_id.empty() != settings.given.secret.empty())
    return InvalidArgument("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
  settings.web_identity = {Variable({"AWS_WEB_IDENTITY_TOKEN_FILE"}), Variable({"AWS_ROLE_ARN"})};
  settings.session_name =
      Variable({"AWS_ROLE_SESSION_NAME"}, field("role_session_name", "sparsekv"));
  return settings;
}

std::string S3Settings::Domain() const {
  return region + (region.starts_with("cn-") ? ".amazonaws.com.cn" : ".amazonaws.com");
}

StatusOr<AwsCredentials> S3Settings::FetchCredentials(HttpClient& client) const {
  if (!given.key_id.empty()) return given;
  if (!web_identity.token_file.empty()) return AssumeRole(*this, web_identity, client);
  ASSIGN_OR_RETURN(Fields fields, ReadProfile(profile));
  if (fields.contains("web_identity_token_file"))
    return AssumeRole(*this, {fields["web_identity_token_file"], fields["role_arn"]}, client);
  for (const char* other : {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (!fields.contains(other)) continue;
    return InvalidArgument(
        "the profile \"{}\" uses {}, which is not supported; set the variables that `aws configure "
        "export-credentials --format env` prints",
        profile.name, other);
  }
  AwsCredentials keys{fields["aws_access_key_id"], fields["aws_secret_access_key"],
                      fields["aws_session_token"]};
  if (!keys.key_id.empty() && !keys.secret.empty()) return keys;
  return InvalidArgument(
      "there are no credentials for S3; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
      "AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN, or put keys under [{}] in {}",
      profile.name, profile.credentials_file);
}

}  // namespace sparsekv
