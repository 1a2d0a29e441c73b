"""Text files in the encodings that people have."""

import os
import threading

import pytest

from quorumsgd import QuorumError
from quorumsgd.system.text_files import read_text, text_lines

RUSSIAN = "насос качает воду\nplain\nмотор и клапан стоят в подвале\n"
FRENCH = "Le café de Noël était très sucré.\nOù est la crème brûlée, garçon?\n"
JAPANESE = "身長,体重,種類\n1,2,りんご\n3,4,みかんを食べました\n"
CHINESE = "身高,体重,类别\n1,2,我们今天吃苹果\n3,4,他们喜欢香蕉\n"


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "a.txt").write_bytes(content)
        return tmp_path / "a.txt"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", [RUSSIAN, "a,b,label\n1,2,oak\n" * 1500], ids=["russian", "ascii"])
def test_unicode_is_read_without_a_word(file, caplog, text, encoding):
    assert read_text(file(text.replace("\n", "\r\n").encode(encoding)), "data") == text
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        ("plain\n" * 50_000 + RUSSIAN, "cp1251"),
        (FRENCH, "cp1252"),
        (FRENCH + "“CAFÉ” et “THÉ”\n", "cp1252"),  # the bytes of É” are a letter in UTF-8
        (JAPANESE, "shift_jis"),
        (CHINESE, "gbk"),
    ],
    ids=["russian", "late russian", "french", "valid pairs", "japanese", "chinese"],
)
def test_another_encoding_is_detected_and_named_once(file, caplog, text, encoding):
    path = file(text.encode(encoding))
    assert read_text(path, "data", encoding) == text and not caplog.text
    assert read_text(path, "data") == text and list(text_lines(path, "data")) == text.splitlines()
    assert caplog.text.count("a.txt is not in UTF-8, and is read as") == 1


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (RUSSIAN.encode().replace("т".encode(), b"\xd1", 1), None, "line 1 of .* is no text in utf-8"),
        (RUSSIAN.encode()[:-2], None, "line 3 of .* is no text in utf-8"),
        ("é\n😀".encode()[:-1], None, "line 2 of .* is no text in utf-8"),
        (RUSSIAN.encode("utf-16")[:-1], "utf-16", "is no text in utf-16"),
        (RUSSIAN.encode("cp1251"), "utf-8", "line 1 of .* set data.encoding"),
        (b"plain", "klingon", "there is no encoding 'klingon'"),
        (b"plain", "base64", "there is no encoding 'base64'"),
        (b"\xe9", ["klingon"], "there is no encoding"),
    ],
)
def test_broken_text_is_refused_with_its_line(file, content, encoding, message):
    with pytest.raises(QuorumError, match=message):
        read_text(file(content), "data", encoding)


@pytest.mark.parametrize("content", [FRENCH.encode(), FRENCH.encode("utf-16"), FRENCH.encode("cp1252")])
def test_listed_encodings_come_after_unicode(file, content):
    assert read_text(file(content), "data", ["cp1252"]) == FRENCH


@pytest.mark.parametrize("encoding", [None, "cp1251"])
def test_a_pipe_is_read_once(tmp_path, encoding):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=(RUSSIAN, encoding or "utf-8"), daemon=True).start()
    assert read_text(tmp_path / "pipe", "data", encoding) == RUSSIAN
