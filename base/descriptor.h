#pragma once

#include <absl/functional/function_ref.h>

namespace sparsekv {

// Owns a file descriptor, which a forked child closes at once. A child that kept it, such as a
// DataLoader's worker, would hold a lock or a port after its parent had died.
class Descriptor {
 public:
  // Takes what `open` returns, which may be -1 with errno set. A fork waits for `open` meanwhile.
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
