// Start with store.h. sparsekv::engine provides everything but Client and Server.
#pragma once

#include "sparsekv/client.h"
#include "sparsekv/large_scale_kv.h"
#include "sparsekv/server.h"
#include "sparsekv/store.h"
