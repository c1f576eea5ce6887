#include "base/hash.h"

#include <fmt/format.h>

#include <random>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
#ifdef SPARSEKV_HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h>  // Picks the widest vectors at run time.
#endif

namespace sparsekv {

uint64_t HashBytes(Bytes bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

struct Checksum::State {
  XXH3_state_t xxh3;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->xxh3); }

Checksum::~Checksum() = default;

void Checksum::Add(Bytes bytes) { XXH3_64bits_update(&state_->xxh3, bytes.data(), bytes.size()); }

uint64_t Checksum::value() const { return XXH3_64bits_digest(&state_->xxh3); }

std::string Hex(uint64_t value) { return fmt::format("{:016x}", value); }

uint64_t RandomId() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

}  // namespace sparsekv
