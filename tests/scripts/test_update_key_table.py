from pipeline.schemas.config import KEYS
from scripts.update_key_table import PAGE, replace_key_table


def test_key_table_is_current():
    page_text = PAGE.read_text()
    assert page_text == replace_key_table(page_text), "run `make docs`"
    assert all(f"| `{name}` |" in page_text for name in KEYS)
