#pragma once

#include <memory>

namespace sparsekv {

// Shares `object`, and keeps `owner` alive until it is gone.
template <typename T>
std::shared_ptr<T> ShareWithOwner(std::shared_ptr<void> owner, std::unique_ptr<T> object) {
  return {object.release(), [owner = std::move(owner)](T* kept) mutable {
            delete kept;
            owner.reset();
          }};
}

}  // namespace sparsekv
