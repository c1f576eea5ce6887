"""The Helm chart, as Helm and Kubernetes's control plane see it."""

import contextlib
import copy
import json
import ssl
import urllib.error
import urllib.request

import pytest
import yaml

import sparsekv as skv
from copies_support import Etcd, poll
from deploy_support import (
    CHART,
    background,
    certificate,
    expand,
    helm,
    in_private_network,
    of_kind,
    prometheus,
    render,
    selects,
)

pytestmark = pytest.mark.deploy

ETCD = {"endpoints": ["etcd-0.etcd:2379", "https://etcd-1.etcd:2379"]}
AWKWARD = "a: \"b\" #{{ c }} $(POD_NAME) $$ 'é'\\n\n---\n- d"
AWKWARD_URL = "s3://bucket/" + AWKWARD.replace("\n", " ")
# Each release's values, and how many pods it has.
RELEASES = {
    "plain": ({}, 2),
    "everything": (
        {
            "image": {"repository": "sparsekv", "tag": "1.0", "pullSecrets": ["pull"]},
            "readTokenSecret": "read",
            "tls": {"secret": "tls", "mutual": True},
            "metrics": {"public": True},
            "servers": {
                "spread": "required",
                "storage": {"size": "1Ti", "className": "fast"},
                "resources": {"limits": {"memory": "20Gi", "cpu": 8}},
                "nodeSelector": {"disk": "ssd"},
                "tolerations": [{"key": "dedicated", "operator": "Exists"}],
            },
            "etcd": ETCD | {"copies": 2, "spares": 1, "tlsSecret": "e", "clientCertificate": True},
            "saves": {"claim": "saves"},
            "followers": {"save": "export", "count": 2, "spread": "required"},
            "user": 1000660000,
        },
        9,
    ),
    "followers": (
        {
            "servers": {"enabled": False},
            "followers": {"save": "s3://bucket/export"},
            "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:r"}},
            "metrics": {"enabled": False},
        },
        2,
    ),
    # YAML would take these names for booleans and numbers.
    "true": (
        {
            "tokenSecret": "123",
            "servers": {"podAnnotations": {"note": AWKWARD}, "nodeSelector": {"on": "no"}},
            "etcd": ETCD | {"cluster": AWKWARD},
            "saves": {"url": AWKWARD_URL},
            "s3": {"secret": "1e3", "region": "0755", "endpoint": "http://s3/$(POD_NAME)"},
        },
        2,
    ),
    "l" * 45: ({"saves": {"claim": "saves"}, "followers": {"save": "export"}}, 4),
}


def containers(values):
    workloads = of_kind(render(values), "StatefulSet", "Deployment")
    return [each["spec"]["template"]["spec"]["containers"][0] for each in workloads]


@pytest.mark.parametrize("name", RELEASES)
def test_the_chart_passes_helms_lint(name):
    # Lint only logs a template's refusal.
    assert helm("lint", "--strict", CHART, values=RELEASES[name][0]).stderr == ""


