"""Speech through both pods, beside transformers. The tokenizer pod has no torch."""

import base64
import io

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.transcription.request import TranscriptionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.conftest import download
from tests.services.fleets import kill_the_busy_engine, serving
from tests.services.pods import (
    ids_of,
    metrics_of,
    only_line,
    run_twinpod,
    text_of,
    without_modules,
)
from tests.sounds import RATE, encoded, sound_file, speech, tone, write_voxtral_tekken
from tests.tiny_models import SIZES, randomized
from twinpod.v1.prompt_pb2 import Audio

STORY = [
    "The weather is very nice today, so we are going to the park.",
    "My brother has a small dog, and it likes to play in the water.",
    "In the evening we will have dinner with some of our friends.",
    "Tomorrow morning I have to go to work very early.",
    "The train leaves the station at seven, and it is never late.",
    "Please remember to close the window before you leave the house.",
    "There are many good books in the library near the river.",
    "Children like to listen to music when they are on the way to school.",
    "Next summer the whole family will travel to the mountains.",
    "Thank you very much for your help, and have a good day.",
]


@pytest.fixture(scope="module")
def voxtral(tmp_path_factory, tekken_file):
    """A tiny checkpoint's folder, its tokenizer, and a function that gives its greedy reply."""
    folder = tmp_path_factory.mktemp("voxtral")
    tokenizer = MistralTokenizer.from_file(write_voxtral_tekken(folder, tekken_file))
    torch.manual_seed(0)
    audio = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 1}
    text = {"vocab_size": 9000, "max_position_embeddings": 2048, "num_key_value_heads": 2}
    config = transformers.VoxtralConfig(
        audio_config=audio | {"num_hidden_layers": 1},
        text_config=SIZES | text | {"head_dim": 32},
        audio_token_id=tokenizer.instruct_tokenizer.audio_encoder.audio_token,
    )
    model = randomized(transformers.VoxtralForConditionalGeneration(config))
    model.save_pretrained(folder)

    def reply(tokenized, count):
        [audio], extractor = (
            tokenized.audios,
            transformers.WhisperFeatureExtractor(feature_size=128),
        )
        whole = extractor(
            audio.audio_array, sampling_rate=RATE, truncation=False, return_tensors="pt"
        )
        clips = whole.input_features[0].unflatten(1, (-1, 3000)).transpose(0, 1)
        ids = torch.tensor([tokenized.tokens])
        return model.generate(input_ids=ids, input_features=clips, max_new_tokens=count)[
            0, -count:
        ].tolist()

    return folder, tokenizer, reply


