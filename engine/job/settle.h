// Forms a client's view of the cluster. On the way it finishes or undoes the changes whose clients
// have gone, and finds out whether the servers belong together and have all of their rows.
#pragma once

#include "engine/job/participants.h"

namespace sparsekv {

// `known` is the client's last sound view, or null. Servers of different clusters are an error,
// while lost rows are reported in View::loss. The cluster may be one that is not yet founded.
// Returns Stale if a change stays half finished for long.
StatusOr<ViewPtr> Settle(Participants& servers, const View* known);

// Commits or undoes a change that this server has promised.
Status FinishChange(Participants& servers, ViewPtr view, size_t server, uint64_t change,
                    bool commit);

// The error for a cluster in which a server has lost rows.
Status LossOf(std::string_view server, std::string_view what_happened);

}  // namespace sparsekv
