// A shared_ptr for an object that must not outlive another.
#pragma once

#include <memory>

namespace sparsekv {

// Turns `object` into a shared_ptr that keeps `owner` alive until `object` has been destroyed.
template <typename T>
std::shared_ptr<T> ShareWithOwner(std::shared_ptr<void> owner, std::unique_ptr<T> object) {
  return {object.release(), [owner = std::move(owner)](T* kept) mutable {
            delete kept;
            owner.reset();
          }};
}

}  // namespace sparsekv
