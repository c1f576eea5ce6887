// Start with store.h. sparsekv::engine provides it and LargeScaleKV, and sparsekv::rpc the rest.
#pragma once

#include "sparsekv/client.h"
#include "sparsekv/communicator.h"
#include "sparsekv/fleet.h"
#include "sparsekv/large_scale_kv.h"
#include "sparsekv/server.h"
#include "sparsekv/store.h"
