"""Launch cluster.yaml and cluster-access.yaml with Ray's launcher against moto, a mock of AWS."""

import json
import os
import re
import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace

import boto3
import pytest
import yaml
from moto.server import ThreadedMotoServer
from ray.autoscaler import sdk
from ray.autoscaler._private.providers import _get_node_provider

from pipeline.cluster.config_file import read_cluster_file
from pipeline.cluster.fetch import fetch_results
from pipeline.cluster.ssh import find_head
from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.errors import RunError, UserError
from pipeline.distributed.autoscaler_status import format_launch_error
from pipeline.distributed.result_bucket import ResultBucket
from pipeline.distributed.result_mirror import mirror_results
from tests.requirements import require_program
from tests.support import ROOT

pytestmark = pytest.mark.integration

REGION = "us-west-2"
CLIENT_CIDR = "203.0.113.7/32"
STACK_TEMPLATE = (ROOT / "cluster-access.yaml").read_text()
STACK_PARAMETERS = yaml.safe_load(STACK_TEMPLATE)["Parameters"]


@pytest.fixture(scope="module", autouse=True)
def mock_aws(tmp_path_factory):
    """Point boto3 at a moto server on loopback, and fail on a connection to any other address."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    home_directory = tmp_path_factory.mktemp("home")
    original_connect = socket.socket.connect

    def connect_to_loopback_only(self, address):
        assert address[0] == "127.0.0.1", address
        return original_connect(self, address)

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if re.search("^AWS_|_proxy$", name, re.I)]:
            patch.delenv(name)
        for name, value in {
            "HOME": str(home_directory),
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
        }.items():
            patch.setenv(name, value)
        patch.setattr(socket.socket, "connect", connect_to_loopback_only)
        patch.setattr(tempfile, "tempdir", str(home_directory))
        yield
    server.stop()


def create_client(service):
    return boto3.Session(region_name=REGION).client(service)


@pytest.fixture(scope="module")
def cluster_file(tmp_path_factory):
    """cluster.yaml, with its placeholders replaced by the outputs of the deployed stack."""
    cloudformation = create_client("cloudformation")
    cloudformation.create_stack(
        StackName="fewshot",
        TemplateBody=STACK_TEMPLATE,
        Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": CLIENT_CIDR}],
        Capabilities=["CAPABILITY_IAM"],
    )
    (stack,) = cloudformation.describe_stacks(StackName="fewshot")["Stacks"]
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}
    text = (ROOT / "cluster.yaml").read_text()
    text = text.replace("&security_group FILL_IN", f"&security_group {outputs['SecurityGroup']}")
    text = text.replace("&head_profile FILL_IN", f"&head_profile {outputs['HeadProfile']}")
    text = text.replace("results_bucket: FILL_IN", f"results_bucket: {outputs['ResultsBucket']}")
    path = tmp_path_factory.mktemp("project") / "cluster.yaml"
    path.write_text(text)
    return read_cluster_file(path)


@pytest.fixture(scope="module")
def ray_config(cluster_file):
    return sdk.bootstrap_config(cluster_file.config, no_config_cache=True)


def test_template_with_placeholders_creates_no_security_group_or_role(capfd):
    ec2, iam = create_client("ec2"), create_client("iam")
    initial_groups = ec2.describe_security_groups()["SecurityGroups"]
    initial_roles = iam.list_roles()["Roles"]
    template_config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    with pytest.raises(AssertionError):
        sdk.bootstrap_config(template_config, no_config_cache=True)
    assert "configured SecurityGroupIds" in capfd.readouterr().err
    assert ec2.describe_security_groups()["SecurityGroups"] == initial_groups
    assert iam.list_roles()["Roles"] == initial_roles


def test_only_external_ingress_is_ssh_from_the_client(ray_config):
    (group_id,) = {
        group_id
        for node_type in ray_config["available_node_types"].values()
        for group_id in node_type["node_config"]["SecurityGroupIds"]
    }
    groups = create_client("ec2").describe_security_groups()["SecurityGroups"]
    assert not [group for group in groups if group["GroupName"].startswith("ray-autoscaler")]
    (rules,) = [group["IpPermissions"] for group in groups if group["GroupId"] == group_id]
    external_ingress = [
        (rule["IpProtocol"], rule.get("FromPort"), rule.get("ToPort"), source)
        for rule in rules
        for source in [*rule["IpRanges"], *rule["Ipv6Ranges"], *rule["PrefixListIds"]]
    ]
    assert external_ingress == [("tcp", 22, 22, {"CidrIp": CLIENT_CIDR})]
    assert [pair["GroupId"] for rule in rules for pair in rule["UserIdGroupPairs"]] == [group_id]


def test_ssh_source_parameter_rejects_wide_networks():
    pattern = STACK_PARAMETERS["SshFrom"]["AllowedPattern"]
    assert re.fullmatch(pattern, CLIENT_CIDR)
    assert not any(re.fullmatch(pattern, cidr) for cidr in ("0.0.0.0/0", "128.0.0.0/1", ""))


def test_head_role_can_modify_only_its_own_cluster(ray_config):
    iam = create_client("iam")
    (role_name,) = [role["RoleName"] for role in iam.list_roles()["Roles"]]
    assert iam.list_attached_role_policies(RoleName=role_name)["AttachedPolicies"] == []
    (policy_name,) = iam.list_role_policies(RoleName=role_name)["PolicyNames"]
    document = iam.get_role_policy(RoleName=role_name, PolicyName=policy_name)["PolicyDocument"]
    policy = yaml.safe_load(str(document))
    assert not re.search(r'"\w+:\w*\*"|PassRole', json.dumps(policy))
    s3_resources = [
        item["Resource"] for item in policy["Statement"] if "s3:" in str(item["Action"])
    ]
    assert len(s3_resources) == 2 and all("results" in str(arn).lower() for arn in s3_resources)
    (terminate_statement,) = [
        statement
        for statement in policy["Statement"]
        if "ec2:TerminateInstances" in statement["Action"]
    ]
    assert "aws:ResourceTag/ray-cluster-name" in terminate_statement["Condition"]["StringEquals"]
    assert STACK_PARAMETERS["ClusterName"]["Default"] == ray_config["cluster_name"]


def test_nodes_launch_as_configured_and_the_head_is_found(cluster_file, ray_config):
    require_program("ssh")
    require_program("rsync")
    with pytest.raises(UserError, match=r"no running head.*ray up"):
        find_head(cluster_file)
    provider = _get_node_provider(ray_config["provider"], ray_config["cluster_name"])

    def launch_instance(role, node_type):
        tags = {"ray-node-type": role, "ray-node-status": "up-to-date"}
        node_config = ray_config["available_node_types"][node_type]["node_config"]
        (instance_id,) = provider.create_node(node_config, tags, 1)
        response = create_client("ec2").describe_instances(InstanceIds=[instance_id])
        return response["Reservations"][0]["Instances"][0]

    head, worker = launch_instance("head", "head"), launch_instance("worker", "gpu_worker")
    for instance in (head, worker):
        assert instance["MetadataOptions"]["HttpTokens"] == "required"
    assert "IamInstanceProfile" in head and "IamInstanceProfile" not in worker
    assert (head.get("InstanceLifecycle"), worker.get("InstanceLifecycle")) == (None, "spot")
    connection = find_head(cluster_file)
    assert connection.host == head["PublicIpAddress"]
    assert connection.auth["ssh_private_key"].endswith(f"{head['KeyName']}.pem")


def test_declared_resources_match_instance_types_and_workers_scale_to_zero(ray_config):
    def describe_instance_type(node_type):
        names = [node_type["node_config"]["InstanceType"]]
        return create_client("ec2").describe_instance_types(InstanceTypes=names)["InstanceTypes"][0]

    head, worker = ray_config["available_node_types"].values()
    assert head["resources"] == {"CPU": 0}
    assert "GpuInfo" not in describe_instance_type(head)
    assert (worker["min_workers"], worker["max_workers"]) == (0, ray_config["max_workers"])
    assert ray_config["upscaling_speed"] >= worker["max_workers"]
    assert ray_config["provider"]["cache_stopped_nodes"] is False
    worker_hardware = describe_instance_type(worker)
    assert worker["resources"]["CPU"] == worker_hardware["VCpuInfo"]["DefaultVCpus"]
    assert worker["resources"]["GPU"] == worker_hardware["GpuInfo"]["Gpus"][0]["Count"]


@pytest.fixture
def location(cluster_file, request):
    """A new prefix in the stack's bucket."""
    return replace(cluster_file.results_bucket, prefix=request.node.name)


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_a_new_head_gets_the_latest_results_and_nothing_else(location, tmp_path, monkeypatch):
    old_home, new_home = tmp_path / "old", tmp_path / "new"
    kept_names = {"runs/a/plan.json", "runs/b/plan.json", "mlruns/1/model"}
    write_files(old_home, *kept_names, "runs/a/pruned.pt", "runs/a/.lock", "ray_bootstrap_key.pem")
    monkeypatch.setenv("HOME", str(old_home))
    ResultBucket(location, old_home).upload_changes()
    cluster = ClusterInfo(name="lab", address="", results_bucket=location)
    with pytest.raises(KeyboardInterrupt), mirror_results(cluster, old_home / "runs/a"):
        (old_home / "runs/a/pruned.pt").unlink()
        shutil.rmtree(old_home / "runs/b")
        connection = sqlite3.connect(old_home / "runs/a/study.db")
        connection.executescript("CREATE TABLE trials (state); INSERT INTO trials VALUES ('done')")
        connection.execute("INSERT INTO trials VALUES ('uncommitted')")
        raise KeyboardInterrupt
    connection.close()

    bucket = ResultBucket(location, new_home)
    assert bucket.restore_results() == 4
    assert list_files(new_home) >= kept_names | {"runs/a/study.db"}
    with closing(sqlite3.connect(new_home / "runs/a/study.db")) as connection:
        assert connection.execute("SELECT * FROM trials").fetchall() == [("done",)]
    shutil.rmtree(new_home / "runs/b")
    assert bucket.restore_results() == 0


