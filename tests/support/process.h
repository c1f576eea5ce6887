// Child processes and scratch directories, for tests and benchmarks. Failures throw.
#pragma once

#include <sys/types.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/files.h"

namespace sparsekv {

using Arguments = std::vector<std::string>;

inline void Must(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const Path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  Path path_;
};

std::string ReadFile(const Path& path);
void WriteFile(const Path& path, std::string_view contents);
uint64_t TreeBytes(const Path& directory);

// A field of /proc/PID/status, such as "VmRSS".
uint64_t MemoryBytes(pid_t pid, const std::string& field);

// A child process. It is killed when this object is destroyed, or when the thread that started it
// exits.
class Process {
 public:
  // Standard error goes to `error_file` if there is one.
  explicit Process(const Arguments& command, const std::string& error_file = "");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // The next line of standard output, or nullopt at its end.
  std::optional<std::string> ReadLine() const;
  void Signal(int signal) const;
  // The exit status, or 128 plus the signal.
  int Wait();
  pid_t pid() const { return pid_; }

 private:
  pid_t pid_;
  int output_;
};

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

Outcome RunSparsekv(Arguments arguments);

// `sparsekv serve`, on a loopback port that it keeps across restarts.
class ServerProcess {
 public:
  explicit ServerProcess(Arguments flags);

  void Start();
  // Like Start, but does not wait until the server listens.
  void Launch();
  void Kill() { process_.reset(); }
  // Sends SIGTERM, and throws unless the server then exits with 0.
  void Stop();

  const std::string& address() const { return address_; }
  const Process& process() const { return *process_; }

 private:
  Arguments flags_;
  // Clients connect from 127.0.0.1, so none of them takes this port while the server is down.
  std::string address_ = "127.0.0.2:0";
  TempDir logs_;
  std::unique_ptr<Process> process_;
};

// Several servers. `root` holds their data directories, and is the save root of each.
class ServerGroup {
 public:
  ServerGroup(const Path& root, size_t count, const Arguments& flags);

  ServerProcess& operator[](size_t index) { return *servers_[index]; }
  std::string addresses() const;
  void Stop();
  void Start();

 private:
  std::vector<std::unique_ptr<ServerProcess>> servers_;
};

}  // namespace sparsekv
