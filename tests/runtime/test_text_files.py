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
    ("data", "shown"),
    [
        (csv("caf\u00e9").encode() + b"Hi,\xe9\n", "caf\u00c3\u00a9"),
        (b"Hi,\xe9\n" + b"Hi,a plain answer\n" * 200_000 + "Hi,caf\u00e9\n".encode(), "caf\u00c3\u00a9"),
        (csv("\u0414\u0430").encode("cp1251"), "\u00c4\u00e0"),
    ],
    ids=["UTF-8 with a stray byte", "UTF-8 far into the file", "cp1251"],
)
def test_the_warning_quotes_what_windows_1252_garbles(tmp_path, capsys, data, shown):
    (tmp_path / "a.csv").write_bytes(data)
    detect_encoding(tmp_path / "a.csv")
    assert f"read as Windows-1252, as in 'Hi,{shown}'" in capsys.readouterr().out


@pytest.mark.parametrize("line_ends", [1, 2])
def test_bytes_that_windows_1252_lacks_are_refused(tmp_path, line_ends):
    (tmp_path / "a.csv").write_bytes(csv("\u3053\u3093\u3002").encode("shift_jis") + b"\n" * line_ends)
    with pytest.raises(UserError, match="line 2: not UTF-8, and the file is not Windows-1252 either"):
        detect_encoding(tmp_path / "a.csv")
