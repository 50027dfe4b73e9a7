"""Made-up data in each data set's real layout, faults included, and tiny encoders with random weights."""

import csv
import json
import pickle
import string

import av
import numpy as np
import torch
import yaml
from PIL import Image

WORDS = "the a my your cat dog train cake rain lost found late again today never really very so what why love hate"
EMOTIONS = {"joy": "positive", "anger": "negative", "neutral": "neutral", "sadness": "negative"}


def sentence(random, length=6):
    return " ".join(random.choice(WORDS.split(), length))


def write_table(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def text_encoder(folder, family="bert"):
    import transformers

    letters = [*string.ascii_lowercase, *string.digits]
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WORDS.split(),
        *letters,
        *(f"##{x}" for x in letters),
        *":.!?,'",
    ]
    tokens = list(dict.fromkeys(tokens))
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    special = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    local = {"local_attention": 8} if family == "modernbert" else {}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokens), initializer_range=0.3, **sizes, **special, **local
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def tiny_encoders(folder):
    import transformers

    text = text_encoder(folder / "text")
    layers = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (16, 16),
        "conv_kernel": (32, 16),
        "num_conv_pos_embedding_groups": 2,
    }
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**layers, **convolutions)).save_pretrained(folder / "audio")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder / "audio")
    transformers.ViTModel(transformers.ViTConfig(**layers, image_size=16, patch_size=8)).save_pretrained(
        folder / "vision"
    )
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder / "vision")
    names = {"text": text, "audio": str(folder / "audio"), "vision": str(folder / "vision")}
    recipe = {"encoders": {modality: {"name": name, "precision": "float32"} for modality, name in names.items()}}
    (folder / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "tiny.yaml"


def feature_table(path, conversations=60):
    random, rows = np.random.default_rng(0), [["conversation", "speaker", "x", "y", "first", "second"]]
    for conversation in range(conversations):
        for _ in range(random.integers(1, 7)):
            x, y = random.normal(size=(2, 4)).round(3)
            first = "ab"[int(x[0] > 0)] if random.random() < 0.8 else ""
            second = "pqr"[int(x[1] > 0) + int(y[0] > 0)] if conversation % 3 == 0 else ""
            rows.append(
                [
                    conversation,
                    random.choice(["A", "B"]),
                    x.tolist(),
                    y.tolist() if random.random() < 0.7 else "",
                    first,
                    second,
                ]
            )
    write_table(path, rows)
    return [
        "--config",
        "custom",
        "--data.train",
        path,
        "--data.features",
        "[x, y]",
        "--data.tasks",
        "[first, second]",
        "--data.batch_size",
        5,
    ]


def clip(path, shade=100, pitch=300, seconds=0.5, layout="mono", rate=16000, sound=True):
    """A video that brightens frame by frame, with a tone. In 5.1 the tone is in the centre channel alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=10, width=32, height=32)
        audio = container.add_stream("aac", rate=rate, layout=layout) if sound else None
        for index in range(int(seconds * 10)):
            picture = np.full((32, 32, 3), min(shade + 2 * index, 255), np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(video.encode())
        if audio:
            samples = np.zeros((av.AudioLayout(layout).nb_channels, int(rate * seconds)), np.float32)
            samples[2 if layout == "5.1" else 0] = 0.5 * np.sin(2 * np.pi * pitch * np.arange(samples.shape[1]) / rate)
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
            frame.sample_rate = rate
            container.mux([*audio.encode(frame), *audio.encode()])
    return path


def meld(root, dialogues=(12, 4, 4), clips=False, texts=None, lengths=(3, 3)):
    """Ids restart in each split and have gaps. With clips, it is nested as people unpack it, with MELD's bad files."""
    random = np.random.default_rng(1)
    folders = {"train": "train/train_splits", "dev": "dev_splits_complete", "test": "output_repeated_splits_test"}
    header = ["Sr No.", "Utterance", "Speaker", "Emotion", "Sentiment", "Dialogue_ID", "Utterance_ID"]
    for episode, ((split, folder), count) in enumerate(zip(folders.items(), dialogues, strict=True), 1):
        rows = [[*header, "Season", "Episode"]]
        given = iter((texts or {}).get(split, []))
        for dialogue in [number for number in range(count + 1) if number != 2]:
            for number in [0, 1, *range(3, 30)][: random.integers(*lengths, endpoint=True)]:
                emotion = random.choice(list(EMOTIONS))
                rows.append(
                    [
                        len(rows),
                        next(given, sentence(random)),
                        random.choice(["Ana", "Bo"]),
                        emotion,
                        EMOTIONS[emotion],
                        dialogue,
                        number,
                        1,
                        episode,
                    ]
                )
                if clips and dialogue < 2:
                    clip(root / "MELD.Raw" / folder / f"dia{dialogue}_utt{number}.mp4", shade=int(random.integers(200)))
        write_table(root / "MELD.Raw" / f"{split}_sent_emo.csv", rows)
    if clips:
        (root / "MELD.Raw" / folders["train"] / "dia1_utt3.mp4").write_bytes(b"not a clip")
        (root / "MELD.Raw" / folders["test"] / "._dia0_utt0.mp4").write_bytes(b"stub")
        clip(root / "MELD.Raw" / folders["test"] / "final_videos_testdia0_utt1.mp4")
    return root


def mustard(root, items=30, clips=0, extra_labels=True, texts=()):
    random, data = np.random.default_rng(2), {}
    rows = [
        [
            "KEY",
            "SPEAKER",
            "SENTENCE",
            "SHOW",
            "SARCASM",
            "SENTIMENT_IMPLICIT",
            "SENTIMENT_EXPLICIT",
            "EMOTION_IMPLICIT",
            "EMOTION_EXPLICIT",
        ]
    ]
    for index in range(items):
        key, show = f"{1 + index % 2}_{500 - index}", "FRIENDS" if index % 3 == 0 else "BBT"
        target, context = texts[index] if index < len(texts) else sentence(random), [sentence(random), sentence(random)]
        data[key] = {
            "utterance": target,
            "speaker": "CY",
            "context": context,
            "context_speakers": ["CY", "DEE"],
            "show": show,
            "sarcasm": index % 4 < 2,
        }
        rows += [[key, "CY", text, show, "True", -2, 0, 3, 3] for text in context]
        rows += [
            [key, "CY", f"{target} (retyped)", show, "True", index % 3 - 1, 1, ("4,1", "7, 2", "8", "6")[index % 4], 9],
            [""] * 9,
        ]
        if index < clips:
            clip(
                root / "raw" / "utterances_final" / f"{key}.mp4",
                8 * index,
                200 + 20 * index,
                layout="5.1" if index % 2 else "stereo",
            )
            clip(root / "raw" / "context_final" / f"{key}_c.mp4")
            write_table(root / "__MACOSX" / "utterances_final" / f"{key}.mp4", [["stub"]])
    root.mkdir(parents=True, exist_ok=True)
    (root / "sarcasm_data.json").write_text(json.dumps(data))
    indices = np.arange(items)
    folds = [(indices[indices % 5 != fold], indices[indices % 5 == fold]) for fold in range(5)]
    (root / "split_indices.p").write_bytes(pickle.dumps(folds, protocol=2))
    if extra_labels:
        write_table(root / "mustard-dataset.csv", rows)
    return root


def memotion(root, memes=40, official_test=False):
    """Memes 0-2 have the caption faults. Memes 10-19 repeat the pictures of 0-9, and 20-29 their texts."""
    random, folder = np.random.default_rng(3), root / "memotion_dataset_7k"
    (folder / "images").mkdir(parents=True)
    rows = [
        [
            "",
            "image_name",
            "text_ocr",
            "text_corrected",
            "humour",
            "sarcasm",
            "offensive",
            "motivational",
            "overall_sentiment",
        ]
    ]
    texts = [sentence(random) for _ in range(memes)]
    for index in range(memes):
        name, text = (
            f"image_{index}.{('jpg', 'JPG', 'png', 'jpe', 'bmp')[index % 5]}",
            texts[index - 20 if 20 <= index < 30 else index],
        )
        ocr, corrected = {0: (text, ""), 1: (text, "<html><head></head>"), 2: ("", text)}.get(index, ("garbled", text))
        grades = [
            random.choice(scale.split())
            for scale in (
                "not_funny funny hilarious",
                "not_sarcastic general twisted_meaning",
                "not_offensive slight",
                "not_motivational motivational",
                "very_negative neutral positive very_positive",
            )
        ]
        rows.append([index, name, ocr, corrected, *grades])
        Image.new("RGB", (20, 20), (6 * (index - 10 if 10 <= index < 20 else index), 0, 0)).save(
            folder / "images" / name, "GIF"
        )
    write_table(folder / "labels.csv", rows)
    if official_test:
        (root / "2000_data").mkdir()
        for name in ("one.png", "two.png"):
            Image.new("RGB", (20, 20), "blue").save(root / "2000_data" / name)
        header = ["Image_name", "Image_URL", "OCR_extracted_text", "corrected_text"]
        write_table(root / "2000_testdata.csv", [header, ["one.png", "", "", "my cat"], ["two.png", "", "a dog", ""]])
        write_table(
            root / "Meme_groundTruth .csv",
            [["Image_name", "Labels"], ["two.png", "-1_1010_3020"], ["one.png", "1_0101_0201"]],
        )
    return root


def planted_table(path, seed, twins):
    """Two binary labels: independent, which one basis of a qubit cannot read, or each the other's negation."""
    vectors = np.random.default_rng(seed).normal(size=(600, 4)).round(3)
    rows = [[x.tolist(), x[0] > 0, x[0] <= 0 if twins else x[1] > 0] for x in vectors]
    write_table(path, [["x", "first", "second"], *rows])
    data = [
        "--config=custom",
        f"--data.train={path}",
        "--data.features=[x]",
        "--data.tasks=[first, second]",
        "--data.batch_size=64",
    ]
    return [
        *data,
        "--model.network.dropout=0",
        "--model.network.reference=1",
        "--model.learning_rate=0.05",
        "--trainer.max_epochs=10",
        "--report=false",
    ]


def mosi_pickle(path, clips=(40, 10, 10), steps=8, widths=(5, 4), least=2):
    """As MMSA shares it. The label is the sound's first feature. COVAREP's -inf is in each split's first clip."""
    random, parts = np.random.default_rng(4), {}
    for split, count in zip(("train", "valid", "test"), clips, strict=True):
        labels, lengths = random.integers(-9, 10, count) / 3, random.integers(least, steps + 1, count)
        audio, vision = (random.standard_normal((count, steps, width), np.float32) for width in widths)
        audio[..., 0] += labels[:, None]
        for features in (audio, vision):
            features[np.arange(steps) >= lengths[:, None]] = 0
        audio[0, 0, 1] = -np.inf
        parts[split] = {
            "raw_text": np.array([sentence(random, min(length, 20)).upper() for length in lengths]),
            "text": np.ones((count, 1, 2), np.float32),
            "audio": audio,
            "vision": vision,
            "id": [f"{split}$_${clip}" for clip in range(count)],
            "regression_labels": labels.astype(np.float32),
        }
    with path.open("wb") as file:
        pickle.dump(parts, file, protocol=4)
    return path


def stressed_words(folder, count=1200):
    """Each turn says "love" and "hate", and its label is the one that is loud. Its mean sound is always the same."""
    random, rows, sounds = np.random.default_rng(5), [["id", "text", "stressed"]], {}
    for index in range(count):
        words = random.permutation(["love", "hate", *random.choice(["cat", "dog", "rain", "abc", "cake"], 3)]).tolist()
        stressed = random.choice(["love", "hate"])
        sound = np.c_[[word == stressed for word in words], random.normal(size=(5, 2))]
        sounds[str(index)] = sound
        rows.append([index, " ".join(words), stressed])
    np.savez(folder / "sound.npz", **sounds)
    table = write_table(folder / "words.csv", rows)
    return [f"--data.train={table}", "--data.tasks=[stressed]", f"--data.feature_files={{sound: {folder}/sound.npz}}"]


def goemotions(root, rows=(40, 12, 12), texts=None):
    """No header. Each split's first comments have the labels 2 and 3, 0 and 25, and 7."""
    random = np.random.default_rng(6)
    for split, count in zip(("train", "dev", "test"), rows, strict=True):
        given, numbers = iter((texts or {}).get(split, [])), iter(["2,3", "0,25", "7"])
        drawn = (",".join(map(str, np.unique(random.integers(28, size=1 + row % 2)))) for row in range(count))
        table = [[next(given, sentence(random)), next(numbers, ids), f"e{split}{row}"] for row, ids in enumerate(drawn)]
        write_table(root / f"{split}.tsv", table, delimiter="\t", lineterminator="\n")
    return root


def tweeteval(root, rows=(24, 8, 8), texts=None):
    """Texts and labels are in separate files. A tweet ends in a space, and the labels take turns."""
    random = np.random.default_rng(7)
    for part, classes in {"sentiment": 3, "emotion": 4, "irony": 2}.items():
        (root / part).mkdir(parents=True)
        for split, count in zip(("train", "val", "test"), rows, strict=True):
            given = iter((texts or {}).get(f"{part}/{split}", []))
            tweets = "".join(f"{next(given, f'@user {sentence(random)}')} \n" for _ in range(count))
            (root / part / f"{split}_text.txt").write_text(tweets, encoding="utf-8")
            (root / part / f"{split}_labels.txt").write_text("".join(f"{row % classes}\n" for row in range(count)))
    return root


def isarcasm(root, tweets=50):
    """A third are sarcastic, and have a rephrasing. Tweet 1 has a line break, 2 is empty, and 4 repeats 5."""
    random = np.random.default_rng(8)
    texts = [sentence(random) for _ in range(tweets)]
    texts[1], texts[2], texts[4] = texts[1].replace(" ", "\n", 1), "", texts[5].upper()
    rows = [[row, text, *((0, "", "") if row % 3 else (1, sentence(random), 1))] for row, text in enumerate(texts)]
    write_table(root / "train.En.csv", [["", "tweet", "sarcastic", "rephrase", "sarcasm"], *rows])
    return root


def emobank(root, sentences=40):
    """The splits are interleaved. The first sentence ends in a quotation mark."""
    random, rows = np.random.default_rng(9), [["id", "split", "V", "A", "D", "text"]]
    for row in range(sentences):
        split, text = ("train", "test", "train", "dev", "train")[row % 5], sentence(random) + ("." if row else '? "')
        rows.append([f"letter_{row}_{row + 1}", split, *random.uniform(1, 5, 3).round(2), text])
    write_table(root / "emobank.csv", rows)
    return root


def affect(root):
    """All of the sets of the recipe `affect`, each in its own folder."""
    for write in (meld, mustard, goemotions, tweeteval, isarcasm, emobank):
        write(root / write.__name__)
    return root
