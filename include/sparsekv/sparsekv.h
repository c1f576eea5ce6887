// Start with store.h. sparsekv::engine provides it and LargeScaleKV, and sparsekv::rpc the rest.
//
// Only the library derives from these classes, since they gain methods. Structs gain members at the
// end, and enums and variants gain alternatives. Range, each struct's Fields, and a Role's attempt,
// servers_take_part and workers_job are for the library's own use. There is no stable ABI.
#pragma once

#include "sparsekv/client.h"
#include "sparsekv/communicator.h"
#include "sparsekv/fleet.h"
#include "sparsekv/large_scale_kv.h"
#include "sparsekv/logging.h"
#include "sparsekv/server.h"
#include "sparsekv/store.h"