def test_voxtral_chats_and_transcribes_as_transformers_does(voxtral, tmp_path):
    folder, tokenizer, reply = voxtral
    file = sound_file(tone(70), format="FLAC")  # It crosses the link in two pieces.
    audio = {"data": base64.b64encode(file).decode(), "format": "flac"}
    parts = [{"type": "input_audio", "input_audio": audio}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": parts}]
    chat = tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages))
    transcription = tokenizer.encode_transcription(TranscriptionRequest(audio=file, language="en"))
    with serving(folder, tmp_path, 1) as pod:
        answer = pod.openai.chat.completions.create(
            model="",
            messages=messages,
            max_tokens=6,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        assert (answer.prompt_token_ids, answer.choices[0].token_ids) == (
            chat.tokens,
            reply(chat, 6),
        )
        over_grpc = [
            {"role": "user", "content": [{"audio": {"data": file}}, {"text": "What is it?"}]}
        ]
        assert pod.client.tokenize(over_grpc).token_ids == chat.tokens

        request = {"model": "", "file": file, "extra_body": {"max_completion_tokens": 6}}
        written = pod.openai.audio.transcriptions.create(**request, language="en")
        assert written.text == tokenizer.decode(reply(transcription, 6)).strip()
        for fields in ({"response_format": "srt"}, {"prompt": "Hi"}, {"language": "English"}):
            with pytest.raises(openai.BadRequestError) as refusal:
                pod.openai.audio.transcriptions.create(**request, **fields)
            assert [refusal.value.param] == list(fields)
        with pytest.raises(openai.BadRequestError, match="only when a chat"):
            pod.openai.audio.translations.create(**request)
        with pytest.raises(openai.BadRequestError, match=r"file: .* maximum context length"):
            pod.openai.audio.transcriptions.create(model="", file=sound_file(np.zeros(2000), 10))


@pytest.mark.slow
def test_voxtrals_stream_survives_its_engine(voxtral, tmp_path):
    chat = [{"role": "user", "content": [{"audio": {"data": sound_file(tone(3))}}]}]
    settings = {"max_tokens": 1200, "sampling": {"temperature": 0}, "ignore_eos": True}
    with serving(voxtral[0], tmp_path, 2) as pod:
        expected = ids_of(pod.client.generate(chat, **settings))
        head = next(stream := pod.client.generate(chat, **settings))
        kill_the_busy_engine(pod.engines)
        assert ids_of([head, *stream]) == expected


class Reference:
    """transformers' Whisper."""

    def __init__(self, folder):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
        self.processor = transformers.WhisperProcessor.from_pretrained(folder)

    def features(self, file):
        samples, _ = soundfile.read(io.BytesIO(file), dtype="float32")
        long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        return self.processor(
            samples, sampling_rate=RATE, return_tensors="pt", **long
        ).input_features

    def text(self, file, prompt="", **settings):
        if prompt:
            settings["prompt_ids"] = self.processor.get_prompt_ids(prompt, return_tensors="pt")
        return self.decode(self.model.generate(self.features(file), **settings)[0]).strip()

    def segments(self, file):
        output = self.model.generate(
            self.features(file), return_timestamps=True, return_segments=True
        )
        return [
            (
                round(float(each["start"]), 2),
                round(float(each["end"]), 2),
                self.decode(each["tokens"]),
            )
            for each in output["segments"][0]
        ]

    def decode(self, ids):
        return self.processor.decode(ids, skip_special_tokens=True)


@pytest.mark.slow
class TestWhisperTiny:
    @pytest.fixture(scope="class")
    def folder(self):
        return download("openai/whisper-tiny")

    @pytest.fixture(scope="class")
    def reference(self, folder):
        return Reference(folder)

    @pytest.fixture(scope="class")
    def pod(self, folder, tmp_path_factory):
        with serving(folder, tmp_path_factory.mktemp("scratch"), 2) as pod:
            pod.transcribe = lambda file, **fields: pod.openai.audio.transcriptions.create(
                model="", file=file, **fields
            )
            yield pod

    @pytest.fixture(scope="class")
    def short(self):
        return sound_file(speech(" ".join(STORY[:2])))

    @pytest.fixture(scope="class")
    def long(self):
        return sound_file(speech(" ".join(STORY + STORY[1:])))

    def test_a_short_file(self, pod, reference, short):
        expected = reference.text(short)
        assert "going to the park" in expected
        written = pod.transcribe(short, include=["logprobs"])
        assert (written.text, written.languages[0].code) == (expected, "en")
        assert "".join(each.token for each in written.logprobs).strip() == expected
        *deltas, done = pod.transcribe(short, stream=True)
        assert "".join(each.delta for each in deltas) == done.text == expected
        assert text_of(pod.client.generate(Audio(data=short))).strip() == expected

    def test_a_prompt_guides_the_style(self, pod, reference, short):
        prompt = "hello there we write in lower case and use no stops"
        assert (
            pod.transcribe(short, prompt=prompt).text
            == reference.text(short, prompt)
            != reference.text(short)
        )

    @pytest.mark.parametrize(
        ("format", "codec"), [("mp3", "libmp3lame"), ("ipod", "aac"), ("webm", "libopus")]
    )
    def test_a_lossy_file(self, pod, format, codec):
        assert (
            "going to the park"
            in pod.transcribe(encoded(speech(STORY[0]), RATE, format, codec)).text
        )

    def test_a_language_is_detected_and_translated(self, pod, reference):
        file = sound_file(
            speech("Guten Morgen. Ich habe heute keine Zeit, und ich muss nach Hause gehen.", "de")
        )
        written = pod.transcribe(file)
        assert (written.languages[0].code, written.text) == ("de", reference.text(file))
        assert pod.transcribe(file, languages=["fr", "nl"]).languages[0].code in ("fr", "nl")
        translated = pod.openai.audio.translations.create(model="", file=file)
        assert translated.text == reference.text(file, task="translate") != written.text

    def test_segments_and_their_scores(self, pod, reference, short):
        segments = pod.transcribe(short, response_format="verbose_json").segments
        assert [(each.start, each.end, each.text) for each in segments] == reference.segments(short)
        logits = reference.model(
            reference.features(short), decoder_input_ids=torch.tensor([[50_258]])
        ).logits
        assert segments[0].no_speech_prob == pytest.approx(
            logits[0, 0].softmax(0)[50_362].item(), rel=1e-3
        )

    def test_a_long_file(self, pod, reference, long, monkeypatch):
        written = pod.transcribe(long, response_format="verbose_json")
        assert written.duration > 60
        ours = [(each.start, each.end, each.text) for each in written.segments]

        # transformers cuts its windows from one spectrogram, and pads the last with zeros.
        def without_commas(segments):
            return [(start, end, text.replace(",", "")) for start, end, text in segments]

        assert without_commas(ours) == without_commas(reference.segments(long))

        def own_spectrogram(seek, **_):
            samples, _ = soundfile.read(io.BytesIO(long), 30 * RATE, int(seek) * 160, dtype="int16")
            return reference.features(sound_file(samples))

        monkeypatch.setattr(reference.model, "_get_input_segment", own_spectrogram)
        assert ours == reference.segments(long)

    def test_a_long_stream_survives_its_engine(self, pod, long):
        """It comes last, since it leaves one engine."""
        expected = pod.transcribe(long).text
        head = next(stream := pod.transcribe(long, stream=True))
        kill_the_busy_engine(pod.engines)
        *rest, done = stream
        assert "".join(each.delta for each in [head, *rest]) == done.text == expected
        assert metrics_of(pod.url)("failovers_total") == 1


@pytest.mark.slow
def test_a_whisper_for_english_alone(tmp_path):
    folder, file = download("openai/whisper-tiny.en"), sound_file(speech(STORY[0]))
    reference = Reference(folder)
    with serving(folder, tmp_path, 1) as pod:
        create = pod.openai.audio.transcriptions.create
        assert create(model="", file=file).text == reference.text(file)
        segments = create(model="", file=file, response_format="verbose_json").segments
        assert [(each.start, each.end, each.text) for each in segments] == reference.segments(file)
        with pytest.raises(openai.BadRequestError, match="only English"):
            pod.openai.audio.translations.create(model="", file=file)


def test_whisper_does_not_start_on_a_pod_that_cannot_decode_audio(tmp_path):
    folder, hidden = download("openai/whisper-tiny"), without_modules(tmp_path, "av")
    assert "extra [audio]" in only_line(run_twinpod("tokenizer", folder, "--port=0", **hidden))
