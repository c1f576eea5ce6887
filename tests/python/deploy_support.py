"""Helm, Prometheus, and a stand-in for the kubelet that runs the chart's pods as processes."""

import contextlib
import functools
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from copies_support import poll
from support import COMMAND, ROOT, isolated, run

CHART = ROOT / "deploy/helm/sparsekv"
MONITORING = ROOT / "deploy/monitoring"
RELEASE, NAMESPACE = "ads", "shop"
REQUIRED = {"image": {"repository": "sparsekv"}, "tokenSecret": "token"}
# The test's own address on the pods' network, which reaches nothing else.
GATEWAY = "192.0.2.1"


def in_private_network(test):
    """Runs the test in a pytest of its own, with its own network, mounts and processes.

    The network has only loopback at first. No process outlives the test.
    """

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        if os.environ.get("SPARSEKV_TEST_IS_ISOLATED"):
            test(*arguments, **fixtures)
            return
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        unshare = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        pytest = [sys.executable, "-m", "pytest", "-q", "-m", "deploy", "-p", "no:cacheprovider"]
        pytest += ["--tb=short", f"--basetemp={fixtures['tmp_path'] / 'isolated'}", name]
        env = {"SPARSEKV_TEST_IS_ISOLATED": "1", "no_proxy": "*", "no_grpc_proxy": "*"}
        env |= {name: "" for name in os.environ if name.lower().endswith(("p_proxy", "s_proxy"))}
        run(isolated([*unshare, *pytest]), cwd=ROOT, env=env, timeout=500)

    return wrapper


