#include "tools/serve/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace sparsekv {
namespace {

constexpr size_t kMaxLineBytes = 1 << 16;
constexpr int kCannotRun = 127;

Status SystemError(std::string_view what) {
  return IoError("cannot {}: {}", what, std::generic_category().message(errno));
}

[[noreturn]] void PassSignalsOn(pid_t supervisor, const sigset_t& signals) {
  for (int status = 0, signal = 0;;) {
    sigwait(&signals, &signal);
    if (signal != SIGCHLD) kill(supervisor, signal);
    if (waitpid(supervisor, &status, WNOHANG) == supervisor)
      _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
  }
}

// Runs in a newly forked child, and replaces it with `command`.
[[noreturn]] void ExecChild(std::vector<std::string>& command,
                            const Supervisor::Environment& environment, pid_t parent, int out,
                            int err) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(kCannotRun);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  for (const int ignored : {SIGPIPE, SIGTTOU}) std::signal(ignored, SIG_DFL);
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(words[0], words.data());
  fmt::print(stderr, "{}\n", MessageOf(SystemError("run " + command[0])));
  _exit(kCannotRun);
}

// This process's children, including the orphans that it has adopted as a subreaper. Their ids
// cannot be reused until it reaps them, so they are safe to kill.
std::vector<pid_t> OwnChildren() {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    std::stringstream file;
    file << std::ifstream(entry->path() / "stat").rdbuf();
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    const std::string stat = file.str();
    pid_t pid = 0;
    pid_t parent = 0;
    char state = 0;
    if (file >> pid && std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent &&
        parent == getpid()) {
      children.push_back(pid);
    }
  }
  return children;
}

}  // namespace

Status Supervisor::Child::outcome() const {
  const int status = wait_status.value_or(0);
  if (WIFSIGNALED(status)) return Aborted("{} was killed by signal {}", name, WTERMSIG(status));
  return status == 0 ? OkStatus() : Aborted("{} exited with status {}", name, WEXITSTATUS(status));
}

StatusOr<std::unique_ptr<Supervisor>> Supervisor::Begin() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT}) sigaddset(&signals, signal);
  // Treat SIGHUP as a stop signal, unless it is already ignored, as under nohup.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) {
    std::signal(SIGHUP, SIG_DFL);
    sigaddset(&signals, SIGHUP);
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  const pid_t first = getpid();
  const pid_t second = fork();
  if (second < 0) return SystemError("start a process");
  if (second != 0) PassSignalsOn(second, signals);

  setpgid(0, 0);
  for (const int ignored : {SIGPIPE, SIGTTOU}) std::signal(ignored, SIG_IGN);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != first) return Aborted("the launcher has ended");
  const int descriptor = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
  if (descriptor < 0) return SystemError("watch for signals");
  return std::make_unique<Supervisor>(descriptor);
}

Supervisor::~Supervisor() {
  // Repeat, because this process adopts the children of each process that it kills.
  for (std::vector<pid_t> children; !(children = OwnChildren()).empty();) {
    const auto unkillable =
        std::ranges::remove_if(children, [](pid_t pid) { return kill(pid, SIGKILL) != 0; });
    children.erase(unkillable.begin(), unkillable.end());
    if (children.empty()) break;
    for (const pid_t pid : children) waitpid(pid, nullptr, 0);
  }
  for (int tries = 0; !pipes_.empty() && tries < 100; ++tries) Poll(10);
  close(signals_);
}

StatusOr<const Supervisor::Child*> Supervisor::Start(std::string name,
                                                     std::vector<std::string> command,
                                                     const Environment& environment, bool greets) {
  std::array<int, 2> out{};
  std::array<int, 2> err{};
  if (pipe2(out.data(), O_CLOEXEC) != 0 || pipe2(err.data(), O_CLOEXEC) != 0)
    return SystemError("make a pipe for " + name);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError("start " + name);
  if (pid == 0) ExecChild(command, environment, parent, out[1], err[1]);
  // The child calls setpgid too. This call ensures that its group exists before Stop signals it.
  setpgid(pid, pid);
  close(out[1]);
  close(err[1]);
  Child& child = children_.emplace_back(Child{std::move(name), pid});
  pipes_.push_back({out[0], &child, stdout, greets});
  pipes_.push_back({err[0], &child, stderr, false});
  return &child;
}

// Forwards the pipe's complete lines. Returns false at the end of its output.
bool Supervisor::Forward(Pipe& pipe) {
  std::array<char, kMaxLineBytes> buffer;
  const ssize_t count = read(pipe.descriptor, buffer.data(), buffer.size());
  const bool more = count > 0;
  std::string& text = pipe.pending.append(buffer.data(), more ? count : 0);
  if (!text.empty() && !text.ends_with('\n') &&
      (!more || text.size() - (text.rfind('\n') + 1) >= kMaxLineBytes)) {
    text += '\n';
  }
  std::string lines;
  size_t begin = 0;
  for (size_t end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1) {
    const std::string_view line = std::string_view(text).substr(begin, end - begin);
    if (std::exchange(pipe.greets, false)) {
      pipe.child->greeting = line;
    } else {
      lines += fmt::format("[{}] {}\n", pipe.child->name, line);
    }
  }
  text.erase(0, begin);
  std::fwrite(lines.data(), 1, lines.size(), pipe.to);
  std::fflush(pipe.to);
  return more;
}

void Supervisor::Reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    for (Child& child : children_) {
      if (child.pid == pid && !child.wait_status) child.wait_status = status;
    }
  }
}

int Supervisor::Poll(int timeout_ms) {
  std::vector<pollfd> watched{{signals_, POLLIN, 0}};
  for (const Pipe& pipe : pipes_) watched.push_back({pipe.descriptor, POLLIN, 0});
  poll(watched.data(), watched.size(), timeout_ms);
  size_t next = 1;
  pipes_.remove_if([&](Pipe& pipe) {
    return watched[next++].revents != 0 && !Forward(pipe) && close(pipe.descriptor) == 0;
  });
  int signal = 0;
  for (signalfd_siginfo info{}; read(signals_, &info, sizeof info) > 0;) {
    if (info.ssi_signo != SIGCHLD) signal = static_cast<int>(info.ssi_signo);
  }
  Reap();
  return signal;
}

Status Supervisor::RunUntil(absl::FunctionRef<bool()> done,
                            std::optional<std::chrono::seconds> limit) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    if (const int signal = Poll(200); signal != 0) return Aborted("stopped by signal {}", signal);
    if (limit && std::chrono::steady_clock::now() - start > *limit)
      return absl::DeadlineExceededError(fmt::format("gave up after {} s", limit->count()));
  }
  return OkStatus();
}

void Supervisor::Stop(std::span<const Child* const> children, std::chrono::seconds patience) {
  const auto running = [](const Child* child) { return !child->wait_status.has_value(); };
  for (const int signal : {SIGTERM, SIGKILL}) {
    for (const Child* child : children) {
      if (running(child)) kill(-child->pid, signal);
    }
    RunUntil([&] { return std::ranges::none_of(children, running); }, patience).IgnoreError();
  }
}

}  // namespace sparsekv