def test_only_changes_are_uploaded_and_the_study_follows_its_checkpoints(location, tmp_path):
    write_files(tmp_path, "runs/a/plan.json", "runs/a/result.json", "runs/a/trial.pt")
    with closing(sqlite3.connect(tmp_path / "runs/a/study.db")) as connection:
        connection.execute("CREATE TABLE trials (state)")
    bucket, uploaded_names = ResultBucket(location, tmp_path), []
    bucket._client.meta.events.register(
        "provide-client-params.s3.PutObject",
        lambda params, **_: uploaded_names.append(params["Key"].rpartition("/")[2]),
    )
    bucket.upload_changes()
    assert len(uploaded_names) == 4 and uploaded_names[2:] == ["study.db", "result.json"]
    (tmp_path / "runs/a/trial.pt").write_text("later")
    bucket.upload_changes()
    assert uploaded_names[4:] == ["trial.pt"]


def test_a_missing_bucket_stops_a_new_head_but_not_a_search(
    location, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("HOME", str(tmp_path))
    create_client("s3").create_bucket(
        Bucket="deleted", CreateBucketConfiguration={"LocationConstraint": REGION}
    )
    location = replace(location, bucket="deleted")
    with mirror_results(ClusterInfo(name="lab", address="", results_bucket=location), tmp_path):
        create_client("s3").delete_bucket(Bucket="deleted")
        write_files(tmp_path, "runs/a/plan.json")
    assert "will be lost with the head" in caplog.text and "only on the head" in caplog.text
    with pytest.raises(RunError, match=r"cannot access s3://deleted/.*results_bucket"):
        ResultBucket(location, tmp_path / "new").restore_results()


def test_fetch_reads_the_bucket_if_there_is_no_head(cluster_file, tmp_path):
    cluster_file = replace(cluster_file, config=cluster_file.config | {"cluster_name": "down"})
    with pytest.raises(UserError, match="no results yet"):
        fetch_results(cluster_file, tmp_path / "fetched")
    for key in ("down/runs/a/plan.json", "down/runs/", "down/notes.txt", "other/runs/b/plan.json"):
        create_client("s3").put_object(Bucket=cluster_file.results_bucket.bucket, Key=key)
    assert list_files(fetch_results(cluster_file, tmp_path / "fetched")) == {"runs/a/plan.json"}


@pytest.mark.parametrize(
    ("cause", "instance_type", "expected_quota"),
    [
        ("(MaxSpotInstanceCountExceeded): x", "g5.xlarge", "All G and VT Spot Instance Requests"),
        ("(VcpuLimitExceeded): x", "p5.48xlarge", "Running On-Demand P instances"),
        ("(InsufficientInstanceCapacity): x", "g5.xlarge", None),
    ],
)
def test_a_launch_error_names_its_quota(cause, instance_type, expected_quota):
    message = format_launch_error(cause, instance_type)
    assert message.startswith(f"{instance_type} did not launch: {cause}.")
    assert re.findall('quota "(.*)"', message) == ([expected_quota] if expected_quota else [])