def test_the_default_image_is_this_version():
    assert containers({})[0]["image"] == f"sparsekv:{skv.__version__}"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"tokenSecret": ""}, "set tokenSecret"),
        ({"tokenSecret": "Not a name"}, "tokenSecret"),
        ({"readTokenSecret": "token"}, "must differ"),
        ({"replicas": 3}, "replicas"),
        ({"servers": {"cuont": 3}}, "cuont"),
        ({"servers": {"count": 0}}, "count"),
        ({"servers": {"count": None}}, "count"),
        ({"servers": {"memory": "4G"}}, "MiB|GiB"),
        ({"servers": {"memory": "15MiB"}}, "servers.memory must be at least 16MiB"),
        ({"followers": {"inFlight": "1MiB"}}, "followers.inFlight must be at least 32MiB"),
        ({"servers": {"resources": {"limit": {}}}}, "limit"),
        ({"servers": {"enabled": False}}, "nothing to run"),
        ({"user": 0}, "user"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"tls": {"secret": "tls"}}, "metrics.public"),
        ({"etcd": {"copies": 2}}, "need etcd.endpoints"),
        ({"etcd": {"spares": 1}}, "need etcd.endpoints"),
        ({"etcd": {"endpoints": ["etcd"]}}, "endpoints"),
        ({"etcd": ETCD | {"copies": 6}}, "copies"),
        ({"etcd": ETCD | {"clientCertificate": True}}, "needs etcd.tlsSecret"),
        ({"etcd": ETCD, "servers": {"durability": "none"}}, "log or sync"),
        ({"saves": {"url": "/saves"}}, "s3://"),
        ({"saves": {"url": "s3://bucket", "claim": "saves"}}, "not both"),
        ({"followers": {"save": "export"}}, "needs saves.url or saves.claim"),
        ({"followers": {"save": "../data"}, "saves": {"claim": "c"}}, "below the save root"),
        ({"followers": {"save": "gs://b/export"}, "saves": {"claim": "c"}}, "s3:// URL"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    assert cause in helm("template", "ads", CHART, values=values, status=1).stderr


@pytest.mark.parametrize("name", ["1st", "a.b", "l" * 46])
def test_a_release_name_that_fits_no_host_name_is_refused(name):
    assert "host names" in helm("template", name, CHART, values={}, status=1).stderr


def test_a_users_text_stays_text():
    values = RELEASES["true"][0] | {"followers": {"save": AWKWARD}}
    arguments = {
        expand(argument, {"POD_NAME": "expanded"})
        for container in containers(values)
        for argument in container["args"]
    }
    root = AWKWARD_URL
    assert {f"--cluster={AWKWARD}", f"--save-root={root}", f"--follow={root}/{AWKWARD}"} < arguments


@pytest.mark.parametrize(
    ("resources", "request_and_limit"),
    [
        ({}, ["1408Mi", "1408Mi"]),
        ({"requests": {"memory": "9Gi"}}, ["9Gi", "9Gi"]),
        ({"limits": {"memory": "1200Mi"}}, ["1200Mi", "1200Mi"]),
        ({"requests": {"memory": "2Gi"}, "limits": {"memory": "3Gi"}}, ["2Gi", "3Gi"]),
    ],
)
def test_a_pods_memory_follows_its_budget_unless_given(resources, request_and_limit):
    [server] = containers(
        {"servers": {"memory": "1GiB", "inFlight": "64MiB", "resources": resources}}
    )
    found = [server["resources"][kind]["memory"] for kind in ("requests", "limits")]
    assert found == request_and_limit


class Kubernetes:
    """A client of the API server, and the kubeconfig file for other clients."""

    URL = "https://127.0.0.1:6443"

    def __init__(self, root):
        authority = root / "tls/ca.crt"
        self.context = ssl.create_default_context(cafile=authority)
        self.context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.config = root / "kubeconfig"
        entries = {
            "cluster": {"server": self.URL, "certificate-authority": str(authority)},
            "user": {"token": "admin"},
            "context": {"cluster": "test", "user": "test"},
        }
        config = {f"{kind}s": [{"name": "test", kind: each}] for kind, each in entries.items()}
        self.config.write_text(yaml.safe_dump(config | {"current-context": "test"}))
        self.config.chmod(0o600)

    def call(self, path, body=None, method=None):
        headers = {"Authorization": "Bearer admin", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.URL + path, data, headers, method=method)
        with urllib.request.urlopen(request, context=self.context) as reply:
            return reply.read()

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.call("/readyz")

    def list(self, kind, release, group="api/v1"):
        selector = f"labelSelector=app.kubernetes.io/instance={release}"
        return json.loads(self.call(f"/{group}/namespaces/shop/{kind}?{selector}"))["items"]

    def install(self, name, values, status=0):
        where = ["--namespace=shop", f"--kubeconfig={self.config}"]
        return helm("upgrade", "--install", name, CHART, *where, values=values, status=status)


@contextlib.contextmanager
def control_plane(root):
    """It has the namespace `shop`, which enforces the restricted level. No node runs its pods."""
    certificate(root / "tls", "IP:127.0.0.1")
    (root / "tokens.csv").write_text("admin,admin,1,system:masters\n")
    api, key = Kubernetes(root), root / "tls/tls.key"
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(root))
        server = [
            *("kube-apiserver", f"--etcd-servers={etcd.addresses}", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={root}/tls/tls.crt", f"--tls-private-key-file={key}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={api.URL}", f"--token-auth-file={root}/tokens.csv"),
            "--service-cluster-ip-range=192.0.2.0/24",
        ]
        process = stack.enter_context(background(server, root / "kube-apiserver.log"))
        poll(lambda: process.poll() is not None or api.is_ready(), seconds=240)
        assert process.returncode is None
        manager = [
            *("kube-controller-manager", f"--kubeconfig={api.config}", "--leader-elect=false"),
            *("--controllers=statefulset,deployment,replicaset", "--secure-port=0"),
        ]
        stack.enter_context(background(manager, root / "kube-controller-manager.log"))
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        api.call("/api/v1/namespaces", {"metadata": {"name": "shop", "labels": labels}})
        yield api


def check_release(api, name, pod_count):
    pods = poll(lambda: len(found := api.list("pods", name)) == pod_count and found)
    budgets = api.list("poddisruptionbudgets", name, "apis/policy/v1")
    services = api.list("services", name)
    servers = []
    for pod in pods:
        labels, spec = pod["metadata"]["labels"], pod["spec"]
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        # Kubernetes refuses to evict a pod that two budgets cover.
        assert sum(selects(b["spec"]["selector"]["matchLabels"], labels) for b in budgets) == 1
        assert sum(selects(each["spec"]["selector"], labels) for each in services) == 1
        if "subdomain" in spec:
            assert spec["hostname"].endswith(f"-{labels['apps.kubernetes.io/pod-index']}")
            servers.append(f"{spec['hostname']}.{spec['subdomain']}.shop.svc.cluster.local:7070")
    assert api.list("configmaps", name)[0]["data"].get("servers", "") == ",".join(servers)


def check_root_is_refused(api):
    spec = copy.deepcopy(api.list("pods", "plain")[0]["spec"])
    spec["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        api.call("/api/v1/namespaces/shop/pods", {"metadata": {"name": "root"}, "spec": spec})
    with refusal.value:
        assert b"violates PodSecurity" in refusal.value.read()


def check_upgrades(api):
    refused = api.install("plain", {"servers": {"count": 3}}, status=1)
    assert "belong to 2 servers without etcd" in refused.stderr
    assert "belong to 2 servers" in api.install("plain", {"etcd": ETCD}, status=1).stderr
    assert "belong to the cluster" in api.install("true", {"etcd": ETCD}, status=1).stderr
    api.install("plain", {"servers": {"memory": "8GiB"}})
    values, pod_count = RELEASES["everything"]
    api.install("everything", values | {"etcd": values["etcd"] | {"spares": 3}})
    check_release(api, "everything", pod_count + 2)


def check_prometheus_finds_the_pods(api, root):
    # The kubelet would give them addresses. The release `followers` has no metrics.
    for number, pod in enumerate(api.list("pods", "true") + api.list("pods", "followers"), 10):
        pod["status"] |= {"podIP": f"127.0.0.{number}", "podIPs": [{"ip": f"127.0.0.{number}"}]}
        api.call(f"/api/v1/namespaces/shop/pods/{pod['metadata']['name']}/status", pod, "PUT")
    discovery = {"kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(api.config)}]}
    with prometheus(root, discovery) as get:
        targets = poll(lambda: get("targets")["activeTargets"])
    assert {each["scrapeUrl"]: each["labels"] for each in targets} == {
        f"http://127.0.0.1{i}:9090/metrics": {
            "job": "sparsekv",
            "release": "shop/true",
            "instance": f"true-server-{i}",
        }
        for i in range(2)
    }


# One test, since the control plane is slow to start.
@in_private_network
def test_kubernetes_makes_the_pods_under_the_restricted_level(tmp_path):
    with control_plane(tmp_path) as api:
        for name, (values, pod_count) in RELEASES.items():
            # An unknown field, or a breach of the level in a pod's template, only causes a warning.
            assert api.install(name, values).stderr == ""
            check_release(api, name, pod_count)
        check_root_is_refused(api)
        check_prometheus_finds_the_pods(api, tmp_path)
        check_upgrades(api)
