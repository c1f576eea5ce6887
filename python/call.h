// How Python calls into the library: without the GIL, open to Ctrl-C, and never across a fork.
#pragma once

#include <absl/functional/function_ref.h>
#include <nanobind/nanobind.h>

#include <memory>

#include "base/status.h"

namespace sparsekv::python {

namespace nb = nanobind;

// `body` may not touch Python. Throws the Python exception for its error.
void RunUnlocked(absl::FunctionRef<Status()> body);

// The same, and returns the value if `body` gives a StatusOr.
template <typename Body>
auto Call(const Body& body) {
  using Result = decltype(body());
  if constexpr (std::is_same_v<Result, Status>) {
    RunUnlocked(body);
  } else {
    Result result;
    RunUnlocked([&] { return (result = body()).status(); });
    return *std::move(result);
  }
}

// Closing a store may take seconds.
void DropUnlocked(std::shared_ptr<void> object) noexcept;

// A library whose threads and locks do not survive a fork.
enum class Runtime : uint8_t { kGrpc, kRocksDb };
// Fails if an ancestor of this process used it before forking.
Status Claim(Runtime runtime);

// Rises by one in each forked child.
unsigned ForkDepth();

// An object that only the process that made it may use or destroy.
template <typename T>
class Owned {
 public:
  explicit Owned(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Owned(Owned&&) noexcept = default;
  Owned& operator=(Owned&&) = delete;
  ~Owned() {
    if (inherited()) std::ignore = new (std::nothrow) std::shared_ptr<T>(std::move(object_));
    if (object_) DropUnlocked(std::move(object_));
  }

  bool inherited() const { return depth_ != ForkDepth(); }

  const std::shared_ptr<T>& shared() const { return object_; }

  // Call, with the object as the argument of `body`.
  template <typename Body>
  auto With(const Body& body) const {
    return Call([&]() -> decltype(body(std::declval<T&>())) {
      if (!inherited()) return body(*object_);
      return FailedPrecondition(
          "this was opened before a fork, and only the parent may use it; start the process with "
          "the \"spawn\" method, and give it a client");
    });
  }

 private:
  std::shared_ptr<T> object_;
  unsigned depth_ = ForkDepth();
};

}  // namespace sparsekv::python
