#include "tests/support/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <sstream>

namespace sparsekv {
namespace {

constexpr int kLongestSilenceMs = 600'000;

void Check(bool ok, const std::string& what) {
  if (!ok) throw std::runtime_error(what);
}

}  // namespace

TempDir::TempDir() {
  std::string name = std::filesystem::temp_directory_path() / "sparsekv-XXXXXX";
  Check(mkdtemp(name.data()) != nullptr, "cannot create " + name);
  path_ = std::filesystem::canonical(name);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string ReadFile(const Path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

void WriteFile(const Path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  Check((file << contents).flush().good(), "cannot write " + path.native());
}

uint64_t TreeBytes(const Path& directory) {
  // A running store may delete files while we look.
  uint64_t bytes = 0;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(directory, error)) {
    const uint64_t size = entry.is_directory(error) ? TreeBytes(entry) : entry.file_size(error);
    if (!error) bytes += size;
  }
  return bytes;
}

uint64_t MemoryBytes(pid_t pid, const std::string& field) {
  const std::string status = ReadFile(fmt::format("/proc/{}/status", pid));
  return std::stoull(status.substr(status.find(field + ":") + field.size() + 1)) * kKiB;
}

Process::Process(const Arguments& command, const std::string& error_file) {
  std::vector<char*> argv;
  for (const std::string& argument : command) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  std::array<int, 2> ends{};
  Check(pipe2(ends.data(), O_CLOEXEC) == 0, "pipe");
  pid_ = fork();
  Check(pid_ >= 0, "fork");
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    if (!error_file.empty())
      dup2(open(error_file.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600), STDERR_FILENO);
    execvp(argv[0], argv.data());
    _exit(127);
  }
  close(ends[1]);
  output_ = ends[0];
}

Process::~Process() {
  if (pid_ > 0) {
    Signal(SIGKILL);
    Wait();
  }
  close(output_);
}

std::optional<std::string> Process::ReadLine() const {
  std::string line;
  for (char c = 0;; line += c) {
    pollfd readable{output_, POLLIN, 0};
    Check(poll(&readable, 1, kLongestSilenceMs) == 1, "the process says nothing");
    if (read(output_, &c, 1) != 1) return line.empty() ? std::nullopt : std::optional(line);
    if (c == '\n') return line;
  }
}

void Process::Signal(int signal) const {
  if (pid_ > 0) kill(pid_, signal);
}

int Process::Wait() {
  int status = 0;
  waitpid(std::exchange(pid_, -1), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

Outcome RunSparsekv(Arguments arguments) {
  const TempDir scratch;
  arguments.insert(arguments.begin(), SPARSEKV_COMMAND);
  Process process(arguments, scratch / "err");
  Outcome outcome;
  while (const auto line = process.ReadLine()) outcome.out += *line + "\n";
  outcome.status = process.Wait();
  outcome.err = ReadFile(scratch / "err");
  return outcome;
}

ServerProcess::ServerProcess(Arguments flags) : flags_(std::move(flags)) { Start(); }

void ServerProcess::Launch() {
  Arguments command{SPARSEKV_COMMAND, "serve", "--listen", address_};
  command.insert(command.end(), flags_.begin(), flags_.end());
  process_ = std::make_unique<Process>(command, logs_ / "err");
}

void ServerProcess::Start() {
  constexpr std::string_view kReady = "listening on ";
  Launch();
  const std::string line = process_->ReadLine().value_or("");
  Check(line.starts_with(kReady), "the server did not start:\n" + ReadFile(logs_ / "err"));
  address_ = line.substr(kReady.size());
}

void ServerProcess::Stop() {
  if (!process_) return;
  process_->Signal(SIGTERM);
  const int status = process_->Wait();
  process_.reset();
  Check(status == 0,
        fmt::format("the server exited with {}:\n{}", status, ReadFile(logs_ / "err")));
}

ServerGroup::ServerGroup(const Path& root, size_t count, const Arguments& flags) {
  for (size_t i = 0; i < count; ++i) {
    Arguments own{"--dir",       root / fmt::format("server-{}-of-{}", i, count),
                  "--save-root", root,
                  "--index",     std::to_string(i),
                  "--count",     std::to_string(count)};
    own.insert(own.end(), flags.begin(), flags.end());
    servers_.push_back(std::make_unique<ServerProcess>(own));
  }
}

std::string ServerGroup::addresses() const {
  std::string list;
  for (const auto& server : servers_) list += (list.empty() ? "" : ",") + server->address();
  return list;
}

void ServerGroup::Stop() {
  for (const auto& server : servers_) server->Stop();
}

void ServerGroup::Start() {
  for (const auto& server : servers_) server->Start();
}

}  // namespace sparsekv
