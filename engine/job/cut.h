// A cut is an instant of the whole cluster that no write straddles. Every server holds new writes
// back, and lets through those that another server has already logged. Saves fix their rows at a
// cut, and changes of the catalog take effect at one. This file has both sides.
#pragma once

#include "engine/job/job_bodies.h"
#include "engine/job/job_session.h"

namespace sparsekv {

struct CutRules {
  // Whether to wait for the writes that are half done. If not, they are only listed.
  bool drain = true;
  // Whether to return Stale unless all servers have finished the same changes.
  bool in_step = true;
};

struct CutOutcome {
  JobSession::Replies replies;
  size_t partial_writes = 0;  // The writes that were still half done.
};

// The client's side. Once the writes are held, it sends every server `command`, a JSON object, and
// returns their replies. Throws on bad JSON, so call it inside CatchBadJson.
StatusOr<CutOutcome> MakeCut(JobSession& session, CutRules rules, Json command);

// A server at the cut. Destroying `hold` lets writes go on.
struct AtCut {
  std::unique_ptr<OpenChanges::Change> turn;  // It keeps other cuts out.
  std::unique_ptr<Barriers::Barrier> hold;
  std::string command;
  Sequences partial_writes;
};

// The server's side. It serves MakeCut's phases until the last, to which the caller must reply.
// Throws on bad JSON, so call it inside CatchBadJson.
StatusOr<AtCut> AwaitCut(const JobContext& context, Job& job);

}  // namespace sparsekv
