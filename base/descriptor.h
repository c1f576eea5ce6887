// A file descriptor that forked children do not inherit.
#pragma once

#include <absl/functional/function_ref.h>

namespace sparsekv {

// Owns a file descriptor, and closes it in a forked child at once. A child that kept it, such as a
// DataLoader's worker, would hold a lock or a port after its parent had died.
class Descriptor {
 public:
  // Calls `open` and owns the result, which may be -1 with errno set. A fork on another thread
  // waits until `open` has returned.
  explicit Descriptor(absl::FunctionRef<int()> open);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  // -1 if `open` failed, and in a forked child.
  int get() const { return number_; }

 private:
  int number_ = -1;
};

}  // namespace sparsekv
