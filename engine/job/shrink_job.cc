// The shrink job. In phase 0 every server reports the variable's clock. In phase 1 all move to the
// clock that the coordinator chose, and erase the rows that have expired.
#include <nlohmann/json.hpp>

#include "engine/job/job_bodies.h"

namespace sparsekv {

Status RunShrink(const JobContext& context, Job& job, const Json& request) {
  StoreState& state = context.state;
  ASSIGN_OR_RETURN(const VariablePtr variable,
                   state.catalog().Get(request.at("name").get<std::string>()));
  const Accessor& accessor = variable->accessor;
  if (accessor.spec().shape)
    return InVariable(InvalidArgument("it is dense, so it cannot shrink"), variable->name);
  Counters counters;
  state.commit_order().WithCommitsPaused([&] { counters = variable->counters(); });
  Json clock{{"clock", counters.users_clock()},
             {"periods", accessor.spec().expiry.value_or(Idle{0}).periods}};
  if (counters.clock_is_set) clock["clock_origin"] = counters.clock_origin;
  job.Reply({clock.dump()});

  ASSIGN_OR_RETURN(const Json sweep, job.NextJson());
  job.SetLease(kLongestLease);
  Shrinkage shrinkage{sweep.at("now"), sweep.at("min_norm")};
  if (sweep.contains("clock_origin")) shrinkage.clock_origin = sweep["clock_origin"].get<int64_t>();
  RETURN_IF_ERROR(CheckShrink({shrinkage.now, shrinkage.min_norm}));
  RETURN_IF_ERROR(CheckShrink({shrinkage.clock_origin}));
  shrinkage.now -= std::min(shrinkage.now, shrinkage.clock_origin.value_or(counters.clock_origin));
  const Accessor::Moment moment{.counters = {.clock = shrinkage.now}};
  uint64_t dropped = 0;
  const auto erase = [&](std::span<const Key> keys) -> Status {
    if (context.data_directory != nullptr)
      RETURN_IF_ERROR(context.data_directory->WaitForLogRoom());
    ASSIGN_OR_RETURN(const size_t rows, state.Shrink({WriteKind::kErase, variable->name, keys},
                                                     shrinkage, variable->table.get()));
    dropped += rows;
    return job.Progress(rows);
  };
  // An empty batch moves the clock, even if no row has expired.
  RETURN_IF_ERROR(erase({}));
  if (accessor.spec().expiry || accessor.spec().accessor || shrinkage.min_norm > 0) {
    RETURN_IF_ERROR(variable->table->FindKeys(
        [&](const Row& row) {
          return accessor.Expired(moment, shrinkage.min_norm, row.row_kind(), row.payload());
        },
        [&](std::span<const Key> keys) { return keys.empty() ? job.Progress(0) : erase(keys); }));
  }
  ASSIGN_OR_RETURN(const Receipt receipt, state.commit_order().Acknowledge());
  job.Reply({.json = Json{{"dropped", dropped}}.dump(), .receipt = receipt});
  return OkStatus();
}

}  // namespace sparsekv
