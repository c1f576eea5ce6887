// The settings of a server that is part of a cluster under etcd.
#pragma once

#include "engine/engine.h"

namespace sparsekv {

struct EtcdOptions {
  std::string addresses;  // "host:port,host:port". Each may begin with "http://" or "https://".
  // Paths of PEM files. `tls_ca` turns TLS on.
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;
};

struct ReplicaOptions {
  EtcdOptions etcd;
  std::string cluster;
  // The first server's values found the cluster. Without one, a value is 1, or that of the
  // directory.
  std::optional<uint32_t> count;
  std::optional<uint32_t> copies;
  std::string advertise;  // Where others reach this server. By default, where it listens.
  std::string zone;
  // The authority that has signed the other servers' certificates. By default the one for clients'
  // certificates, or else this server's own certificate.
  std::string peer_ca;
  // The cluster chooses the index and the count.
  LargeScaleKV::Options store;
  Tuning tuning;
};

}  // namespace sparsekv
