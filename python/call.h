// How Python calls into the library. A call releases the GIL and can be ended by Ctrl-C. A forked
// child may not use the objects of its parent.
#pragma once

#include <absl/functional/function_ref.h>
#include <nanobind/nanobind.h>

#include <memory>

#include "base/status.h"

namespace sparsekv::python {

namespace nb = nanobind;

// Runs `body`, which must not touch Python objects. If it fails, throws the Python exception for
// its status.
void RunWithoutGil(absl::FunctionRef<Status()> body);

// RunWithoutGil for a `body` that returns a Status or a StatusOr. Returns the value, if any.
template <typename Body>
auto Call(const Body& body) {
  using Result = decltype(body());
  if constexpr (std::is_same_v<Result, Status>) {
    RunWithoutGil(body);
  } else {
    Result result;
    RunWithoutGil([&] { return (result = body()).status(); });
    return *std::move(result);
  }
}

// Releases the GIL while it drops the reference, since closing a store may take seconds.
void DestroyWithoutGil(std::shared_ptr<void> object) noexcept;

// A library whose threads and locks do not survive a fork.
enum class Runtime : uint8_t { kGrpc, kRocksDb };
// Notes that this process uses `runtime`. Fails if an ancestor used it before forking.
Status Claim(Runtime runtime);

// Rises by one in each forked child.
unsigned ForkDepth();

// Has `function` called once, before this thread next uses a store, a communicator or a group. That
// keeps lookups that were put off in their order. The function must live as long as the module.
void CallBeforeNextUse(nb::handle function);
void BeforeUse();

// Holds an object that only the process that made it may use or destroy. A forked child leaks the
// object, since its threads exist only in the parent.
template <typename T>
class Owned {
 public:
  explicit Owned(std::shared_ptr<T> object) : object_(std::move(object)) {}
  Owned(Owned&&) noexcept = default;
  Owned& operator=(Owned&&) = delete;
  ~Owned() {
    if (inherited()) std::ignore = new (std::nothrow) std::shared_ptr<T>(std::move(object_));
    if (object_) DestroyWithoutGil(std::move(object_));
  }

  // Whether this process is a forked child of the one that made the object.
  bool inherited() const { return depth_ != ForkDepth(); }

  const std::shared_ptr<T>& shared() const { return object_; }

  // Runs `body(object)` through Call. It fails in a forked child.
  template <typename Body>
  auto With(const Body& body) const {
    BeforeUse();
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
