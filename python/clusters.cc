// Binds server options, groups, communicators and fleets.
#include <nanobind/stl/map.h>

#include <cstdlib>

#include "base/share_with_owner.h"
#include "python/bindings.h"

namespace sparsekv::python {
namespace {

using Seconds = std::optional<double>;
using GroupHandle = Owned<Group>;
using FleetHandle = Owned<Fleet>;
using CommunicatorHandle = Owned<Communicator>;

Group::Timeout ToTimeout(Seconds seconds) {
  return seconds ? std::optional(FromSeconds(*seconds)) : std::nullopt;
}

// Wraps a method so that it runs without the GIL. Its parameters must not be Python objects.
template <typename T, typename Result, typename... Parameters>
auto WithoutGil(Result (T::*method)(Parameters...)) {
  return [method](const Owned<T>& self, std::decay_t<Parameters>... arguments) {
    return self.With([&](T& object) { return (object.*method)(arguments...); });
  };
}

template <typename T>
void Abort(const Owned<T>& self, const nb::bytes& reason) {
  const std::string text = FromBytes(reason);
  if (!self.inherited()) self.With([&](T& object) { return object.Abort(text), OkStatus(); });
}

template <typename T>
void Stop(const Owned<T>& self) {
  if (!self.inherited()) self.With([](T& object) { return object.Stop(); });
}

// Keeps the object until the process exits, and then stops it, or aborts it if the exit status is
// not 0. Python's own exit handlers run earlier, and are not told the status.
template <typename T>
void EndWithProcess(const Owned<T>& self) {
  if (self.inherited()) return;
  using Kept = std::pair<std::shared_ptr<T>, unsigned>;
  const auto end = [](int status, void* pointer) {
    if (static_cast<Kept*>(pointer)->second != ForkDepth()) return;
    const std::unique_ptr<Kept> kept(static_cast<Kept*>(pointer));
    if (status != 0) kept->first->Abort(fmt::format("it exited with status {}", status));
    if (const Status stopped = kept->first->Stop(); !stopped.ok())
      fmt::print(stderr, "sparsekv: the trainer did not stop cleanly: {}\n", MessageOf(stopped));
  };
  on_exit(end, new Kept(self.shared(), ForkDepth()));
}

void BindGroup(nb::module_& module) {
  nb::class_<GroupHandle>(module, "Group")
      .def("__init__",
           [](GroupHandle* self, const StoreHandle& store, const std::string& name,
              const std::string& job, uint32_t rank, uint32_t size, double timeout) {
             auto joined = store.With([&](Store& inner) {
               return Group::Join(inner, {name, job, rank, size, FromSeconds(timeout)});
             });
             new (self) GroupHandle(ShareWithOwner(store.shared(), std::move(joined)));
           })
      .def("leave", WithoutGil(&Group::Leave))
      .def("abort", Abort<Group>)
      .def(
          "all_gather",
          [](const GroupHandle& self, const nb::bytes& data, Seconds timeout) {
            const std::string own = FromBytes(data);
            std::vector<std::optional<nb::bytes>> all;
            for (const auto& each : self.With(
                     [&](Group& group) { return group.AllGather(own, ToTimeout(timeout)); })) {
              all.push_back(each ? std::optional(ToBytes(*each)) : std::nullopt);
            }
            return all;
          },
          nb::arg(), nb::arg().none())
      .def("send",
           [](const GroupHandle& self, uint32_t rank, int64_t tag, const nb::bytes& data) {
             const std::string own = FromBytes(data);
             self.With([&](Group& group) { return group.Send(rank, tag, own); });
           })
      .def(
          "receive",
          [](const GroupHandle& self, Seconds timeout) {
            const Message message =
                self.With([&](Group& group) { return group.Receive(ToTimeout(timeout)); });
            return nb::make_tuple(message.sender, message.tag, ToBytes(message.data));
          },
          nb::arg().none());
}

nb::dict ToArrays(Communicator::DenseValues values) {
  nb::dict arrays;
  for (auto& [name, value] : values) arrays[name.c_str()] = ToArray<float>(std::move(value));
  return arrays;
}

void BindCommunicator(nb::module_& module) {
  using Options = Communicator::Options;
  nb::enum_<Communicator::Mode>(module, "Mode")
      .value("sync", Communicator::Mode::kSync)
      .value("async", Communicator::Mode::kAsync)
      .value("half_async", Communicator::Mode::kHalfAsync)
      .value("geo", Communicator::Mode::kGeo);
  nb::class_<Options>(module, "CommunicatorOptions")
      .def(nb::init())
      .def_rw("mode", &Options::mode)
      .def_rw("rank", &Options::rank)
      .def_rw("world_size", &Options::world_size)
      .def_rw("job", &Options::job)
      .def_rw("threads", &Options::threads)
      .def_rw("queue_size", &Options::queue_size)
      .def_rw("geo_steps", &Options::geo_steps)
      .def_rw("geo_memory_bytes", &Options::geo_memory_bytes)
      .def("set_timeout",
           [](Options& self, double seconds) { self.timeout = FromSeconds(seconds); });

  nb::class_<CommunicatorHandle>(module, "Communicator")
      .def("__init__",
           [](CommunicatorHandle* self, const StoreHandle& store, const Options& options) {
             auto opened =
                 store.With([&](Store& inner) { return Communicator::Open(inner, options); });
             new (self) CommunicatorHandle(ShareWithOwner(store.shared(), std::move(opened)));
           })
      .def("as_store", [](const CommunicatorHandle& self) { return StoreHandle(self.shared()); })
      .def("options", [](const CommunicatorHandle& self) { return self.shared()->options(); })
      .def("is_running",
           [](const CommunicatorHandle& self) {
             return !self.inherited() && self.shared()->IsRunning();
           })
      .def("start", WithoutGil(&Communicator::Start))
      .def("stop", Stop<Communicator>)
      .def("abort", Abort<Communicator>)
      .def("end_with_process", EndWithProcess<Communicator>)
      .def("step", WithoutGil(&Communicator::Step))
      .def("finish_thread", WithoutGil(&Communicator::FinishThread))
      .def("flush", WithoutGil(&Communicator::Flush))
      .def("trainers",
           [](const CommunicatorHandle& self) {
             return GroupHandle(WithoutGil(&Communicator::Trainers)(self));
           })
      .def("init_params", [](const CommunicatorHandle& self,
                             const std::map<std::string, Array<const float>>& given) {
        Communicator::DenseValues values;
        for (const auto& [name, array] : given)
          values[name].assign(View(array).begin(), View(array).end());
        self.With([&](Communicator& communicator) { return communicator.InitParams(values); });
        return ToArrays(std::move(values));
      });
}

void BindFleet(nb::module_& module) {
  nb::class_<Role>(module, "Role")
      .def("__init__", [](Role* self) { new (self) Role(Call(&Role::FromEnvironment)); })
      .def_ro("is_server", &Role::is_server)
      .def_ro("index", &Role::index)
      .def_ro("workers", &Role::workers)
      .def_ro("servers", &Role::servers)
      .def_prop_ro("job", &Role::workers_job);
  nb::enum_<Fleet::World>(module, "World")
      .value("worker", Fleet::World::kWorkers)
      .value("server", Fleet::World::kServers)
      .value("all", Fleet::World::kAll);

  nb::class_<FleetHandle>(module, "Fleet")
      .def("__init__",
           [](FleetHandle* self, const Role& role, const Client::Options& client) {
             if (!role.servers.empty()) Call([] { return Claim(Runtime::kGrpc); });
             new (self) FleetHandle(Fleet::Init(role, client));
           })
      .def("init_server",
           [](const FleetHandle& self, const LargeScaleKV::Options& store,
              const Server::Options& server) {
             self.With([&](Fleet& fleet) -> Status {
               RETURN_IF_ERROR(Claim(Runtime::kRocksDb));
               return fleet.InitServer(store, server);
             });
           })
      .def("run_server", WithoutGil(&Fleet::RunServer))
      .def("init_worker",
           [](const FleetHandle& self, const Communicator::Options& options) {
             return CommunicatorHandle(WithoutGil(&Fleet::InitWorker)(self, options));
           })
      .def("init_model",
           [](const FleetHandle& self, const nb::bytes& directory) {
             WithoutGil (&Fleet::InitModel)(self, FromBytes(directory));
           })
      .def("save_model",
           [](const FleetHandle& self, const nb::bytes& directory, bool incremental) {
             WithoutGil (&Fleet::SaveModel)(self, FromBytes(directory),
                                            SaveOptions{.incremental = incremental});
           })
      .def("members",
           [](const FleetHandle& self, Fleet::World world) {
             return GroupHandle(WithoutGil(&Fleet::Members)(self, world));
           })
      .def("stop", Stop<Fleet>)
      .def("abort", Abort<Fleet>)
      .def("end_with_process", EndWithProcess<Fleet>);
}

}  // namespace

void BindClusters(nb::module_& module) {
  nb::class_<Server::Options>(module, "ServerOptions")
      .def("__init__",
           [](Server::Options* self, const std::string& listen, const nb::bytes& save_root,
              bool insecure, const nb::bytes& tls_cert, const nb::bytes& tls_key,
              const nb::bytes& tls_ca, const std::string& metrics) {
             new (self) Server::Options{listen,
                                        FromBytes(save_root),
                                        /*token=*/"",
                                        insecure,
                                        FromBytes(tls_cert),
                                        FromBytes(tls_key),
                                        FromBytes(tls_ca),
                                        metrics};
           });
  BindGroup(module);
  BindCommunicator(module);
  BindFleet(module);
}

}  // namespace sparsekv::python
