"""Which of autoscaler v1's pending nodes a search waits for."""

import pytest

from pipeline.distributed.autoscaler_status import parse_v1_report


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [([], False), (["waiting-for-ssh"], False), (["waiting-for-ssh", "setting-up"], True)],
)
def test_a_machine_that_does_not_answer_on_ssh_is_not_starting(statuses, expected):
    pending_nodes = [["10.0.0.3", "local.cluster.node", status] for status in statuses]
    report = {"failed_nodes": [], "pending_launches": {}, "pending_nodes": pending_nodes}
    assert parse_v1_report(report).has_starting_workers == expected