@contextlib.contextmanager
def background(command, log_path):
    """A process that is killed at the end. The end of its log is printed if the test fails."""
    with (
        log_path.open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        except BaseException:
            print(f"--- {log_path.name}", *log_path.read_text().splitlines()[-20:], sep="\n")
            raise
        finally:
            process.kill()


def helm(*arguments, values, **options):
    return run(["helm", *arguments, "--values=-"], input=json.dumps(REQUIRED | values), **options)


def render(values):
    text = helm("template", RELEASE, CHART, "--namespace", NAMESPACE, values=values).stdout
    return [each for each in yaml.safe_load_all(text) if each]


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def selects(selector, labels):
    return selector.items() <= labels.items()


def certificate(directory, *names):
    """Returns the keys of a Secret with a new authority, and its certificate for these names."""
    directory.mkdir()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
    run(f"{request} -subj /CN=authority -keyout ca.key -out ca.crt".split(), cwd=directory)
    signed = "-CA ca.crt -CAkey ca.key -subj /CN=server -addext basicConstraints=CA:FALSE"
    signed += f" -addext subjectAltName={','.join(names)} -keyout tls.key -out tls.crt"
    run(f"{request} {signed}".split(), cwd=directory)
    return {name: (directory / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10):
        return True


@contextlib.contextmanager
def prometheus(root, discovery, token="unused"):
    """Runs it on scrape.yaml, with `discovery` to find the pods. Yields a function for its API."""
    config = yaml.safe_load((MONITORING / "scrape.yaml").read_text())
    [job] = config["scrape_configs"]
    job |= {"scrape_interval": "1s"} | discovery
    config["global"] = {"evaluation_interval": "1s"}
    (root / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (root / job["basic_auth"]["password_file"]).write_text(token)
    shutil.copy(MONITORING / "alerts.yaml", root)
    address = "127.0.0.1:9999"

    def get(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url) as reply:
            return json.load(reply)["data"]

    command = ["prometheus", f"--config.file={root}/prometheus.yaml"]
    command += [f"--storage.tsdb.path={root}/series", f"--web.listen-address={address}"]
    with background(command, root / "prometheus.log"):
        poll(lambda: answers(f"http://{address}/-/ready"))
        yield get


def expand(text, variables):
    """Replaces $$ and $(NAME), as the kubelet does."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text
    )


class Pod:
    """A container as a process, with its own address and a read-only root that has its mounts."""

    def __init__(self, release, workload, index):
        self.release, self.workload = release, workload
        self.name = f"{workload['metadata']['name']}-{index}"
        template = workload["spec"]["template"]
        self.spec, self.labels = template["spec"], dict(template["metadata"]["labels"])
        if workload["kind"] == "StatefulSet":
            self.labels["apps.kubernetes.io/pod-index"] = str(index)
        [self.container] = self.spec["containers"]
        self.node = f"node-{index // 2}"
        self.directory = release.root / self.name
        self.process = self.address = None

    def variables(self):
        fields = {"metadata.name": self.name, "spec.nodeName": self.node}
        fields |= {f"metadata.labels['{key}']": value for key, value in self.labels.items()}
        variables = {}
        for source in self.container.get("envFrom", []):
            variables |= self.release.secrets[source["secretRef"]["name"]]
        for each in self.container["env"]:
            if "value" in each:
                variables[each["name"]] = expand(each["value"], variables)
            else:
                variables[each["name"]] = fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        return variables

    def volumes(self):
        """Makes each volume's directory. Only a claim's outlives the pod."""
        claims = self.workload["spec"].get("volumeClaimTemplates", [])
        paths = {each["metadata"]["name"]: self.directory / "claims" for each in claims}
        paths = {name: path / name for name, path in paths.items()}
        for volume in self.spec["volumes"]:
            if claim := volume.get("persistentVolumeClaim"):
                paths[volume["name"]] = self.release.root / "claims" / claim["claimName"]
                continue
            path = paths[volume["name"]] = self.directory / self.address / volume["name"]
            path.mkdir(parents=True)
            if secret := volume.get("secret"):
                for key, text in self.release.secrets[secret["secretName"]].items():
                    (path / key).write_text(text)
        for path in paths.values():
            path.mkdir(parents=True, exist_ok=True)
        return paths

    def mount_commands(self, root):
        volumes = self.volumes()
        # The machine's own libraries stand in for the image's.
        system = [path for path in ("/usr", "/lib", "/lib64", "/etc") if os.path.exists(path)]
        mounts = [(path, path, True) for path in [*system, str(ROOT)]]
        mounts += [(path, path, False) for path in ("/dev", "/proc", "/sys")]
        mounts += [
            (volumes[each["name"]], each["mountPath"], each.get("readOnly", False))
            for each in self.container["volumeMounts"]
        ]
        yield ["mount", "-t", "tmpfs", "root", root]
        for source, target, is_read_only in mounts:
            yield ["mkdir", "-p", f"{root}{target}"]
            yield ["mount", "--rbind", source, f"{root}{target}"]
            if is_read_only:
                yield ["mount", "-o", "remount,bind,ro", f"{root}{target}"]
        yield ["mount", "-o", "remount,bind,ro", root]

    def start(self):
        """Starts it at a new address, as Kubernetes does with a pod that it replaces."""
        number = next(self.release.host_numbers)
        self.process, self.address = None, f"192.0.2.{number}"
        self.release.publish_names()
        root = self.directory / self.address / "root"
        root.mkdir(parents=True)
        variables = self.variables() | {"PATH": str(COMMAND.parent.resolve())}
        command = [
            expand(word, variables) for word in self.container["command"] + self.container["args"]
        ]
        link, in_test = f"pod{number}", f"nsenter --net=/proc/{os.getpid()}/ns/net"
        script = [
            f"ip link add name eth0 type veth peer name {link} netns {os.getpid()}",
            f"{in_test} ip link set {link} master pods up",
            f"ip address add {self.address}/24 dev eth0",
            "ip link set eth0 up",
            "ip link set lo up",
            *(shlex.join(map(str, each)) for each in self.mount_commands(root)),
            'exec "$@"',
        ]
        enter = ["unshare", f"--root={root}", "setpriv", "--bounding-set=-all", "--no-new-privs"]
        enter += ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        shell = ["unshare", "--net", "--mount", "sh", "-ec", "\n".join(script), "sh"]
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*shell, *enter, *command], stdout=subprocess.DEVNULL, stderr=log
            )

    def passes(self, kind):
        """Runs the "startup", "liveness" or "readiness" probe, without TLS or a token."""
        assert self.process.poll() is None, self.log()
        probe = self.container[f"{kind}Probe"]
        request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service", ""))
        with (
            grpc.insecure_channel(f"{self.address}:{probe['grpc']['port']}") as channel,
            contextlib.suppress(grpc.RpcError),
        ):
            reply = health_pb2_grpc.HealthStub(channel).Check(request, probe["timeoutSeconds"])
            return reply.status == reply.SERVING
        return False

    def stop(self):
        self.process.terminate()
        assert self.process.wait(self.spec["terminationGracePeriodSeconds"]) == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return (self.directory / "log").read_text()

    def targets(self):
        """The pod's ports, as Prometheus's discovery in Kubernetes describes them."""
        meta = {f"pod_label_{re.sub(r'[^a-z]', '_', key)}": v for key, v in self.labels.items()}
        meta |= {"namespace": NAMESPACE, "pod_name": self.name}
        for port in self.container["ports"]:
            labels = meta | {"pod_container_port_name": port["name"]}
            yield {
                "targets": [f"{self.address}:{port['containerPort']}"],
                "labels": {f"__meta_kubernetes_{key}": value for key, value in labels.items()},
            }


def make_pod_network(root):
    """Adds a bridge to a private network, and has names resolve only through root/hosts."""
    assert os.environ.get("SPARSEKV_TEST_IS_ISOLATED")
    run(["ip", "link", "add", "name", "pods", "up", "type", "bridge"])
    run(["ip", "address", "add", f"{GATEWAY}/24", "dev", "pods"])
    # gRPC's resolver would wait for a name server to tell it that a name has no IPv6 address.
    files = {
        "hosts": "",
        "resolv.conf": "nameserver 127.0.0.1\n",
        "nsswitch.conf": "hosts: files\n",
    }
    for name, text in files.items():
        (root / name).write_text(text)
        run(["mount", "--bind", root / name, f"/etc/{name}"])


class Release:
    """Runs the chart's pods, after make_pod_network. `secrets` has each Secret's keys."""

    def __init__(self, root, values, secrets):
        self.root, self.secrets, self.objects = root, secrets, render(values)
        self.host_numbers = itertools.count(2)
        self.servers, self.followers = (
            [
                Pod(self, workload, index)
                for workload in of_kind(self.objects, kind)
                for index in range(workload["spec"]["replicas"])
            ]
            for kind in ("StatefulSet", "Deployment")
        )
        self.pods = self.servers + self.followers
        [self.addresses] = (each["data"] for each in of_kind(self.objects, "ConfigMap"))

    def publish_names(self):
        """Writes the Services' names. One with a cluster IP leads to its first running pod."""
        lines = ["127.0.0.1 localhost"]
        for service in of_kind(self.objects, "Service"):
            name, spec = service["metadata"]["name"], service["spec"]
            domain = f"{name}.{NAMESPACE}.svc.cluster.local"
            pods = [p for p in self.pods if p.address and selects(spec["selector"], p.labels)]
            if spec.get("clusterIP") != "None":
                running = [p for p in pods if not p.process or p.process.returncode is None]
                lines += [f"{pod.address} {domain}" for pod in running[:1]]
                continue
            assert spec["publishNotReadyAddresses"]
            assert all(pod.workload["spec"]["serviceName"] == name for pod in pods)
            lines += [f"{pod.address} {pod.name}.{domain}" for pod in pods]
        # One write in place, since the file is mounted, and no reader may find it empty.
        with (self.root / "hosts").open("r+") as hosts:
            hosts.write("\n".join(lines).ljust(2047) + "\n")

    def __enter__(self):
        for pod in self.pods:
            pod.start()
        return self

    def __exit__(self, kind, *exception):
        for pod in self.pods:
            pod.kill()
            if kind:
                print(f"--- {pod.name}", *pod.log().splitlines()[-20:], sep="\n")


def until_ready(pods):
    for kind in ("startup", "readiness", "liveness"):
        poll(lambda kind=kind: all(pod.passes(kind) for pod in pods))
