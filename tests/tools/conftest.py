import pytest

from support.preparing import stock
from tokenfeed import prepare


@pytest.fixture
def made(tmp_path_factory):
    """Prepares one record, several, or files. The tokenizer has Qwen 2.5's template by default."""

    def make(records, tokenizer=None, **options):
        records = [records] if isinstance(records, dict) else records
        out, tokenizer = tmp_path_factory.mktemp("out"), tokenizer or stock("qwen2_5")
        return prepare(records, out, tokenizer=tokenizer, workers=1, **options)

    return make
