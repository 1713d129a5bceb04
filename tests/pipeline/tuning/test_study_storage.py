import pytest

from pipeline.core.errors import UserError
from pipeline.tuning.study_storage import URL_VARIABLE
from tests.pipeline.mlflow_store import find_free_port
from tests.pipeline.tuning.studies import open_study

pytestmark = pytest.mark.integration


def test_a_missing_database_is_not_replaced_by_an_empty_one(tmp_path):
    open_study(tmp_path).create_trial()
    (tmp_path / "study.db").unlink()
    with pytest.raises(UserError, match=r"was stored in study\.db"):
        open_study(tmp_path)


@pytest.mark.parametrize(
    "url_template",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/db",
        "mysql://me:hunter2@127.0.0.1:{port}/db",
    ],
)
def test_the_error_for_an_unusable_url_omits_the_password(tmp_path, monkeypatch, url_template):
    monkeypatch.setenv(URL_VARIABLE, url_template.format(port=find_free_port()))
    with pytest.raises(UserError, match=URL_VARIABLE) as error:
        open_study(tmp_path)
    assert "hunter2" not in str(error.value)
