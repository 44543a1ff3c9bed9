"""Decoding gives the text that was saved, or an error that names the cause."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.errors import InputError
from ablate.text_files import read_text

# The library's default options read the first two as cp1252.
MATHS = ["5 \xd7 3 \u2212 2", "60°", "x ≤ 3", "π", "求解方程", "Привет", "😀"]


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "a.csv"

    def save_and_read(content, allow_cp1252=True):
        path.write_bytes(content)
        return read_text(path, allow_cp1252=allow_cp1252)

    return save_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@given(text=st.sampled_from(["", *MATHS]) | st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_unicode_is_read_exactly(decode, encoding, text):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["é", "60°", "½ + ¼", "£5 €6", "„groß“", "«\xa0café\xa0»", "“CAFÉ”"])
def test_cp1252_is_read_only_where_it_is_allowed(decode, text):
    assert decode(text.encode("cp1252")) == text
    with pytest.raises(InputError, match=r"a\.csv:1: .*not valid UTF-8"):
        decode(text.encode("cp1252"), allow_cp1252=False)


@pytest.mark.parametrize("padding", [0, 10_000])
@pytest.mark.parametrize("text", [*MATHS, "Café", "Erdős", "\ufeffplain"])
def test_a_stray_byte_in_utf8_is_refused_with_its_line(decode, text, padding):
    with pytest.raises(InputError, match=rf"a\.csv:{padding + 2}: .*not valid UTF-8"):
        decode(f"{text}\n".encode() + b"plain text\n" * padding + b"caf\xe9\n")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_byte_order_mark_is_refused(decode, encoding):
    with pytest.raises(InputError, match="UTF-16 without a byte-order mark"):
        decode("question,answer\n".encode(encoding))


def test_a_nul_is_refused_with_its_line(decode):
    with pytest.raises(InputError, match=r"a\.csv:2: .*NUL"):
        decode(b"question\na\0\n")


def test_line_endings(decode):
    assert decode(b"a\r\nb\rc\n") == "a\nb\nc\n"
