import pytest

from tt_ext.errors import UserError
from tt_ext.runtime.text_files import detect_encoding, open_text


def csv(answer):
    return f"prompt,completion\nHi,{answer}\n"


@pytest.mark.parametrize(
    "answer", ["\u00e9t\u00e9", "20\u00b0C", "2\u00d73", "\u00a35 \u2013 \u20ac6"], ids=ascii
)
def test_a_short_windows_1252_file_is_read_and_quoted(tmp_path, capsys, answer):
    path = tmp_path / "a.csv"
    path.write_bytes(csv(answer).encode("cp1252"))
    with open_text(path, detect_encoding(path)) as file:
        assert file.read() == csv(answer)
    assert f"read as Windows-1252, as in 'Hi,{answer}'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "data",
    [
        csv("caf\u00e9").encode() + b"Hi,\xe9\n",
        csv("caf\u00e9").encode() + b"Hi,a plain answer\n" * 200 + b"Hi,\xe9\n",
        b"Hi,\xe9\n" + b"Hi,a plain answer\n" * 200_000 + "Hi,caf\u00e9\n".encode(),
        csv("\u041f\u0440\u0438\u0432\u0435\u0442").encode("cp1251"),
    ],
    ids=["UTF-8 with a stray byte", "the same, mostly ASCII", "UTF-8 beyond the sample", "short cp1251"],
)
def test_text_that_windows_1252_would_garble_is_refused(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(UserError, match="not UTF-8, and the file is not Windows-1252 either"):
        detect_encoding(tmp_path / "a.csv")


@pytest.mark.parametrize("line_ends", [1, 2])
def test_bytes_that_windows_1252_lacks_are_refused(tmp_path, line_ends):
    (tmp_path / "a.csv").write_bytes(csv("\u3053\u3093\u3002").encode("shift_jis") + b"\n" * line_ends)
    with pytest.raises(UserError, match="line 2: not UTF-8, and the file is not Windows-1252 either"):
        detect_encoding(tmp_path / "a.csv")
