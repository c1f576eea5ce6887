// A primary's side of a resize: it sends its rows to the builders of the new shares, and then those
// that have changed, until the client seals it. A drain uses the job to keep other jobs out, and to
// log the mail. rpc/client/resize.cc has the client's side, and docs/protocol.md lists the
// commands.
#pragma once

#include "engine/job/job_bodies.h"
#include "rpc/client/locate.h"
#include "rpc/group/group_host.h"
#include "rpc/replica/brake.h"
#include "rpc/replica/next_copy.h"

namespace sparsekv {

struct ResizeContext {
  const JobContext& store;
  GroupHost& groups;
  LiveMembership& membership;
  const Dialer& dial;
  NextCopy& next_copy;
  Brake& brake;
};

// Throws on bad JSON, so call it inside CatchBadJson.
Status RunResizeJob(const ResizeContext& context, Job& job);

}  // namespace sparsekv
