"""Images of any suffix and depth: in training, at private sites and in predict."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import quorumsgd
from quorumsgd import QuorumError
from quorumsgd.data.survey.claims import pooled_extremes
from tests.data.files import plan, write_classes, write_image

BRIEF = {"workers": 1, "steps": 1, "transport": "inprocess"}


def write_pair(folder, dark, light, suffix=".tif"):
    for name, pixels in (("dark", dark), ("light", light)):
        (folder / name).mkdir(parents=True)
        Image.fromarray(pixels[None]).save(folder / name / f"0{suffix}")


def read(root, keys=(), **options):
    return plan({"name": "image_folder", "root": root, "test": root, **options}, **dict(keys)).data


def shades(samples):
    return samples.stored(np.arange(len(samples))).flatten().tolist()


def test_every_suffix_that_pillow_reads_is_taken_and_other_files_are_named(tmp_path, caplog):
    write_classes(tmp_path, each=1)
    taken = ["a.jfif", "b.JPE", "c.tga", "d.pnm", "e.pcx", "f.dib", "g.apng", "h.mpo"]
    others = ["cat/a.pdf", "cat/b.h5", "cat/c.mpg", "cat/d.heic", "cat/e.eps", "cat/bare", "loose.png"]
    for name in taken:
        write_image(tmp_path / "cat" / name, 30)
    for name in others:
        (tmp_path / name).write_text("junk")
    (tmp_path / "dog/linked").symlink_to(tmp_path / "cat")
    assert read(tmp_path).train.labels.tolist() == [0] * 9 + [1]
    assert caplog.text.count("left out") == 1 and all(name in caplog.text for name in [*others, "dog/linked"])
    assert len(read(tmp_path, {"format": 1}).train) == 2
    assert len(read(tmp_path, suffixes=["png", ".JFIF"]).train) == 3


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        (np.uint16, 0, 255),
        (np.uint16, 0, 1023),
        (np.uint16, 0, 4095),
        (np.uint16, 0, 65535),
        (np.uint16, 0, 15),
        (np.uint16, 30_000, 30_500),
        (np.int32, -1000, 3000),
        (np.float32, 0, 1),
        (np.float32, 0, 255),
        (np.float32, -1, 1),
        (np.float32, 0, 0.005),
    ],
)
def test_wide_pixels_get_one_scale_for_the_whole_set(tmp_path, caplog, kind, black, white):
    fifths = np.linspace(black, white, 6)
    fifths = (fifths if kind is np.float32 else fifths.round()).astype(kind)
    write_pair(tmp_path, fifths[:3], fifths[3:])
    data = read(tmp_path)
    assert shades(data.train) == shades(data.test) == [0, 51, 102, 153, 204, 255]
    assert data.notes["pixel_range"] == pytest.approx([black, white]) and "detail is lost" not in caplog.text


def test_bytes_in_a_file_of_16_bits_keep_their_values_except_in_format_1(tmp_path):
    write_pair(tmp_path, np.uint16([3, 40]), np.uint16([90, 200]), ".png")
    assert shades(read(tmp_path).train) == [3, 40, 90, 200]
    old = read(tmp_path, {"format": 1})
    assert shades(old.train) == [0, 0, 0, 0] and "pixel_range" not in old.notes


def test_a_given_range_clips_with_a_warning_and_nan_is_black(tmp_path, caplog):
    write_pair(tmp_path, np.float32([np.nan, 120]), np.float32([180, 900]))
    assert shades(read(tmp_path, pixel_range=[100, 200]).train) == [0, 51, 204, 255]
    assert "has pixels from 180 to 900, and black to white is 100 to 200" in caplog.text
    with pytest.raises(QuorumError, match="Give black, then white"):
        read(tmp_path, pixel_range=[5, 5])


def colour_png(pixels):
    """Pillow cannot write 16 bits of colour. The row has the filter that subtracts each byte's left neighbour."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    width, channels = np.shape(pixels)
    row = np.diff(np.array(pixels, ">u2").view(np.uint8), axis=0, prepend=0).astype(np.uint8)
    header = struct.pack(">IIBBBBB", width, 1, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"\1" + row.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def colour_tiff(pixels, is_packed=False):
    strip = np.array(pixels, "<u2").tobytes()
    strip = zlib.compress(strip) if is_packed else strip
    tags = {256: len(pixels), 257: 1, 258: 16, 259: 8 if is_packed else 1, 262: 2, 273: 110, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


@pytest.mark.parametrize("times", [1, 257])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("0.png", colour_png),
        ("0.png", lambda pixels: colour_png([[*pixel, 65535] for pixel in pixels])),
        ("0.tif", colour_tiff),
        ("0.tif", lambda pixels: colour_tiff(pixels, is_packed=True)),
    ],
    ids=["png", "alpha", "tiff", "packed"],
)
def test_colour_of_16_bits_keeps_its_low_bytes(tmp_path, name, content, times):
    for label in "ab":
        (tmp_path / label).mkdir()
        (tmp_path / label / name).write_bytes(content(times * np.array([[10, 20, 30], [250, 5, 100]])))
    assert shades(read(tmp_path).train) == [10, 250, 20, 5, 30, 100] * 2


def test_sites_agree_on_one_scale(tmp_path):
    write_pair(tmp_path / "0", np.uint16([0, 100]), np.uint16([200, 819]))
    write_pair(tmp_path / "1", np.uint16([0, 819]), np.uint16([1638, 3276]))
    data = read(tmp_path / "{rank}")
    # 255 / 4095 of each value
    assert shades(data.private(0)) == [0, 6, 12, 51] and shades(data.private(1)) == [0, 51, 102, 204]


def test_a_liar_cannot_blacken_the_other_sites_images():
    assert pooled_extremes([[0, 200], [0, 250], [-1e30, 1e30]], f=1) == [-750, 1000]
    assert pooled_extremes([[0, 200], [0, 250], [7, 7]], f=1) == [0, 250]


def test_predict_scales_and_lists_images_as_training_did(tmp_path, caplog):
    write_pair(tmp_path / "wide", np.uint16([0, 819]), np.uint16([1638, 3276]), ".png")
    write_pair(tmp_path / "bytes", np.uint8([0, 51]), np.uint8([102, 204]), ".tga")
    (tmp_path / "bytes/notes.txt").write_text("junk")
    data = {"name": "image_folder", "root": tmp_path / "wide", "test": tmp_path / "wide"}
    quorumsgd.run(BRIEF | {"data": data}, tmp_path / "run")
    model = quorumsgd.load(tmp_path / "run")
    expected = model.predict_proba(tmp_path / "bytes")
    assert len(expected) == 2 and "notes.txt" in caplog.text
    arrays = np.uint16([[[0, 819]], [[1638, 3276]]])
    for source in (tmp_path / "wide", arrays, list(map(Image.fromarray, arrays))):
        assert model.predict_proba(source) == pytest.approx(expected)
