// Includes the whole API. Start reading at store.h. The library sparsekv::engine provides Store and
// LargeScaleKV, and sparsekv::rpc the other classes.
//
// Later versions may add methods, so do not derive from these classes. They may also add members at
// the end of structs, and alternatives to enums and variants. Range, each struct's Fields,
// Store::FindSchema, and a Role's attempt, servers_take_part and workers_job are for the library's
// own use. There is no stable ABI.
#pragma once

#include "sparsekv/client.h"
#include "sparsekv/communicator.h"
#include "sparsekv/fleet.h"
#include "sparsekv/large_scale_kv.h"
#include "sparsekv/logging.h"
#include "sparsekv/server.h"
#include "sparsekv/step_plan.h"
#include "sparsekv/store.h"
