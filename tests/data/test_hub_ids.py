"""An argument that may be a path or a Hub id causes a request only if it does not resemble a local path."""

from unittest import mock

import datasets
import pytest

import latentlang
from latentlang.data.dataset_loading import DatasetId, parse_dataset_id
from latentlang.utils.hub_ids import get_hub_id, parse_path

LOCAL_PATHS = ["Clients/mistyped", "clients/mistyped", "Cleints/Acme", "./absent/Acme", "absent/Acme/", "a/b/c"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "Clients/Acme").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub_client(monkeypatch):
    """Replace the functions of `datasets` that contact the Hub with one mock, which finds no dataset."""
    client = mock.Mock(side_effect=FileNotFoundError("no such dataset"))
    monkeypatch.setattr(datasets, "load_dataset", client)
    monkeypatch.setattr(datasets, "get_dataset_config_names", client)
    return client


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((path, None) for path in LOCAL_PATHS),
        ("absent/rows.CSV.gz", None),
        ("owner/name", "owner/name"),
        ("Client/name", "Client/name"),
        ("timm/vgg16.tv_in1k", "timm/vgg16.tv_in1k"),
        ("owner/name:en:train", "owner/name:en:train"),
        ("hf://Clients/rows.csv", "Clients/rows.csv"),
    ],
)
def test_get_hub_id(name, expected):
    assert get_hub_id(name, [".csv"]) == get_hub_id(parse_path(name), [".csv"]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/name", DatasetId("owner/name", [], is_local=False)),
        ("hf://owner/name:en:train", DatasetId("owner/name", ["en", "train"], is_local=False)),
        ("Clients/Acme:en:train", DatasetId("Clients/Acme", ["en", "train"], is_local=True)),
        ("Clients/Acme:2024", DatasetId("Clients/Acme:2024", [], is_local=True)),
        ("Clients/Acme:2024:train", DatasetId("Clients/Acme:2024", ["train"], is_local=True)),
        ("Clients/mistyped:train", None),
    ],
)
def test_parse_dataset_id(name, expected, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "Clients/Acme:2024").mkdir()
    assert parse_dataset_id(name, [".csv"]) == expected


def test_training_data_id_takes_a_config_and_no_split(hub_client):
    with pytest.raises(FileNotFoundError):
        latentlang.load_documents("owner/name:en")
    with pytest.raises(ValueError, match="remove :train"):
        latentlang.load_documents("owner/name:en:train")
    hub_client.assert_called_once_with("owner/name", "en")


@pytest.mark.parametrize("path", [*LOCAL_PATHS, "Clients/mistyped:train", "absent/rows.csv"])
def test_mistyped_path_causes_no_request(path, hub_client, run_failing_cli):
    for command in (
        ("find", path, "--description", "a red circle"),
        ("find", "Clients", "--classes", path),
        ("describe", path, "--model", "shapeworld"),
        ("train", "bow", "--data", path, "--output_dir", "model"),
    ):
        assert path.strip("./").partition(":")[0] in run_failing_cli(*command)
    for load in (latentlang.Library, latentlang.load_documents, latentlang.load_episodes):
        with pytest.raises(FileNotFoundError):
            load(path)
    hub_client.assert_not_called()


def test_error_names_the_prefix_that_forces_a_request(hub_client, run_failing_cli):
    for command in (("find", "--description", "a dog"), ("train", "bow", "--output_dir", "model", "--data")):
        assert "write hf://Clients/pets" in run_failing_cli(*command, "Clients/pets")
        assert "no such dataset on the Hub" in run_failing_cli(*command, "hf://Clients/pets")
    assert [call.args[0] for call in hub_client.call_args_list] == ["Clients/pets"] * 2


@pytest.mark.parametrize("path", LOCAL_PATHS)
def test_mistyped_model_or_concept_path_is_rejected_without_a_request(path, run_failing_cli):
    """A request would fail here with another message, since the tests run offline."""
    assert "there is no such model directory" in run_failing_cli("evaluate", path)
    message = run_failing_cli("find", "Clients", "--concept", path)
    assert "there is no such concept file" in message and "Hub download" not in message
    assert "there is no such directory" in run_failing_cli("train", "documents", "--encoder", path)
