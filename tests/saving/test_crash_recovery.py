from wiener_bert import AnomalyDetector
from wiener_bert.saving.atomic import LOCK_FILE
from wiener_bert.saving.transaction import STAGING_DIRECTORY
from wiener_bert_cli.main import main


def test_detect_refits_after_interrupted_first_save(tmp_path):
    data, directory = tmp_path / "rows.csv", tmp_path / "detector"
    data.write_text("a,b\n" + "".join(f"{row},{row % 7}\n" for row in range(40)))
    (directory / STAGING_DIRECTORY / "new").mkdir(parents=True)
    (directory / LOCK_FILE).touch()
    assert main(["detect", str(data), "--model", str(directory), "--steps", "2", "--traceback"]) == 0
    AnomalyDetector.from_pretrained(directory)
