"""Starts the pods of a rendered StatefulSet in Podman, as the kubelet would."""

import http.client
import os
import re

import yaml
from launcher.system import run
from podman import IMAGE, PACKAGING, log_of, podman

NAMESPACE = "streams"


def render(values):
    """The chart's objects, by kind and name."""
    image = ["--set", f"image.repository={IMAGE},image.tag=latest"]
    command = ["helm", "template", "logs", PACKAGING / "chart", f"--namespace={NAMESPACE}", *image]
    objects = yaml.safe_load_all(run(*command, "--values=-", stdin=values))
    return {(it["kind"], it["metadata"]["name"]): it for it in objects}


def expand(text, variables):
    def replace(found):
        return variables.get(found[1], found[0]) if found[1] else "$"

    return re.sub(r"\$\$|\$\((\w+)\)", replace, text)


class Pods:
    """`home` holds the volumes, and a directory for each secret."""

    def __init__(self, objects, home):
        [self.set] = [it for (kind, _), it in objects.items() if kind == "StatefulSet"]
        self.home, self.pod = home, self.set["spec"]["template"]["spec"]
        [self.container] = self.pod["containers"]
        service = self.set["spec"]["serviceName"]
        # Without these two, Kubernetes would start no second pod, or give it no name.
        assert self.set["spec"]["podManagementPolicy"] == "Parallel"
        assert objects["Service", service]["spec"]["publishNotReadyAddresses"]
        self.domain = f"{service}.{NAMESPACE}.svc.cluster.local"
        self.ordinals = range(self.set["spec"]["replicas"])
        podman("network", "create", "pods")

    def name(self, ordinal):
        return f"{self.set['metadata']['name']}-{ordinal}"

    def variables(self, ordinal):
        fields = {
            "metadata.name": self.name(ordinal),
            "metadata.labels['apps.kubernetes.io/pod-index']": str(ordinal),
        }
        variables = {}
        for variable in self.container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = (self.home / name / key).read_text()
                case _:
                    value = expand(variable["value"], variables)
            variables[variable["name"]] = value
        return variables

    def volumes(self, ordinal):
        sources = {
            it["name"]: self.home / it["secret"]["secretName"] for it in self.pod.get("volumes", [])
        }
        for claim in self.set["spec"]["volumeClaimTemplates"]:
            name = claim["metadata"]["name"]
            sources[name] = self.home / f"{name}-{ordinal}"
            (sources[name] / "lost+found").mkdir(0o700, parents=True, exist_ok=True)
            os.chown(sources[name], 0, self.pod["securityContext"]["fsGroup"])
            sources[name].chmod(0o2775)
        for mount in self.container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            yield f"--volume={sources[mount['name']]}:{mount['mountPath']}:{mode}"

    def start(self, ordinal):
        """Replaces the pod, which gets a new address. Its name resolves only while it runs."""
        name, variables = self.name(ordinal), self.variables(ordinal)
        user, limits = self.pod["securityContext"], self.container["resources"]["limits"]
        own = self.container["securityContext"]
        assert user["seccompProfile"] == {"type": "RuntimeDefault"}
        podman("rm", "--force", "--ignore", "--time=0", name)
        podman(
            *["run", "--detach", f"--name={name}", f"--hostname={name}", "--network=pods"],
            f"--network-alias={name}.{self.domain}",
            f"--user={user['runAsUser']}:{user['runAsGroup']}",
            f"--cpus={limits['cpu']}",
            f"--memory={limits['memory'].removesuffix('i')}",
            *["--read-only", "--read-only-tmpfs=false"] * own["readOnlyRootFilesystem"],
            *["--security-opt=no-new-privileges"] * (not own["allowPrivilegeEscalation"]),
            *[f"--cap-drop={it}" for it in own["capabilities"]["drop"]],
            *[f"--env={key}={value}" for key, value in variables.items()],
            *self.volumes(ordinal),
            self.container["image"],
            *[expand(word, variables) for word in self.container["args"]],
        )

    def get(self, ordinal, port_name, path):
        """The status and the body. The status is 0 while nothing listens."""
        name = self.name(ordinal)
        address = podman("inspect", "--format={{.NetworkSettings.Networks.pods.IPAddress}}", name)
        assert address, log_of(name)
        [port] = [it["containerPort"] for it in self.container["ports"] if it["name"] == port_name]
        connection = http.client.HTTPConnection(address, port, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionRefusedError:
            return 0, ""
        finally:
            connection.close()

    def passes(self, ordinal, probe):
        request = self.container[probe]["httpGet"]
        return self.get(ordinal, request["port"], request["path"])[0] == 200
