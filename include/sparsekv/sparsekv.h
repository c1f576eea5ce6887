// Start with store.h. sparsekv::engine provides it and LargeScaleKV, and sparsekv::rpc the rest.
//
// A program that compiles against these headers will compile against later ones, if it allows for
// this: classes gain methods, so only the library derives from them; structs gain members at the
// end; and enums and variants gain alternatives. Range, each struct's Fields, and a Role's
// attempt, servers_take_part and workers_job are the library's own. There is no stable ABI.
#pragma once

#include "sparsekv/client.h"
#include "sparsekv/communicator.h"
#include "sparsekv/fleet.h"
#include "sparsekv/large_scale_kv.h"
#include "sparsekv/logging.h"
#include "sparsekv/server.h"
#include "sparsekv/store.h"
