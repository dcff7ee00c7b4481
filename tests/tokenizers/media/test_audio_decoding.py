import io
import os
import random
import signal

import numpy as np
import pytest
import soundfile
import soxr

from tests.pictures import plain
from tests.sounds import RATE, encoded, sound_file, tone
from tests.videos import clip
from twinpod_tokenizers.errors import MediaError
from twinpod_tokenizers.media import audio_decoding, confinement
from twinpod_tokenizers.media.audio_decoding import decode_samples, read_audio_seconds

FORMATS = [
    ("wav", "pcm_s16le", 44_100),
    ("flac", "flac", 96_000),
    ("mp3", "libmp3lame", 22_050),
    ("ogg", "libopus", 48_000),
    ("ipod", "aac", 44_100),
    ("ipod", "alac", 32_000),
    ("webm", "libopus", 48_000),
]


def decoded(data):
    return decode_samples(data, read_audio_seconds(data))


@pytest.mark.parametrize(("format", "codec", "rate"), FORMATS)
def test_each_format_gives_the_sound_that_was_encoded(format, codec, rate):
    data = encoded(tone(3, rate), rate, format, codec)
    assert read_audio_seconds(data) == pytest.approx(3, abs=0.1)
    samples = decoded(data)
    assert 3 * RATE <= len(samples) <= 3.03 * RATE  # AAC keeps its last frame's padding.
    assert np.corrcoef(samples[: 3 * RATE], tone(3))[0, 1] > 0.999  # One sample late gives 0.985.


@pytest.mark.parametrize(
    ("format", "subtype"),
    [
        *(("WAV", each) for each in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "DOUBLE", "ULAW")),
        *[("WAVEX", "PCM_32"), ("RF64", "PCM_16"), ("FLAC", "PCM_24"), ("OGG", "VORBIS")],
    ],
)
@pytest.mark.parametrize("channels", [1, 2, 6, 8])
def test_samples_are_the_mean_of_libsndfiles_channels(format, subtype, channels):
    tracks = np.stack([tone(2.5, pitch=200 + 70 * each) for each in range(channels)], 1)
    data = sound_file(tracks, RATE, format, subtype)
    expected, _ = soundfile.read(io.BytesIO(data), always_2d=True)
    samples = decoded(data)
    assert len(samples) - len(expected) in range(512 if subtype == "VORBIS" else 1)  # its padding
    np.testing.assert_allclose(samples[: len(expected)], expected.mean(1), atol=1e-6)


@pytest.mark.parametrize("rate", [8000, 11_025, 44_100, 47_999, 192_000])
def test_any_rate_is_resampled_as_soxr_does(rate):
    samples = tone(1, rate) + tone(1, rate, pitch=2500) / 2
    ours = decoded(sound_file(samples, rate, subtype="FLOAT"))
    np.testing.assert_allclose(ours, soxr.resample(samples, rate, RATE), atol=1e-3)


def test_recordings_as_programs_leave_them_are_read_whole():
    piped = bytearray(sound_file(tone(2)))
    piped[4:8] = piped[40:44] = b"\xff" * 4  # A writer that cannot seek never fills in the sizes.
    live = encoded(tone(2, 48_000), 48_000, "webm", "libopus", live="1")
    fragmented = encoded(tone(2), RATE, "mp4", "aac", movflags="frag_keyframe+empty_moov")
    bare = {"write_xing": "0", "id3v2_version": "0"}
    joined = b"".join(encoded(tone(1, r), r, "mp3", "libmp3lame", **bare) for r in (44_100, 32_000))
    tagged = b"".join([encoded(tone(1), RATE, "mp3", "libmp3lame")] * 2)
    chained = b"".join(encoded(tone(1), RATE, "ogg", "libopus") for _ in range(2))
    for index, data in enumerate([bytes(piped), live, fragmented, joined, tagged, chained]):
        assert len(decoded(data)) / RATE == pytest.approx(2, abs=0.25), index


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lambda: b"", "is empty"),
        (lambda: plain("red"), "none of WAV"),
        (lambda: b"#EXTM3U\n#EXTINF:3,\nother.mp3\n", "none of WAV"),
        (lambda: sound_file(tone(1), format="AIFF"), "none of WAV"),
        (lambda: clip(32, 32), "no audio track"),
        (lambda: sound_file(tone(1), subtype="IMA_ADPCM"), "the codec adpcm"),
        (lambda: sound_file(np.zeros(0)), "no samples"),
        (lambda: sound_file(np.zeros((100, 9))), "9 channels"),
        (lambda: sound_file(np.full(100, np.nan), subtype="FLOAT"), "no number"),
        (lambda: sound_file(np.full(100, 1e30), subtype="FLOAT"), "past full scale"),
        (lambda: encoded(tone(2), RATE, "ipod", "aac")[:-300], "corrupt"),
    ],
)
def test_other_files_are_refused(data, reason):
    with pytest.raises(MediaError, match=reason):
        decoded(data())


def test_a_small_file_of_hours_is_refused_from_its_header():
    with pytest.raises(MediaError, match="3600 seconds"):
        read_audio_seconds(sound_file(np.zeros(40_000), 10, "FLAC"))


def test_the_limit_holds_to_the_sample(monkeypatch):
    monkeypatch.setattr(audio_decoding, "MAX_SECONDS", 2)
    assert len(decoded(sound_file(np.zeros(2 * RATE)))) == 2 * RATE
    with pytest.raises(MediaError, match="2 seconds"):
        decoded(sound_file(np.zeros(2 * RATE + 1)))


def test_samples_keep_no_more_memory_than_their_own():
    assert decoded(sound_file(tone(0.01))).base is None


def test_no_more_is_decoded_than_the_header_said():
    with pytest.raises(MediaError, match="goes on past"):
        decode_samples(sound_file(tone(5)), seconds=1)


@pytest.mark.parametrize(("format", "codec", "rate"), FORMATS)
def test_damage_anywhere_is_a_media_error_or_is_harmless(format, codec, rate):
    whole, rng = encoded(tone(0.3, rate), rate, format, codec), random.Random(0)
    for _ in range(6):
        data, at = bytearray(whole), rng.randrange(len(whole))
        data[at : at + 8] = rng.randbytes(8)
        try:
            samples = decoded(bytes(data))
        except MediaError:
            continue
        assert np.isfinite(samples).all()


def test_the_reader_starts_again_after_its_death():
    assert len(decoded(data := sound_file(tone(1)))) == RATE
    os.kill(confinement._server._process.pid, signal.SIGKILL)
    confinement._server._process.wait()
    assert len(decoded(data)) == RATE


@pytest.mark.parametrize("kept", [24_578, 32_768, 65_536, 65_537])
def test_a_wav_that_is_cut_within_a_sample_is_read_as_far_as_it_goes(kept):
    whole = sound_file(np.stack([tone(1)] * 2, 1), subtype="PCM_24")
    data = whole[: whole.index(b"data") + 8 + kept]
    assert decoded(data) == pytest.approx(tone(1)[: kept // 6], abs=1e-5)
